"""Measures the outcomes that are missing: one prefill a passage, many rows a batch."""

import itertools
import time
from collections.abc import Callable, Sequence

import torch

from .._abi import SeqStats
from .._batch import seq_stats
from ..transformers._store import Store
from .engine import Engine
from .outcome import Tally
from .passages import Passage
from .peers import Peers
from .replay import Recording
from .results import Results
from .specs import REFERENCE


class Runner:
    def __init__(
        self,
        engine: Engine,
        peers: Peers,
        results: Results,
        batch_rows: int,
        note: Callable[[str], None],
    ) -> None:
        self._engine, self._peers, self._results = engine, peers, results
        self._batch_rows, self._note = batch_rows, note
        self._tallies: list[Tally] = []

    @torch.no_grad()
    def run(self, passages: Sequence[Passage], names: Sequence[str]) -> None:
        with self._engine.store() as batch:
            for number, passage in enumerate(passages, 1):
                missing = [name for name in names if not self._results.has(passage, name)]
                if missing:
                    self._note(f"passage {number} of {len(passages)}: {len(missing)} to measure")
                    self._add_passage(batch, passage, missing)
            self._decode(batch)

    def _add_passage(self, batch: Store, passage: Passage, names: list[str]) -> None:
        reference = Tally(REFERENCE, passage, None)
        with self._engine.store() as store:
            recording = self._engine.record(store, passage.prompt)
            self._add_row(batch, store, reference)
        peers = [name for name in names if name in self._peers]
        for name in names:
            if name != REFERENCE and name not in peers:
                self._add_policy(batch, recording, Tally(name, passage, reference))
        if peers:
            self._decode(batch)
            tallies = [Tally(name, passage, reference) for name in peers]
            for tally in self._peers.measure(self._engine, recording, tallies):
                self._results.put(passage, tally.name, tally.outcome)

    def _add_policy(self, batch: Store, recording: Recording, tally: Tally) -> None:
        with self._engine.store(tally.name) as store:
            started = time.process_time()
            self._engine.fill(store, recording)
            # A whole forward pass is not time in the library.
            if not store.batch.prunes:
                tally.outcome.prefill_seconds = time.process_time() - started
            self._add_row(batch, store, tally)

    def _add_row(self, batch: Store, store: Store, tally: Tally) -> None:
        outcome, before, seconds = tally.outcome, seq_stats(store.batch.seqs[0]), [0.0]
        self._engine.compress(store, seconds)
        outcome.prefill_share = before.footprint_bytes / before.dense_16bit_bytes
        if outcome.prefill_seconds is not None:
            outcome.prefill_seconds += seconds[0]
        with batch.use():
            batch.take(store)
        self._tallies.append(tally)
        # Under pressure a policy may give up more than it was asked to.
        stats = self._engine.pager.stats()
        is_tight = stats["resident_bytes"] > stats["budget_bytes"] / 2
        if is_tight or len(self._tallies) >= self._batch_rows:
            self._decode(batch)

    def _decode(self, batch: Store) -> None:
        tallies, self._tallies = self._tallies, []
        if not tallies:
            return
        stops, seconds = tallies[0].passage.stops, [0.0] * len(tallies)
        streams = torch.tensor([tally.passage.stream for tally in tallies])
        before = _add_sizes(batch, tallies)
        for start, stop in itertools.pairwise((0, *stops)):
            logits = self._engine.decode(batch, streams[:, start:stop], seconds)
            self._engine.compress(batch, seconds)
            after = _add_sizes(batch, tallies)
            if stop - start == 1:
                _add_reads(tallies, before, after)
            before = after
            for tally, row in zip(tallies, logits, strict=True):
                tally.add_logits(row)
        for tally, spent in zip(tallies, seconds, strict=True):
            tally.outcome.seconds_per_token = spent / stops[-1]
            self._results.put(tally.passage, tally.name, tally.outcome)
        with batch.use():
            batch.reset()


def _add_sizes(batch: Store, tallies: list[Tally]) -> list[SeqStats]:
    rows = [seq_stats(seq) for seq in batch.batch.seqs]
    for tally, stats in zip(tallies, rows, strict=True):
        tally.add_size(stats.footprint_bytes, stats.dense_16bit_bytes)
    return rows


def _add_reads(tallies: list[Tally], before: list[SeqStats], after: list[SeqStats]) -> None:
    for tally, old, new in zip(tallies, before, after, strict=True):
        tally.outcome.read_bytes += new.refault_bytes - old.refault_bytes
        tally.outcome.spilled_bytes += old.spilled_bytes
