"""Drives a model over batches whose rows each have a policy of their own."""

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from .._abi import check, lib
from ..pager import Pager
from ..policy import PolicyTraits, policy_traits
from ..transformers import PagedCache
from ..transformers._description import describe
from ..transformers._history import History
from ..transformers._probe import cache_argument
from ..transformers._pruning import PruningStep
from ..transformers._step import Step, run_step
from ..transformers._store import Store
from .replay import Recording, RecordingStep, replay
from .specs import REFERENCE


class _TimedStep(Step):
    """Attends row by row, and adds the CPU time that each takes to `seconds`."""

    def __init__(self, seconds: list[float], store: Store, history: History, start: int) -> None:
        super().__init__(store, history, start)
        self._seconds = seconds

    def _call_attend(self, queries: torch.Tensor) -> None:
        for row, item in enumerate(self._items):
            started = time.process_time()
            check(lib.kvp_attend(self._call, item, 1))
            self._seconds[row] += time.process_time() - started


class Engine:
    """Its stores share one native model. They leave compression to `compress`."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: Any, policies: Sequence[str], pager: Pager
    ) -> None:
        traits = functools.reduce(operator.or_, map(policy_traits, policies), PolicyTraits(0))
        description = describe(model, traits, tokenizer)
        self.model, self.pager, self.geometry = model, pager, description.geometry
        self._root = description.open(pager, REFERENCE)
        self._cache_argument = cache_argument(model)
        # Only a sequence shows whether a policy suits the model, and a run may take hours.
        for policy in policies:
            with self.store(policy) as store, store.use():
                store.reset(1)

    @contextlib.contextmanager
    def store(self, policy: str = REFERENCE) -> Iterator[Store]:
        store = self._root.sibling(policy)
        store.speculative = True
        try:
            yield store
        finally:
            store.batch.close()

    def record(self, store: Store, prompt: Sequence[int]) -> Recording:
        """Prefills an empty store."""
        recording = Recording(torch.tensor([prompt]))
        self._forward(store, recording.ids, functools.partial(RecordingStep, recording))
        return recording

    def fill(self, store: Store, recording: Recording) -> None:
        """Gives an empty store the recorded prompt. Pruning changes it, so that computes anew."""
        if store.batch.prunes:
            self._forward(store, recording.ids, functools.partial(PruningStep, 1))
        else:
            replay(recording, store)

    def decode(
        self, store: Store, ids: torch.Tensor, seconds: list[float] | None = None
    ) -> torch.Tensor:
        """The logits after each row of `ids`. Adds each row's time in attention to `seconds`."""
        step = Step if seconds is None else functools.partial(_TimedStep, seconds)
        return self._forward(store, ids, step)

    def compress(self, store: Store, seconds: list[float] | None = None) -> None:
        """Unlike a cache's own, this raises if it fails: the sizes measured would be wrong."""
        with store.use():
            for row, seq in enumerate(store.batch.seqs):
                started = time.process_time()
                check(lib.kvp_seq_compress(seq))
                if seconds is not None:
                    seconds[row] += time.process_time() - started

    def _forward(
        self, store: Store, ids: torch.Tensor, make_step: Callable[..., Step]
    ) -> torch.Tensor:
        cache = {self._cache_argument: PagedCache._around(self.model, store, ids.shape[1])}
        forward = functools.partial(self.model, ids, **cache, use_cache=True, logits_to_keep=1)
        logits: torch.Tensor = run_step(store, forward, {"input_ids": ids}, make_step).logits
        return logits[:, -1]
