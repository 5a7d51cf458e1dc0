"""Fills a RAM budget with sequences, and times how fast they decode together."""

import time
from typing import Any

import torch

from .._batch import seq_stats
from ..errors import BudgetError
from ..transformers._store import Store
from .engine import Engine
from .passages import Passage
from .replay import Recording

# Beside its prompt, a prefill needs room for the compressed copy, staging and arenas' slack.
_PREFILL_MARGIN = 1.5


@torch.no_grad()
def measure_capacity(
    engine: Engine, recording: Recording, passage: Passage, policy: str
) -> dict[str, Any]:
    """`engine` has an empty pager. Each sequence has the same prompt, in pages of its own."""
    with engine.store() as batch:
        _admit(engine, recording, batch, policy)
        nr_tokens, started, cpu_started = 0, time.perf_counter(), time.process_time()
        for token in passage.stream[: passage.task.continuation]:
            _step(engine, batch, token)
            nr_tokens += len(batch.history)
        sizes = batch.batch.total("footprint_bytes", "dense_16bit_bytes")
        return {
            "policy": policy,
            "sequences": len(batch.history),
            "compression": sizes["dense_16bit_bytes"] / max(1, sizes["footprint_bytes"]),
            "tokens_per_second": nr_tokens / (time.perf_counter() - started),
            "tokens_per_cpu_second": nr_tokens / (time.process_time() - cpu_started),
            "resident_peak_bytes": engine.pager.stats()["resident_peak_bytes"],
        }


def _admit(engine: Engine, recording: Recording, batch: Store, policy: str) -> None:
    """Adds sequences while a prompt fits uncompressed beside the others at their asked size."""
    # Sizes are summed as admitted: the pager's own count would fall if pressure did squeeze them.
    free_bytes, prompt_bytes = engine.pager.stats()["budget_bytes"], 0
    while _PREFILL_MARGIN * prompt_bytes <= free_bytes:
        with engine.store(policy) as store:
            try:
                engine.fill(store, recording)
                prompt_bytes = seq_stats(store.batch.seqs[0]).footprint_bytes
                engine.compress(store)
            except BudgetError:
                return
            free_bytes -= seq_stats(store.batch.seqs[0]).footprint_bytes
            with batch.use():
                batch.take(store)


def _step(engine: Engine, batch: Store, token: int) -> None:
    """As a server would, preempts sequences until the step fits."""
    while nr_rows := len(batch.history):
        try:
            engine.decode(batch, torch.full((nr_rows, 1), token))
        except BudgetError:
            with batch.use():
                batch.select(range(nr_rows - 1))
        else:
            with batch.use():
                batch.batch.compress()
            return
