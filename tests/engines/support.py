"""Tiny random models, and comparisons with transformers' own caches."""

import functools
import os
import subprocess
import sys
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast

VOCABULARY = 128
WINDOW = 24
SMALL_RAM = "1MiB"
# The emulated device is slow.
TWO_LAYERS = {"num_hidden_layers": 2}
REAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")

# Weights this large make attention sharp, so that a wrong key or mask changes the logits.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_ALTERNATING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "gemma": {"num_key_value_heads": 1, "head_dim": 40},
    "gemma2": _GROUPED
    | _ALTERNATING
    | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _GROUPED | _ALTERNATING | {"query_pre_attn_scalar": 16},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": _GROUPED | _ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma3n_text": _GROUPED
    | _ALTERNATING
    | {
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "llama4_text": _GROUPED
    | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 64, "num_local_experts": 2},
}


def tiny_config(family, **changes):
    settings = _COMMON | FAMILIES.get(family, {})
    if "layer_types" in settings and changes.get("num_hidden_layers") == 2:
        settings["layer_types"] = settings["layer_types"][:2]
    return AutoConfig.for_model(family, **(settings | changes))


def tiny_model(family, attention="eager", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    return AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, dtype=dtype
    ).eval()


@functools.cache
def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<unk>", "<s>"],
        limit_alphabet=100,
        show_progress=False,
    )
    tokenizer.train_from_iterator([real_text()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>")


def save_model(folder, tokenizer, family, **changes):
    tiny_model(family, vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def random_ids(nr_rows, nr_columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (nr_rows, nr_columns), generator=generator)


def left_padded(lengths, seed=0):
    width = max(lengths)
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return random_ids(len(lengths), width, seed) * mask, mask


def real_text():
    return "\n".join(topics[name] for name in ("types", "specialnames"))


def generate(model, ids=None, cache=None, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, **({} if cache is None else {"cache": cache}), **defaults | options)


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_same_generation(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_close(actual.logits, expected.logits)


def assert_generates_alike(model, cache, ids=None, **options):
    """Generates with `cache`, and from scratch with DynamicCache. Returns the tokens."""
    actual = generate(model, ids, cache, **options)
    assert_same_generation(actual, generate(model, ids, **options))
    return actual.sequences


@torch.no_grad()
def logits(model, ids, cache=None, **options):
    return model(ids, cache=cache, **options).logits


def assert_continues(model, cache, ids):
    """Checks that the cache holds a prefix of `ids`, by feeding it the rest."""
    start = cache.get_seq_length()
    assert_close(logits(model, ids[:, start:], cache), logits(model, ids)[:, start:])


def assert_attends_to_kept(model, cache, token, tolerance):
    """Feeds a token to a lossy cache, and to a dense one with the survivors of its one KV head."""
    dense, position = DynamicCache(), token.new_tensor([[cache.get_seq_length()]])
    for layer in range(len(cache.kv_heads)):
        kept = cache.kept(layer, 0, states=True)
        dense.update(*(x[None, None].to(token.device) for x in (kept.keys, kept.values)), layer)
    expected = logits(model, token, dense, position_ids=position)
    assert_close(logits(model, token, cache), expected, tolerance)


def record_passes(model):
    """A list that gains (rows, columns) for each forward pass from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: shapes.append(tuple(output.shape[:2]))
    )
    return shapes


def swap_files(folder):
    """This process's open files in `folder`. Swap has no name, so these are /proc paths."""
    paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return [p for p in paths if os.path.exists(p) and os.readlink(p).startswith(f"{folder}/")]


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)
