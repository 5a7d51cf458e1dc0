"""Names a model's attention weights, so that projections made for others can be refused.

Rounding to another float type keeps a weight's sign, even where it underflows, while training
flips those of the weights near zero. The name is therefore a hash of sign bits.
"""

import hashlib
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

from ..errors import UnsupportedError

_NR_ROWS = 32


def weights_id(model: PreTrainedModel) -> str:
    """16 hex digits, the same in any float type, on any device and under an unmerged adapter."""
    digest = hashlib.blake2b(digest_size=8)
    for module in _attention_modules(model) or [model]:
        for matrix in _matrices(module):
            digest.update(repr(tuple(matrix.shape)).encode())
            digest.update(matrix.detach()[:_NR_ROWS].cpu().signbit().numpy().tobytes())
    return digest.hexdigest()


def _attention_modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Those that use the cache, which a vision tower's do not."""
    return [
        module
        for module in model.modules()
        if "Attention" in type(module).__name__
        and isinstance(getattr(module, "layer_idx", None), int)
    ]


def _matrices(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The 2-D parameters of a module and its children, without any adapter's."""
    of_adapter = getattr(module, "adapter_layer_names", ())
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim == 2:
            yield _offloaded(module, name) if parameter.is_meta else parameter
    for name, child in module.named_children():
        if name not in of_adapter:
            yield from _matrices(child)


def _offloaded(module: torch.nn.Module, name: str) -> torch.Tensor:
    """A parameter that accelerate keeps elsewhere between uses."""
    hook = getattr(module, "_hf_hook", None)
    for part in getattr(hook, "hooks", [hook]):
        if (weights := getattr(part, "weights_map", None)) is not None:
            tensor: torch.Tensor = weights[name]
            return tensor
    raise UnsupportedError("its attention weights are on the meta device, and cannot be read")
