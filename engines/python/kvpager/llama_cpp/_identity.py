"""Names everything that shapes a `Llama`'s states.

llama.cpp restores a state that other weights or other RoPE settings made without a word. Beside
those, the name has the very bytes that the model computes for a sample, which cover the rest.
"""

import hashlib
import os
import re

import llama_cpp

_SAMPLE_TOKENS = 5
_READ_BYTES = 1 << 20
_SETTINGS = (
    "rope_scaling_type",
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
    "flash_attn_type",
    "kv_unified",
    "swa_full",
    "type_k",
    "type_v",
)


def digest_gguf(path: str) -> bytes:
    """With the other parts, if it is the first of a split model."""
    paths, digest = [os.fspath(path)], hashlib.sha256()
    if split := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", paths[0], re.DOTALL):
        paths += [f"{split[1]}-{i:05}-of-{split[2]}.gguf" for i in range(2, int(split[2]) + 1)]
    for part in paths:
        with open(part, "rb") as file:
            while data := file.read(_READ_BYTES):
                digest.update(data)
    return digest.digest()


def sample_states(model: llama_cpp.Llama) -> list[bytes]:
    """The state after each of a few tokens. Leaves the model empty."""
    states = []
    empty(model)
    for index in range(1, _SAMPLE_TOKENS + 1):
        model.eval([model.n_vocab() // (_SAMPLE_TOKENS + 1) * index])
        states.append(model.save_state().llama_state)
    empty(model)
    return states


def empty(model: llama_cpp.Llama) -> None:
    model.reset()
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), False)


def describe_weights(model: llama_cpp.Llama, digest: bytes | str | None, sample: bytes) -> bytes:
    settings = [getattr(model.context_params, name) for name in _SETTINGS]
    overrides = sorted((model.kv_overrides or {}).items())
    text = repr((digest or digest_gguf(model.model_path), settings, overrides))
    return hashlib.sha256(text.encode() + sample).digest()


def describe_adapter(model: llama_cpp.Llama) -> str:
    return f"{digest_gguf(model.lora_path).hex()} {model.lora_scale}" if model.lora_path else ""


def describe_layout(model: llama_cpp.Llama, block_tokens: int) -> str:
    # A snapshot from a larger context may not fit, and `Llama.load_state` would then raise.
    sizes = f"{model.n_ctx()} {model.context_params.n_ubatch}"
    form = f"blocks of {block_tokens}" if block_tokens else f"snapshots for {sizes}"
    return f"llama-cpp-python {llama_cpp.__version__}, {form}"
