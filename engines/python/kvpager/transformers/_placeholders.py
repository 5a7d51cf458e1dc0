"""What a model holds in place of its dense keys, values and mask.

None of these is a tensor. A model that computes with one fails loudly, where an empty tensor
would let it attend to nothing in silence.
"""

from typing import Any

import torch
from transformers.masking_utils import causal_mask_function, sdpa_mask

from ..errors import UnsupportedError

# Mask elements evaluated at once, which bounds the memory that a long prompt takes.
_SLAB_ELEMENTS = 1 << 22


class PagedStates:
    """All of a layer's keys or values. `new` is this step's part, [batch, head, token, dim]."""

    __slots__ = ("layer_idx", "new")

    def __init__(self, layer_idx: int, new: torch.Tensor) -> None:
        self.layer_idx = layer_idx
        self.new = new

    def to(self, device: torch.device, non_blocking: bool = False) -> "PagedStates":
        """Layers that share KV move it to their own device, which is the same CPU."""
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
        self._nr_rows: int = arguments["batch_size"]
        self._start: int = arguments["q_offset"]
        self._stop: int = self._start + arguments["q_length"]

    def first_columns(self) -> torch.Tensor | None:
        """The first column that each query sees, [batch, query]; None if all see column 0.

        The kernels serve masks in which a query sees an unbroken run of columns that ends at
        itself. That covers causal, sliding and chunked attention; anything else is refused.
        """
        if self._function is causal_mask_function:
            return None
        stride = max(1, _SLAB_ELEMENTS // (self._nr_rows * self._stop))
        starts = range(self._start, self._stop, stride)
        return torch.cat([self._evaluate(at, min(at + stride, self._stop)) for at in starts], dim=1)

    def _evaluate(self, start: int, stop: int) -> torch.Tensor:
        visible = sdpa_mask(
            batch_size=self._nr_rows,
            q_length=stop - start,
            kv_length=self._stop,
            q_offset=start,
            mask_function=self._function,
            allow_is_causal_skip=False,
            use_vmap=self._use_vmap,
        )
        assert visible is not None
        visible = visible[:, 0]
        own, columns = torch.arange(start, stop), torch.arange(self._stop)
        first = own + 1 - visible.sum(-1)
        if not torch.equal(visible, (columns >= first[..., None]) & (columns <= own[:, None])):
            if (visible & (columns > own[:, None])).any():
                raise UnsupportedError(
                    "its attention is bidirectional: some tokens see later ones, as in an "
                    "encoder or among image tokens"
                )
            raise UnsupportedError("its attention mask is neither causal, sliding nor chunked")
        return first


def check_placeholders(key: object, value: object, mask: object) -> None:
    """Raises unless an attention call got what the cache and the mask interface returned."""
    if not (isinstance(key, PagedStates) and isinstance(value, PagedStates)):
        raise UnsupportedError("it attends to keys that are not in the cache (cross-attention)")
    if not isinstance(mask, PagedMask):
        raise UnsupportedError("it builds its own attention mask or bias")
