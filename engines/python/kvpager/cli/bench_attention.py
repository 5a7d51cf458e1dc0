"""Decode and prefill attention through kvp_attend, against the fastest way to call torch's SDPA."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .bench_decode import DIM, KV_HEADS, Q_HEADS, PagedDecode, checked_error, draw_inputs, nr_copies
from .timing import Burst, Row, compare, time_each

_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


def _sdpa_setups(query: torch.Tensor, kv: torch.Tensor, rotation_bytes: int) -> dict[str, Burst]:
    def burst(query: torch.Tensor, copies: list[tuple[torch.Tensor, ...]], gqa: bool) -> float:
        return time_each(
            lambda i: sdpa(query, copies[i][0], copies[i][1], enable_gqa=gqa), len(copies)
        )

    setups: dict[str, Burst] = {}
    for dtype, name in _NAMES.items():
        copies = [
            kv.to(dtype, copy=True).unbind() for _ in range(nr_copies(kv, dtype, rotation_bytes))
        ]
        folded = query.to(dtype).view(1, KV_HEADS, -1, DIM)
        setups[f"{name}, GQA flag"] = functools.partial(burst, query.to(dtype), copies, True)
        setups[f"{name}, heads folded into rows"] = functools.partial(burst, folded, copies, False)
    return setups


def _causal_setups(query: torch.Tensor, kv: torch.Tensor) -> dict[str, Burst]:
    def burst(query: torch.Tensor, kv: torch.Tensor, gqa: bool) -> float:
        return time_each(lambda _: sdpa(query, kv[0], kv[1], is_causal=True, enable_gqa=gqa), 1)

    setups: dict[str, Burst] = {}
    repeated = kv.repeat_interleave(Q_HEADS // KV_HEADS, dim=2)
    for dtype, name in _NAMES.items():
        setups[f"{name}, GQA flag"] = functools.partial(burst, query.to(dtype), kv.to(dtype), True)
        setups[f"{name}, heads repeated"] = functools.partial(
            burst, query.to(dtype), repeated.to(dtype), False
        )
    return setups


def _best_ms(setups: Mapping[str, Burst]) -> dict[str, float]:
    trials = [{name: burst() for name, burst in setups.items()} for _ in range(3)]
    return {name: 1e3 * min(trial[name] for trial in trials) for name in setups}


def _race(paged: PagedDecode, peer: Burst, expected: torch.Tensor, nr_rounds: int) -> Row:
    times = compare(paged.burst, peer, nr_rounds)
    kernel = paged.batch.pager.stats()["kernel"]
    paged.batch.close()
    error = checked_error("paged attention", paged.output, expected)
    return {**times, "kernel": kernel, "relative_error": error}


def _shape(dtype: torch.dtype, nr_tokens: int, nr_threads: int) -> str:
    return f"{_NAMES[dtype]}, {nr_tokens} tokens, {nr_threads} thread{'s' * (nr_threads > 1)}"


def attention_rows(
    nr_tokens: int,
    rotation_bytes: int,
    thread_counts: Sequence[int],
    nr_rounds: int,
    target: float | None,
) -> Iterator[Row]:
    query, kv = draw_inputs(1, nr_tokens)
    expected = sdpa(query, kv[0], kv[1], enable_gqa=True)
    setups = _sdpa_setups(query, kv, rotation_bytes)
    for nr_threads in thread_counts:
        torch.set_num_threads(nr_threads)
        setups_ms = _best_ms(setups)
        best = min(setups_ms, key=setups_ms.__getitem__)
        for dtype in torch.float16, torch.bfloat16:
            paged = PagedDecode(query, kv, dtype, nr_copies(kv, dtype, rotation_bytes))
            yield {
                "name": f"attention {_shape(dtype, nr_tokens, nr_threads)}",
                "baseline": f"torch SDPA, {best}",
                "target": target,
                **_race(paged, setups[best], expected, nr_rounds),
                "baseline_setups_ms": setups_ms,
            }


def prefill_rows(
    nr_tokens: int, nr_threads: int, nr_rounds: int, target: float | None
) -> Iterator[Row]:
    torch.set_num_threads(nr_threads)
    query, kv = draw_inputs(1, nr_tokens, nr_queries=nr_tokens)
    expected = sdpa(query, kv[0], kv[1], is_causal=True, enable_gqa=True)
    # One group of heads is enough to choose by, and a type that the CPU lacks is very slow.
    setups_ms = _best_ms(_causal_setups(query[:, : Q_HEADS // KV_HEADS], kv[:, :, :1]))
    best = min(setups_ms, key=setups_ms.__getitem__)
    peer = _causal_setups(query, kv)[best]
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        yield {
            "name": f"prefill {_shape(dtype, nr_tokens, nr_threads)}",
            "baseline": f"torch SDPA, {best}",
            "target": target,
            **_race(PagedDecode(query, kv, dtype, 1), peer, expected, nr_rounds),
            "baseline_setups_ms": setups_ms,
        }
