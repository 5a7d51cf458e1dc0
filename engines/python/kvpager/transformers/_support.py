"""Refusals that a model's configuration or a call's arguments are enough to decide."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from .._torch import HOST, MEMORIES, check_dtype, device_name
from ..errors import UnsupportedError

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
_ALIBI_MODELS = {"bloom", "mpt"}

# Inputs with one entry per new token, and the axis that counts them.
TOKEN_AXES = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "position_ids": -1,
    "token_type_ids": 1,
    "mm_token_type_ids": 1,
}
KNOWN_INPUTS = {
    *TOKEN_AXES,
    "attention_mask",
    "cache_position",
    "labels",
    "logits_to_keep",
    "num_items_in_batch",
    "shift_labels",
}


def refusal(model: PreTrainedModel, cause: object) -> UnsupportedError:
    """An error that names the model, once, before the cause."""
    prefix = f"PagedCache cannot serve {type(model).__name__}: "
    return UnsupportedError(prefix + str(cause).removeprefix(prefix))


def check_model(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    other_layers = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder model, and cross-attention is not paged")
    if getattr(config, "alibi", False) or config.model_type in _ALIBI_MODELS:
        raise UnsupportedError("it uses ALiBi position biases")
    if getattr(config, "kv_lora_rank", None):
        raise UnsupportedError("it uses multi-head latent attention (MLA)")
    if other_layers:
        raise UnsupportedError(
            f"its {', '.join(sorted(other_layers))} layers keep recurrent or compressed state, "
            "not plain keys and values"
        )
    _check_placement(model)
    check_dtype("weights", model.dtype)


def _check_placement(model: PreTrainedModel) -> None:
    if model.device.type not in MEMORIES or (model.device.type == "cuda" and torch.version.hip):
        kind = " (ROCm)" if model.device.type == "cuda" else ""
        raise UnsupportedError(
            f"its weights are on {model.device}{kind}, and the pager runs on the CPU or a CUDA GPU"
        )
    # Offloaded weights are on meta between uses, and come to the others' device to compute.
    devices = {str(weights.device) for weights in model.parameters()} - {"meta"}
    if len(devices) > 1:
        raise UnsupportedError(
            f"its weights are spread over {', '.join(sorted(devices))}, and a pager has one device"
        )


def check_inputs(model: PreTrainedModel, inputs: Mapping[str, Any], device: torch.device) -> None:
    """For a cache that was made when the model was on `device`."""
    if device != HOST and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("a paged pass cannot be captured in a CUDA graph: its pages move")
    wants_weights = inputs.get("output_attentions")
    if model.config.output_attentions if wants_weights is None else wants_weights:
        raise UnsupportedError("output_attentions needs weights that the kernels never form")
    mask = inputs.get("attention_mask")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
        raise UnsupportedError(
            "attention_mask must be a 2-D padding mask, not a custom 4-D or per-layer mask"
        )
    for name, value in inputs.items():
        if name in KNOWN_INPUTS:
            if isinstance(value, torch.Tensor) and value.device not in (HOST, device):
                raise UnsupportedError(
                    f"{name} is on {value.device}, but the cache was made for a model on "
                    f"{device_name(device)}"
                )
        elif isinstance(value, torch.Tensor) or (isinstance(value, Mapping | list) and value):
            raise UnsupportedError(
                f"it was given {name}, and only text is served: no images, audio or encoder states"
            )
    # The mask would show this too, but not if a chunk's edge fell between the tokens.
    if hasattr(model.config, "vision_config"):
        for name in "token_type_ids", "mm_token_type_ids":
            if inputs.get(name) is not None and inputs[name].any():
                raise UnsupportedError(
                    f"{name} marks image tokens, whose attention may be bidirectional"
                )


@dataclass(frozen=True)
class RopeLimits:
    """Lengths at which the model changes how it rotates keys, the cached ones' positions too."""

    longrope: int | None
    dynamic: int | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "RopeLimits":
        config = model.config.get_text_config(decoder=True)
        parameters = getattr(config, "rope_parameters", None) or {}
        per_layer_type = [value for value in parameters.values() if isinstance(value, Mapping)]
        longrope = dynamic = None
        for rope in per_layer_type or [parameters]:
            kind = rope.get("rope_type") or ""
            if kind == "longrope":
                longrope = rope["original_max_position_embeddings"]
            elif "dynamic" in kind:
                dynamic = config.max_position_embeddings
        return cls(longrope, dynamic)

    def is_long(self, positions: torch.Tensor) -> bool:
        """Whether a pass over `positions` uses LongRoPE's long factors."""
        if self.dynamic is None and self.longrope is None:
            return False
        last = int(positions.max())
        if self.dynamic is not None and last >= self.dynamic:
            raise UnsupportedError(
                f"beyond {self.dynamic} tokens its dynamic RoPE rescales with every token, which "
                "leaves the cached keys stale"
            )
        return self.longrope is not None and last >= self.longrope

    def switch_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"LongRoPE switches frequencies at {self.longrope} tokens, which leaves the cached "
            "keys stale. Call generate() with the whole text so far, and they are recomputed"
        )
