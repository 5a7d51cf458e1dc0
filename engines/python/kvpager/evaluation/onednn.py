"""Runs a model's float32 linear layers in oneDNN.

On AMD processors that is about twice as fast as the BLAS that torch calls by default. This file
imports nothing of kvpager's, since the kvpress worker loads it in another environment.
"""

import functools

import torch


def _linear(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
        x, layer.weight, layer.bias, "none", [], ""
    )
    return y


def use_onednn(model: torch.nn.Module) -> None:
    """For inference only: no gradients flow through the changed layers."""
    if torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32:
                layer.forward = functools.partial(_linear, layer)  # type: ignore[method-assign]
