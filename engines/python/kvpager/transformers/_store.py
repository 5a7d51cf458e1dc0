"""A cache's state: native rows, and the history that says how long each must be."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from .._batch import Batch
from ..errors import InvalidArgumentError, PagerError, TokensGoneError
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
        # The latest pass may yet be cropped, so it is compressed only before the next one.
        self.speculative = False
        self._uncompressed = False
        # The tokens that each row will have at the end of the prompt that is being computed.
        self.prompt_ends: list[int] | None = None
        self._announced = False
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
            # Another cache's want of room may have compressed a row that had committed.
            with contextlib.suppress(TokensGoneError):
                self.batch.roll_back(_history.lengths(self.history))
                self.unsettled = False
                return
        self.reset()

    def before_step(self) -> None:
        self.compress()
        # Only once: another announcement would start another prompt.
        if self.prompt_ends is not None and not self._announced:
            self.batch.expect_prompt(self.prompt_ends)

    def after_step(self) -> None:
        """Runs once the step stands: what is compressed cannot be taken back."""
        self._uncompressed = self.batch.is_lossy or self.batch.trims_windows
        if self.prompt_ends is not None and self.prompt_ends == _history.lengths(self.history):
            self.prompt_ends = None
        self._announced = self.prompt_ends is not None
        if not self.speculative:
            self.compress()

    def compress(self) -> None:
        if self._uncompressed:
            self.batch.compress()
            self._uncompressed = False

    def end_generation(self, speculative: bool) -> None:
        """Withdraws an unfinished prompt, and compresses what speculation left."""
        self.speculative = speculative
        if self.prompt_ends is not None:
            self.prompt_ends, self._announced, self._uncompressed = None, False, True
            self.batch.expect_prompt([0] * len(self.batch.seqs))
        if not speculative:
            self.compress()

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

    def sibling(self, policy: str) -> "Store":
        """An empty store whose rows may share a forward pass with this one's."""
        return Store(self.batch.sibling(policy), self.geometry, self.rope)

    def take(self, other: "Store") -> None:
        """Moves the rows of a sibling that has as many columns below this store's."""
        history = torch.cat([self.history, other.history]) if len(self.history) else other.history
        self.batch.take(other.batch)
        self.history, self.long_rope, other.history = history, other.long_rope, _history.empty()

    def fork(self) -> "Store":
        child = Store(self.batch.fork(), self.geometry, self.rope)
        child.history, child.long_rope = self.history, self.long_rope
        child.speculative, child._uncompressed = self.speculative, self._uncompressed
        return child
