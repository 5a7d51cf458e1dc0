"""Encodes projections as the safetensors file that the pager reads."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
import torch

from ..errors import PagerError
from .destination import FORMAT
from .factors import Factors
from .sites import Site


def encode(projections: Mapping[Site, Factors], method: str, model: str, weights: str) -> bytes:
    """`model` is a name for messages, and `weights` its weights_id."""
    tensors: dict[str, torch.Tensor] = {}
    checksum = hashlib.blake2b(digest_size=32)
    for site in sorted(projections, key=lambda site: (site.layer, site.side)):
        for part in "down", "up", "offset":
            name = f"layers.{site.layer}.{site.side}.{part}"
            tensors[name] = getattr(projections[site], part).float().contiguous()
            if not tensors[name].isfinite().all():
                raise PagerError(f"calibration failed: {name} is not finite")
            checksum.update(tensors[name].numpy().astype("<f4").tobytes())
    metadata = {
        "format": FORMAT,
        "version": "1",
        "method": method,
        "model": model,
        "weights": weights,
        "rope": "yes" if any(site.rope for site in projections) else "no",
        "checksum": checksum.hexdigest(),
    }
    return safetensors.torch.save(tensors, metadata)
