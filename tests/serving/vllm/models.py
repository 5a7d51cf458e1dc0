"""Prompts, adapters and a model that the tests make for themselves."""

import json
import random

import torch
from safetensors.torch import save_file

BLOCK_TOKENS = 32
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "dtype": "float32",
}


def random_tokens(seed, count):
    generator = random.Random(seed)
    return [generator.randrange(100, TINY["vocab_size"]) for _ in range(count)]


def write_tiny_model(folder, seed=0, **changes):
    """SmolLM2's three KV heads do not divide between two ranks."""
    generator, width = torch.Generator().manual_seed(seed), TINY["hidden_size"]
    rows = {"model.embed_tokens": TINY["vocab_size"], "lm_head": TINY["vocab_size"]}
    norms = ["model.norm"]
    for layer in (f"model.layers.{x}" for x in range(TINY["num_hidden_layers"])):
        rows |= {f"{layer}.self_attn.{x}_proj": width // 2 for x in "kv"}
        rows |= {f"{layer}.self_attn.{x}_proj": width for x in "qo"}
        rows |= {f"{layer}.mlp.{x}_proj": width for x in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    # Large enough for attention to be sharp, so that any wrong block changes the output.
    tensors = {x: 0.1 * torch.randn(y, width, generator=generator) for x, y in rows.items()}
    tensors |= {x: torch.ones(width) for x in norms}
    folder.mkdir(exist_ok=True)
    save_file({f"{x}.weight": y for x, y in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(TINY | changes))
    return folder


def write_adapter(folder, seed):
    """For the keys and values of SmolLM2-135M."""
    generator, rank, tensors = torch.Generator().manual_seed(seed), 8, {}
    for layer in range(30):
        for module in "k_proj", "v_proj":
            prefix = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            for name, shape in ("A", (rank, 576)), ("B", (192, rank)):
                weight = 0.05 * torch.randn(shape, generator=generator)
                tensors[f"{prefix}.lora_{name}.weight"] = weight
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
