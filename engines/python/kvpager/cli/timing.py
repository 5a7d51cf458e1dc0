"""Compares two contenders on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
# Runs a short burst, and returns the seconds that one operation in it took.
Burst = Callable[[], float]


def time_each(
    operation: Callable[[int], object],
    nr_operations: int,
    wait: Callable[[], object] = lambda: None,
) -> float:
    """The mean seconds of `operation(i)`. `wait` blocks until the work queued so far has run."""
    wait()
    start = time.perf_counter()
    for index in range(nr_operations):
        operation(index)
    wait()
    return (time.perf_counter() - start) / nr_operations


def compare(ours: Burst, peer: Burst, nr_rounds: int) -> Row:
    """Alternates the two, each going first in turn. The ratio is the median of the rounds'."""
    times: dict[Burst, list[float]] = {ours: [], peer: []}
    for burst in times:
        burst()
    for index in range(nr_rounds):
        for burst in (peer, ours) if index % 2 else (ours, peer):
            times[burst].append(1e3 * burst())
    return {
        "ratio": statistics.median(p / o for o, p in zip(times[ours], times[peer], strict=True)),
        "ours_ms": statistics.median(times[ours]),
        "baseline_ms": statistics.median(times[peer]),
        "ours_rounds_ms": times[ours],
        "baseline_rounds_ms": times[peer],
    }
