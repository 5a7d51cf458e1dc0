"""A forward pass in which each layer computes only the tokens that the pager selects for it.

The batch stays a rectangle. Each row's survivors move to its right end, and whatever lies to
their left counts as padding. The columns whose outputs are wanted stay in place, pads included.
"""

import ctypes
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._abi import check, lib
from .._torch import HOST
from ..errors import UnsupportedError
from . import _dispatch
from ._history import History
from ._placeholders import PagedMask
from ._step import Step
from ._store import Store

# The pager prunes no shorter step.
_FEWEST_TOKENS = 64
_POSITION_ARGUMENTS = ("position_embeddings", "position_ids")


def call_layer(original: _dispatch.Function, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a decoder layer's `__call__`, so its hooks see what it really computes."""
    step = _dispatch.current()
    if not isinstance(step, PruningStep):
        return original(*args, **kwargs)
    layer, hidden, *rest = args
    return original(layer, step.narrow(hidden), *rest, **step.with_positions(kwargs))


def _gather(tensor: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Each row's own columns of [batch or 1, column, ...]."""
    columns = columns.to(tensor.device)
    rows = torch.arange(len(columns), device=tensor.device)[:, None]
    return tensor.expand(len(columns), *tensor.shape[1:])[rows, columns]


class PruningStep(Step):
    """For a caller that reads the outputs of the last `nr_wanted` columns alone."""

    def __init__(self, nr_wanted: int, store: Store, history: History, start: int) -> None:
        super().__init__(store, history, start)
        self._nr_wanted = nr_wanted
        # These are on the host: [row, column of the pass], and [row, column of the rectangle].
        self._is_token = self._stored[:, start:]
        self._origins = torch.arange(self._nr_columns, device=HOST).expand(self._nr_rows, -1)
        self._device_origins = self._origins
        # The rows that may lose tokens: each one's sequence, and the columns of its tokens.
        self._prunable: dict[int, tuple[int, torch.Tensor]] = {}
        self._indices = torch.empty(self._nr_columns, dtype=torch.int32, device=HOST)

    def begin(self) -> None:
        super().begin()
        nr_protected = ctypes.c_uint32()
        for row, (seq, count) in zip(self._rows, self._spans, strict=True):
            if count >= _FEWEST_TOKENS:
                check(lib.kvp_step_observed_queries(seq, nr_protected))
                if int(self._is_token[row, -self._nr_wanted :].sum()) <= nr_protected.value:
                    self._prunable[row] = seq, self._is_token[row].nonzero()[:, 0]

    def narrow(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the output of the layer that attended last, the input of the next."""
        if not (self._layer and self._prunable):
            return hidden
        kept = self._survivors().gather(1, self._origins)
        if int(kept.sum()) == sum(count for _, count in self._spans):
            return hidden
        carried = kept.clone()
        carried[:, -self._nr_wanted :] = True
        order = carried.argsort(dim=1, stable=True)[:, -int(carried.sum(1).max()) :]
        self.has_pruned = True
        self._origins = self._origins.gather(1, order)
        self._device_origins = self._origins.to(self._device)
        self._lay_out(kept.gather(1, order))
        return _gather(hidden, order)

    def with_positions(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A layer's arguments, with the original positions of the columns that are left."""
        if not self.has_pruned:
            return arguments
        positions = {name: arguments[name] for name in _POSITION_ARGUMENTS}
        narrowed: dict[str, Any] = tree_map_only(
            torch.Tensor, lambda x: _gather(x, self._device_origins), positions
        )
        return arguments | narrowed

    def _survivors(self) -> torch.Tensor:
        """bool [row, column of the pass]: the tokens of the layer that is next."""
        survivors, count = self._is_token.clone(), ctypes.c_uint32()
        for row, (seq, columns) in self._prunable.items():
            check(lib.kvp_step_select(seq, self._layer, self._indices.data_ptr(), count))
            survivors[row] = False
            survivors[row, columns[self._indices[: count.value]]] = True
        return survivors

    def _first_positions(self, mask: PagedMask, window: int) -> None:
        if mask.first_columns() is not None:
            raise UnsupportedError("its attention mask is not causal, so it cannot be pruned")
