"""A cache's state: native rows, and the history that says how long each must be."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from .._batch import Batch
from .._torch import HOST
from ..errors import InvalidArgumentError, PagerError, TokensGoneError
from ._history import History
from ._placeholders import PagedStates
from ._probe import Geometry
from ._reuse import Reuse
from ._support import RopeLimits


class Store:
    """Methods that change it are called inside `with store.use()`."""

    def __init__(self, batch: Batch, geometry: Geometry, rope: RopeLimits) -> None:
        self.batch = batch
        self.geometry = geometry
        self.rope = rope
        self.history = History.empty()
        self.long_rope = False
        self.reuse: Reuse | None = None
        # For each layer with attention sinks on a device: the parameter, and its host copy.
        self._sinks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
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
        if self.history.nr_columns:
            # Another cache's want of room may have compressed a row that had committed.
            with contextlib.suppress(TokensGoneError):
                self.batch.roll_back(self.history.lengths())
                self.unsettled = False
                return
        self.reset()

    def before_step(self) -> None:
        self.compress()
        # Only once: another announcement would start another prompt.
        if self.prompt_ends is not None and not self._announced:
            self.batch.expect_prompt(self.prompt_ends)

    def announce(self, prompt_ends: list[int]) -> None:
        self.prompt_ends, self._announced = prompt_ends, False

    def after_step(self) -> None:
        """Runs once the step stands: what is compressed cannot be taken back."""
        self._uncompressed = self.batch.is_lossy or self.batch.trims_windows
        if self.prompt_ends is not None and self.prompt_ends == self.history.lengths():
            self.prompt_ends = None
        self._announced = self.prompt_ends is not None
        if not self.speculative:
            self.compress()

    def compress(self) -> None:
        if self._uncompressed:
            self.batch.compress()
            self._uncompressed = False

    def end_generation(self, speculative: bool) -> None:
        """Withdraws an unfinished prompt, publishes, and compresses what speculation left."""
        self.speculative = speculative
        if self.prompt_ends is not None:
            self.prompt_ends, self._announced, self._uncompressed = None, False, True
            self.batch.expect_prompt([0] * len(self.batch.seqs))
        if self.reuse:
            self.reuse.end_call(self)
        if not speculative:
            self.compress()
            # On a GPU a policy may lag so as not to wait. Asked once more, it catches up.
            if self.batch.is_lossy and self.geometry.device != HOST:
                self.batch.compress()

    def committed_length(self) -> int:
        return self.history.nr_columns

    def length(self, layer_idx: int) -> int:
        return self.history.nr_columns + (self.step_columns if layer_idx in self.updated else 0)

    def update(
        self, layer_idx: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedStates, PagedStates]:
        if not self.step_columns:
            raise InvalidArgumentError(
                "a PagedCache works only in a forward pass of the model that it was made for"
            )
        self.updated.add(layer_idx)
        return PagedStates(layer_idx, keys), PagedStates(layer_idx, values)

    def sink_logits(self, layer: int, sinks: torch.Tensor) -> torch.Tensor:
        """As float32 on the host. A parameter on a device is read once between resets."""
        source, logits = self._sinks.get(layer, (None, sinks))
        if source is not sinks:
            logits = sinks.detach().to(HOST, torch.float32).contiguous()
            if isinstance(sinks, torch.nn.Parameter) and not sinks.is_cpu:
                self._sinks[layer] = sinks, logits
        return logits

    def reset(self, nr_rows: int = 0) -> None:
        self.history, self.unsettled = History.empty(), True
        self._sinks = {}
        self.batch.reset(nr_rows)
        self.history, self.unsettled = History.empty(nr_rows), False

    def select(self, rows: Sequence[int]) -> None:
        self._change(self.history.select(rows), self.batch.select, rows)

    def truncate(self, nr_columns: int) -> None:
        if not nr_columns:
            self.reset()
        elif nr_columns < self.history.nr_columns:
            history = self.history.prefix(nr_columns)
            self._change(history, self.batch.truncate, history.lengths())

    def _change(
        self, history: History, change: Callable[[Sequence[int]], None], rows: Sequence[int]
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
        history = self.history.join(other.history, axis=0)
        self.batch.take(other.batch)
        self.history, self.long_rope, other.history = history, other.long_rope, History.empty()

    def fork(self) -> "Store":
        child = Store(self.batch.fork(), self.geometry, self.rope)
        child.history, child.long_rope, child._sinks = self.history, self.long_rope, self._sinks
        child.speculative, child._uncompressed = self.speculative, self._uncompressed
        child.reuse = self.reuse and self.reuse.fork()
        return child
