"""What a model holds in place of its dense keys, values and mask.

None of these is a tensor. A model that computes with one fails loudly, where an empty tensor
would let it attend to nothing in silence.
"""

from types import FunctionType
from typing import Any

import torch
from transformers.masking_utils import (
    causal_mask_function,
    sdpa_mask,
    sliding_window_causal_mask_function,
)

from .._torch import HOST
from ..errors import UnsupportedError

# Mask elements evaluated at once, which bounds the memory that a long prompt takes.
_SLAB_ELEMENTS = 1 << 22
# In place of a query's first column, why it has none.
_BROKEN, _LOOKS_AHEAD = -1, -2


class PagedStates:
    """All of a layer's keys or values. `new` is this step's part, [batch, head, token, dim]."""

    __slots__ = ("layer_idx", "new")

    def __init__(self, layer_idx: int, new: torch.Tensor) -> None:
        self.layer_idx = layer_idx
        self.new = new

    def to(self, device: torch.device, non_blocking: bool = False) -> "PagedStates":
        """Layers that share KV move it to their own device, which is the only one."""
        if not isinstance(device, torch.device):
            raise UnsupportedError("it converts its cached keys or values")
        return self

    def contiguous(self) -> "PagedStates":
        return self


class PagedMask:
    """The recipe of a mask, from the arguments that transformers gives a mask interface."""

    ndim = 4

    def __init__(self, **arguments: Any) -> None:
        self.window: int = arguments.get("local_size") or 0
        self._function = arguments["mask_function"]
        self._use_vmap: bool = arguments.get("use_vmap", False)
        self._device: torch.device = arguments.get("device", HOST)
        self._nr_rows: int = arguments["batch_size"]
        self._start: int = arguments["q_offset"]
        self._stop: int = self._start + arguments["q_length"]
        self.is_causal_or_sliding = self._function is causal_mask_function or _same_closure(
            self._function, sliding_window_causal_mask_function(self.window)
        )
        # Now, so that no layer waits for the device. A fault counts only if the mask is used.
        self._first_columns = self._find_first_columns()

    def first_columns(self) -> torch.Tensor | None:
        """The first column that each query sees, [batch, query] on the host; None if it is 0.

        The kernels serve masks in which a query sees an unbroken run of columns that ends at
        itself. That covers causal, sliding and chunked attention; anything else is refused.
        """
        first = self._first_columns
        if first is not None and (fault := int(first.min())) < 0:
            raise UnsupportedError(
                "its attention is bidirectional: some tokens see later ones, as in an encoder or "
                "among image tokens"
                if fault == _LOOKS_AHEAD
                else "its attention mask is neither causal, sliding nor chunked"
            )
        return first

    def _find_first_columns(self) -> torch.Tensor | None:
        if self._function is causal_mask_function:
            return None
        if self.is_causal_or_sliding:
            own = torch.arange(self._start, self._stop, device=HOST)
            return (own + 1 - self.window).clamp(min=0).expand(self._nr_rows, -1)
        # Other functions may hold tensors, so they run where the model does.
        stride = max(1, _SLAB_ELEMENTS // (self._nr_rows * self._stop))
        starts = range(self._start, self._stop, stride)
        slabs = [self._evaluate(at, min(at + stride, self._stop)) for at in starts]
        return torch.cat(slabs, dim=1).cpu()

    def _evaluate(self, start: int, stop: int) -> torch.Tensor:
        visible = sdpa_mask(
            batch_size=self._nr_rows,
            q_length=stop - start,
            kv_length=self._stop,
            q_offset=start,
            mask_function=self._function,
            allow_is_causal_skip=False,
            use_vmap=self._use_vmap,
            device=self._device,
        )
        assert visible is not None
        visible = visible[:, 0]
        columns = torch.arange(self._stop, device=self._device)
        own = columns[start:stop, None]
        first = own + 1 - visible.sum(-1, keepdim=True)
        is_broken = (visible != ((columns >= first) & (columns <= own))).any(-1)
        looks_ahead = (visible & (columns > own)).any(-1)
        return first[..., 0].masked_fill(is_broken, _BROKEN).masked_fill(looks_ahead, _LOOKS_AHEAD)


def _same_closure(ours: object, theirs: object) -> bool:
    """Whether two functions run the same code on the same whole numbers and functions."""
    if isinstance(ours, FunctionType) and isinstance(theirs, FunctionType):
        cells = [tuple(x.cell_contents for x in f.__closure__ or ()) for f in (ours, theirs)]
        return ours.__code__ is theirs.__code__ and _same_closure(*cells)
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        return len(ours) == len(theirs) and all(map(_same_closure, ours, theirs))
    return isinstance(ours, int) and isinstance(theirs, int) and ours == theirs


def check_placeholders(key: object, value: object, mask: object) -> None:
    """Raises unless an attention call got what the cache and the mask interface returned."""
    if not (isinstance(key, PagedStates) and isinstance(value, PagedStates)):
        raise UnsupportedError("it attends to keys that are not in the cache (cross-attention)")
    if not isinstance(mask, PagedMask):
        raise UnsupportedError("it builds its own attention mask or bias")
