"""Sums the outcomes of each cache up into one row of figures."""

import math
import operator
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from .intervals import estimate
from .outcome import Outcome
from .passages import Passage, Task
from .specs import AUTO, FORGETFUL, REFERENCE, Spec, recalls

Row = dict[str, Any]
# For each cache, its outcome on each passage.
Outcomes = Mapping[str, Sequence[Outcome]]

_MIN_CASES, _MIN_REFERENCE, _MAX_FORGETFUL = 50, 0.8, 0.2
# Two caches are compared if their sizes are within this factor.
_LIKE_SIZE = 1.15
_TINY = 1e-12


def compression(outcomes: Sequence[Outcome]) -> float:
    return 1 / fmean(outcome.decode_share for outcome in outcomes)


def summarize(passages: Sequence[Passage], outcomes: Outcomes) -> dict[str, Any]:
    task = passages[0].task
    return {
        "retrieval_check": _check_retrieval(task, outcomes) if task.turns else None,
        "rows": [_row(name, passages, outcomes) for name in outcomes],
    }


def _row(name: str, passages: Sequence[Passage], outcomes: Outcomes) -> Row:
    own, full, task = outcomes[name], outcomes[REFERENCE], passages[0].task
    by_text = {}
    for source in dict.fromkeys(passage.source for passage in passages):
        picks = [index for index, passage in enumerate(passages) if passage.source == source]
        by_text[source] = _quality([own[i] for i in picks], [full[i] for i in picks])
    return {
        "policy": name,
        "compression": compression(own),
        "resident_bytes": round(fmean(outcome.decode_bytes for outcome in own)),
        "resident_share": 1 / compression(own),
        "prefill_peak_share": _mean([outcome.prefill_share for outcome in own]),
        "prefill_ms": _mean([outcome.prefill_seconds for outcome in own], 1e3),
        "decode_ms_per_token": _mean([outcome.seconds_per_token for outcome in own], 1e3),
        "read_share": _read_share(own),
        **_quality(own, full),
        "retrieval": _retrieval(task, own, full) if task.turns else None,
        "versus_auto": _versus_auto(name, outcomes),
        "by_text": by_text,
    }


def _mean(values: Sequence[float | None], scale: float = 1) -> float | None:
    known = [value for value in values if value is not None]
    return scale * fmean(known) if known else None


def _read_share(outcomes: Sequence[Outcome]) -> float | None:
    spilled_bytes = sum(outcome.spilled_bytes for outcome in outcomes)
    return (
        sum(outcome.read_bytes for outcome in outcomes) / spilled_bytes if spilled_bytes else None
    )


def _losses(outcomes: Sequence[Outcome]) -> list[float]:
    return [fmean(outcome.losses) for outcome in outcomes]


def _divergences(outcomes: Sequence[Outcome]) -> list[float]:
    return [fmean(outcome.divergences) for outcome in outcomes]


def _quality(own: Sequence[Outcome], full: Sequence[Outcome]) -> Row:
    return {
        "perplexity": math.exp(fmean(_losses(own))),
        "perplexity_change": estimate(lambda a, b: math.expm1(a - b), _losses(own), _losses(full)),
        "kl": estimate(float, _divergences(own)),
    }


def _hits(task: Task, outcomes: Sequence[Outcome]) -> list[list[bool]]:
    """[passage][turn]: whether greedy decoding would have copied the whole answer."""
    starts = range(0, task.turns * task.answer, task.answer)
    return [[all(x.copied[at : at + task.answer]) for at in starts] for x in outcomes]


def _accuracies(task: Task, outcomes: Sequence[Outcome]) -> list[float]:
    return [fmean(turns) for turns in _hits(task, outcomes)]


def _retrieval(task: Task, own: Sequence[Outcome], full: Sequence[Outcome]) -> Row:
    return {
        "accuracy": estimate(float, _accuracies(task, own)),
        "change": estimate(operator.sub, _accuracies(task, own), _accuracies(task, full)),
        "by_turn": [fmean(turn) for turn in zip(*_hits(task, own), strict=True)],
        "tokens_copied": fmean(fmean(outcome.copied) for outcome in own),
    }


def _versus_auto(name: str, outcomes: Outcomes) -> Row | None:
    """This cache's divergence and bytes as multiples of those of the `auto` nearest in size."""
    own = outcomes[name]
    autos = [other for other in outcomes if Spec.parse(other).name == AUTO]
    if name == REFERENCE or name in autos or not autos:
        return None
    # A cache is held against an `auto` that has a disk only if it has one too.
    autos = [auto for auto in autos if recalls(auto) == recalls(name)] or autos
    sizes = {auto: compression(outcomes[auto]) / compression(own) for auto in autos}
    auto = min(autos, key=lambda auto: abs(math.log(sizes[auto])))
    if not 1 / _LIKE_SIZE <= sizes[auto] <= _LIKE_SIZE:
        return None
    samples = _divergences(own), _divergences(outcomes[auto])
    ratio = estimate(lambda a, b: max(a, _TINY) / max(b, _TINY), *samples)
    return {"policy": auto, "bytes_ratio": sizes[auto], "kl_ratio": ratio}


def _check_retrieval(task: Task, outcomes: Outcomes) -> Row:
    nr_cases = task.turns * len(outcomes[REFERENCE])
    full, forgetful = (fmean(_accuracies(task, outcomes[name])) for name in (REFERENCE, FORGETFUL))
    problems = []
    if nr_cases < _MIN_CASES:
        problems.append(f"it has fewer than {_MIN_CASES} cases (raise --passages or --turns)")
    if full < _MIN_REFERENCE:
        problems.append(
            f"the full cache scores under {_MIN_REFERENCE:.0%} (raise --cue, or lower --answer "
            "or --context)"
        )
    if forgetful >= _MAX_FORGETFUL:
        problems.append(f"{FORGETFUL} scores {_MAX_FORGETFUL:.0%} or more (raise --context)")
    return {
        "valid": not problems,
        "problems": problems,
        "cases": nr_cases,
        "full_cache": full,
        "streaming": forgetful,
    }
