"""A cache's state: native rows, and the history that says how long each must be."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from .._batch import Batch
from ..errors import InvalidArgumentError, PagerError
from . import _history
from ._placeholders import PagedStates
from ._probe import Geometry
from ._support import RopeLimits


class Store:
    """Methods that change it are called inside `with store.use()`."""

    def __init__(self, batch: Batch, geometry: Geometry, rope: RopeLimits) -> None:
        self.batch = batch
        self.geometry = geometry
        self.rope = rope
        self.history = _history.empty()
        self.long_rope = False
        # While a step runs: its columns, and the layers that have been given them.
        self.step_columns = 0
        self.updated: set[int] = set()
        # The native rows may be ahead of the history.
        self.unsettled = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps the cache open and other threads out of it."""
        # The batch comes first: it turns a forked child away from a lock that may be held.
        with self.batch.use(), self._lock:
            yield

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """The same, between steps."""
        with self.hold():
            if self.step_columns:
                raise InvalidArgumentError("the cache is in the middle of a forward pass")
            self.settle()
            yield

    def settle(self) -> None:
        """Takes back what an interrupted change left. Safe to interrupt and to repeat."""
        if not self.unsettled:
            return
        if self.history.shape[1]:
            self.batch.roll_back(_history.lengths(self.history))
        else:
            self.batch.reset(0)
            self.history = _history.empty()
        self.unsettled = False

    def committed_length(self) -> int:
        return self.history.shape[1]

    def length(self, layer_idx: int) -> int:
        return self.history.shape[1] + (self.step_columns if layer_idx in self.updated else 0)

    def update(
        self, layer_idx: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedStates, PagedStates]:
        if not self.step_columns:
            raise InvalidArgumentError(
                "a PagedCache works only in a forward pass of the model that it was made for"
            )
        self.updated.add(layer_idx)
        return PagedStates(layer_idx, keys), PagedStates(layer_idx, values)

    def reset(self, nr_rows: int = 0) -> None:
        self.history, self.unsettled = _history.empty(), True
        self.batch.reset(nr_rows)
        self.history, self.unsettled = _history.empty(nr_rows), False

    def select(self, rows: Sequence[int]) -> None:
        history = self.history[list(rows)]
        self._change(history, self.batch.select, rows)

    def truncate(self, nr_columns: int) -> None:
        if not nr_columns:
            self.reset()
        elif nr_columns < self.history.shape[1]:
            history = self.history[:, :nr_columns]
            self._change(history, self.batch.truncate, _history.lengths(history))

    def _change(
        self, history: torch.Tensor, change: Callable[[Sequence[int]], None], rows: Sequence[int]
    ) -> None:
        try:
            change(rows)
            self.history = history
        except PagerError:
            raise
        except BaseException:
            # The library's errors change nothing, but an interrupt may land halfway. An empty
            # cache is better than rows that belong to another history.
            self.reset()
            raise

    def fork(self) -> "Store":
        child = Store(self.batch.fork(), self.geometry, self.rope)
        child.history, child.long_rope = self.history, self.long_rope
        return child
