"""Decode attention through kvp_attend, against the fastest way to call torch's SDPA."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .. import _abi
from .._abi import check, lib
from .._batch import Batch, LayerShape
from .._torch import DTYPES, attend_call
from ..errors import PagerError
from ..pager import Pager
from .timing import Burst, Row, compare, time_each

_Q_HEADS, _KV_HEADS, _DIM = 32, 8, 128
_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}


def _view(tensor: torch.Tensor) -> _abi.Tensor:
    """Of [1, head, token, dim]."""
    return _abi.Tensor(tensor.data_ptr(), tensor.stride(2), tensor.stride(1), DTYPES[tensor.dtype])


def _nr_copies(kv: torch.Tensor, dtype: torch.dtype, rotation_bytes: int) -> int:
    return math.ceil(rotation_bytes / (kv.numel() * dtype.itemsize))


def _sdpa_setups(query: torch.Tensor, kv: torch.Tensor, rotation_bytes: int) -> dict[str, Burst]:
    def burst(query: torch.Tensor, copies: list[tuple[torch.Tensor, ...]], gqa: bool) -> float:
        return time_each(
            lambda i: sdpa(query, copies[i][0], copies[i][1], enable_gqa=gqa), len(copies)
        )

    setups: dict[str, Burst] = {}
    for dtype, name in _NAMES.items():
        nr_copies = _nr_copies(kv, dtype, rotation_bytes)
        copies = [kv.to(dtype, copy=True).unbind() for _ in range(nr_copies)]
        folded = query.to(dtype).view(1, _KV_HEADS, -1, _DIM)
        setups[f"{name}, GQA flag"] = functools.partial(burst, query.to(dtype), copies, True)
        setups[f"{name}, heads folded into rows"] = functools.partial(burst, folded, copies, False)
    return setups


class _Paged:
    """The same keys and values in each layer of one sequence."""

    def __init__(
        self, query: torch.Tensor, kv: torch.Tensor, dtype: torch.dtype, rotation_bytes: int
    ) -> None:
        self._nr_layers = _nr_copies(kv, dtype, rotation_bytes)
        pager = Pager(ram=2 * self._nr_layers * kv.numel() * dtype.itemsize + (16 << 20))
        layers = [LayerShape(_Q_HEADS, _KV_HEADS, _DIM, _DIM)] * self._nr_layers
        self.batch = Batch.create(pager, layers, DTYPES[dtype], owns_pager=True)
        self._query = query.to(dtype)
        self.output = torch.empty_like(self._query)
        with self.batch.use():
            self.batch.reset(1)
            seq, nr_tokens = self.batch.seqs[0], kv.shape[3]
            check(lib.kvp_step_begin(seq, nr_tokens, None))
            for layer in range(self._nr_layers):
                check(lib.kvp_seq_append(seq, layer, nr_tokens, _view(kv[0]), _view(kv[1])))
            check(lib.kvp_step_commit(seq))
        self._item = _abi.AttendItem(
            seq=seq, nr_queries=1, queries=_view(self._query), output=_view(self.output)
        )

    def burst(self) -> float:
        call = attend_call()

        def attend(layer: int) -> None:
            call.layer = layer
            check(lib.kvp_attend(call, self._item, 1))

        with self.batch.use():
            return time_each(attend, self._nr_layers)


def attention_rows(
    nr_tokens: int,
    rotation_bytes: int,
    thread_counts: Sequence[int],
    nr_rounds: int,
    target: float | None,
) -> Iterator[Row]:
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(1, _Q_HEADS, 1, _DIM, generator=generator)
    kv = torch.randn(2, 1, _KV_HEADS, nr_tokens, _DIM, generator=generator)
    expected = sdpa(query, kv[0], kv[1], enable_gqa=True)
    setups = _sdpa_setups(query, kv, rotation_bytes)
    for nr_threads in thread_counts:
        torch.set_num_threads(nr_threads)
        trials = [{name: burst() for name, burst in setups.items()} for _ in range(3)]
        setups_ms = {name: 1e3 * min(trial[name] for trial in trials) for name in setups}
        best = min(setups_ms, key=setups_ms.__getitem__)
        for dtype in torch.float16, torch.bfloat16:
            paged = _Paged(query, kv, dtype, rotation_bytes)
            times = compare(paged.burst, setups[best], nr_rounds)
            kernel = paged.batch.pager.stats()["kernel"]
            paged.batch.close()
            error = float((paged.output.float() - expected).norm() / expected.norm())
            if not error < 0.02:
                raise PagerError(f"paged attention differs from SDPA by {error:.1%}")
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
