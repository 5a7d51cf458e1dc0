"""Writes the tests' GGUF files: a real model, and tiny random ones of each kind of memory."""

import json
import os
from pathlib import Path

import gguf
import numpy as np

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, HEADS, LAYERS, WINDOW, VOCABULARY = 128, 2, 2, 48, 259


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer, width, hidden, layers, heads, kv_heads):
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_real_tokenizer(writer, tokenizer, config):
    ids = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def real_model():
    """Converted once, and kept outside the checkout."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "kvpager" / "models" / "SmolLM2-135M-Instruct-f16.gguf"
    if path.exists():
        return path
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def read(name):
        return json.loads(Path(hf_hub_download(REAL_MODEL, name)).read_bytes())

    config = read("config.json")
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    writer = gguf.GGUFWriter(partial, "llama")
    sizes = (config[x] for x in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    _add_shape(writer, *sizes, *heads.values())
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_chat_template(read("tokenizer_config.json")["chat_template"])
    _add_real_tokenizer(writer, read("tokenizer.json"), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source, tensor in load_file(hf_hub_download(REAL_MODEL, "model.safetensors")).items():
        name = names.get_name(source, try_suffixes=(".weight",))
        data = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        # llama.cpp turns neighbouring channels together, and transformers a head's two halves.
        if nr_heads := heads.get(name.split(".")[-2]):
            data = data.reshape(nr_heads, 2, -1, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(name, data)
    _finish(writer)
    return partial.rename(path)


_SQUARE, _VECTOR = (WIDTH, WIDTH), (WIDTH,)
_MLP = {f"ffn_{x}.weight": _SQUARE for x in ("gate", "up", "down")} | {"ffn_norm.weight": _VECTOR}
_ATTENTION = {f"attn_{x}.weight": _SQUARE for x in ("q", "k", "v", "output")}
_HEAD_NORMS = {f"attn_{x}_norm.weight": (WIDTH // HEADS,) for x in "qk"}
_POST_NORMS = {f"post_{x}_norm.weight": _VECTOR for x in ("attention", "ffw")}
_CONVOLUTION = {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": _SQUARE,
}
_STATE_SPACE = {
    "ssm_in.weight": (4 * WIDTH, WIDTH),
    "ssm_conv1d.weight": (2 * WIDTH, 4),
    "ssm_conv1d.bias": (2 * WIDTH,),
    "ssm_x.weight": (8 + 2 * 16, 2 * WIDTH),
    "ssm_dt.weight": (2 * WIDTH, 8),
    "ssm_dt.bias": (2 * WIDTH,),
    "ssm_a": (2 * WIDTH, 16),
    "ssm_d": (2 * WIDTH,),
    "ssm_out.weight": (WIDTH, 2 * WIDTH),
}
_LARGE_STATE = {"ssm_x.weight": (8 + 2 * 8192, 2 * WIDTH), "ssm_a": (2 * WIDTH, 8192)}
# The architecture, and each layer's tensors.
KINDS = {
    "plain": ("llama", [_ATTENTION | _MLP] * LAYERS),
    "sliding": ("gemma3", [_ATTENTION | _MLP | _HEAD_NORMS | _POST_NORMS] * 6),
    "recurrent": ("mamba", [_STATE_SPACE] * LAYERS),
    # Its state has 17 MB, more than one piece of a snapshot.
    "large": ("mamba", [_STATE_SPACE | _LARGE_STATE] * LAYERS),
    "hybrid": ("lfm2", [_CONVOLUTION | _MLP, _ATTENTION | _MLP | _HEAD_NORMS]),
}


def _random(name, shape, generator):
    data = generator.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
    if name.endswith("ssm_a"):
        return -np.abs(data) / 8
    return 1 + data if name.endswith("norm.weight") else data


def tiny_model(path, kind, *, edited_token=None, nr_parts=1):
    """Its tokens are bytes. Editing a token's embedding changes nothing until that is used."""
    architecture, layers = KINDS[kind]
    shapes = {"output.weight": (VOCABULARY, WIDTH)}
    shapes["token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight"] = _VECTOR
    for index, tensors in enumerate(layers):
        tensors = tensors | {"attn_norm.weight": _VECTOR}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in tensors.items()}
    shapes["token_embd.weight"] = (VOCABULARY, WIDTH)
    per_part = -(-len(shapes) // nr_parts) if nr_parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_part)
    _add_shape(writer, WIDTH, WIDTH, len(layers), HEADS, [0, HEADS] if kind == "hybrid" else HEADS)
    if kind == "sliding":
        writer.add_sliding_window(WINDOW)
    elif kind == "hybrid":
        writer.add_shortconv_l_cache(3)
    elif architecture == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(layers[0]["ssm_a"][1])
        writer.add_ssm_time_step_rank(8)
    types = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256))])
    writer.add_token_types([types.UNKNOWN, types.CONTROL, types.CONTROL] + [types.BYTE] * 256)
    generator = np.random.default_rng(0)
    tensors = {name: _random(name, shape, generator) for name, shape in shapes.items()}
    # It never ends an answer, and keeps to printable bytes.
    tensors["output.weight"][: 3 + 32] = tensors["output.weight"][3 + 127 :] = 0
    if edited_token is not None:
        tensors["token_embd.weight"][edited_token] *= -1
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    _finish(writer)
    return writer.format_shard_names(Path(path))[0]


def tiny_adapter(path, seed):
    """A LoRA for the plain model."""
    writer, generator = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for name, shape in ("lora_a", (4, WIDTH)), ("lora_b", (WIDTH, 4)):
        writer.add_tensor(f"blk.0.attn_k.weight.{name}", _random(name, shape, generator))
    _finish(writer)
    return path
