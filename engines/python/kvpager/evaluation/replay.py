"""Shares one exact prefill among policies.

Until a prompt's step commits nothing is lost, so its queries, keys and values are the same under
every policy that does not prune. They are recorded once, and handed to each sequence as one step.
"""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import torch

from .._abi import check, lib
from ..transformers import _dispatch
from ..transformers._history import History
from ..transformers._step import Step, run_step
from ..transformers._store import Store


@dataclass
class Recording:
    """The arguments of each attention call in a pass over one row of `ids`."""

    ids: torch.Tensor
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)

    def states(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values, [1, head, token, dim]."""
        return [(key.new, value.new) for (_, _, key, value, *_), _ in self.calls]


class RecordingStep(Step):
    def __init__(self, recording: Recording, store: Store, history: History, start: int) -> None:
        super().__init__(store, history, start)
        self._recording = recording

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        def attend(*args: Any, **kwargs: Any) -> Any:
            self._recording.calls.append((args, kwargs))
            return self._attend(*args, **kwargs)

        return attend


class _ObservedStep(Step):
    """Attends with just the last queries, from which the policy learns. The output is void."""

    def _call_attend(self, queries: torch.Tensor) -> None:
        item, count = self._items[0], ctypes.c_uint32()
        check(lib.kvp_step_observed_queries(item.seq, count))
        if not count.value:
            return
        tail = type(item).from_buffer_copy(item)
        tail.nr_queries = min(count.value, item.nr_queries)
        nr_skipped = item.nr_queries - tail.nr_queries
        tail.queries.data += nr_skipped * tail.queries.token_stride * queries.itemsize
        if tail.first_visible:
            tail.first_visible += nr_skipped * ctypes.sizeof(ctypes.c_uint32)
        check(lib.kvp_attend(self._call, tail, 1))


def replay(recording: Recording, store: Store) -> None:
    """Gives an empty store the recorded prompt, as a forward pass over it would."""

    def forward() -> None:
        step = _dispatch.current()
        assert isinstance(step, Step)
        for args, kwargs in recording.calls:
            step._attend(*args, **kwargs)

    run_step(store, forward, {"input_ids": recording.ids}, _ObservedStep)
