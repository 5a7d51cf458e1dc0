"""Decode attention through kvp_attend, against the fastest way to call torch's SDPA."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .bench_decode import DIM, KV_HEADS, PagedDecode, checked_error, draw_inputs, nr_copies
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
        trials = [{name: burst() for name, burst in setups.items()} for _ in range(3)]
        setups_ms = {name: 1e3 * min(trial[name] for trial in trials) for name in setups}
        best = min(setups_ms, key=setups_ms.__getitem__)
        for dtype in torch.float16, torch.bfloat16:
            paged = PagedDecode(query, kv, dtype, nr_copies(kv, dtype, rotation_bytes))
            times = compare(paged.burst, setups[best], nr_rounds)
            kernel = paged.batch.pager.stats()["kernel"]
            paged.batch.close()
            error = checked_error("paged attention", paged.output, expected)
            threads = f"{nr_threads} thread{'s' * (nr_threads > 1)}"
            yield {
                "name": f"attention {_NAMES[dtype]}, {nr_tokens} tokens, {threads}",
                "baseline": f"torch SDPA, {best}",
                "target": target,
                **times,
                "kernel": kernel,
                "relative_error": error,
                "baseline_setups_ms": setups_ms,
            }
