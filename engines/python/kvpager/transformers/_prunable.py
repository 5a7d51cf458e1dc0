"""Says which models, and which of their forward passes, can do without some hidden states."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from ..errors import UnsupportedError

# In these, a layer's hidden states go straight to the next, tokens meet only in attention, and
# position enters only as the layer's arguments. By transformers' module, its classes' prefix.
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "gemma": "Gemma",
    "granite": "Granite",
    "olmo2": "Olmo2",
    "phi3": "Phi3",
    "smollm3": "SmolLM3",
}
_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_router_logits")


def _runs_own_code(module: torch.nn.Module, suffix: str) -> bool:
    """Whether its `forward` is that of a family's class with this suffix."""
    forward = type(module).forward
    family = forward.__module__.rpartition(".modeling_")[2]
    return (
        family in FAMILIES
        and forward.__module__ == f"transformers.models.{family}.modeling_{family}"
        and getattr(forward, "__qualname__", None) == f"{FAMILIES[family]}{suffix}.forward"
    )


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Raises unless the model's layers can each be given fewer tokens than the one before."""
    base: Any = model.base_model
    if not (
        _runs_own_code(base, "Model")
        and all(_runs_own_code(layer, "DecoderLayer") for layer in base.layers)
    ):
        raise UnsupportedError(
            "the policy prunes hidden states between layers, which is known to be right only for "
            f"transformers' own {', '.join(FAMILIES.values())}"
        )
    return list(base.layers)


def wanted_columns(model: PreTrainedModel, inputs: Mapping[str, Any]) -> int | None:
    """How many of a pass's last columns its outputs are made from. None if any might be."""
    count = inputs.get("logits_to_keep")
    if not isinstance(count, int) or count < 1 or inputs.get("labels") is not None:
        return None
    for name in _PER_TOKEN_OUTPUTS:
        if inputs.get(name) or getattr(model.config, name, None):
            return None
    return count if _runs_own_code(model, "ForCausalLM") else None
