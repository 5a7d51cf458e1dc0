"""Our side of the attention benchmarks: one kvp_attend, on any device."""

import functools
import math

import torch

from .. import _abi
from .._abi import check, lib
from .._batch import Batch, LayerShape
from .._torch import DTYPES, HOST, MEMORIES, attend_call, current_stream, synchronize
from ..errors import PagerError
from ..pager import Pager
from .timing import time_each

Q_HEADS, KV_HEADS, DIM = 32, 8, 128
_SLACK_BYTES = 16 << 20
_TOLERANCE = 0.02


def draw_inputs(
    nr_rows: int, nr_tokens: int, device: torch.device = HOST, nr_queries: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries [row, head, query, dim], and keys and values [2, row, head, token, dim]."""
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(nr_rows, Q_HEADS, nr_queries, DIM, generator=generator)
    kv = torch.randn(2, nr_rows, KV_HEADS, nr_tokens, DIM, generator=generator)
    return query.to(device), kv.to(device)


def nr_copies(kv: torch.Tensor, dtype: torch.dtype, rotation_bytes: int) -> int:
    return math.ceil(rotation_bytes / (kv.numel() * dtype.itemsize))


def checked_error(name: str, output: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error, unless it is too large for a time to mean anything."""
    error = float((output.float() - expected).norm() / expected.norm())
    if not error < _TOLERANCE:
        raise PagerError(f"{name} differs from float32 attention by {error:.1%}")
    return error


def _view(tensor: torch.Tensor) -> _abi.Tensor:
    """Of [head, token, dim]."""
    dtype, memory = DTYPES[tensor.dtype], MEMORIES[tensor.device.type]
    return _abi.Tensor(tensor.data_ptr(), tensor.stride(1), tensor.stride(0), dtype, memory)


class PagedDecode:
    """A sequence for each row, with the same keys and values in each of its layers."""

    def __init__(
        self, query: torch.Tensor, kv: torch.Tensor, dtype: torch.dtype, nr_layers: int
    ) -> None:
        self._device, self.nr_layers = query.device, nr_layers
        budget = 2 * nr_layers * kv.numel() * dtype.itemsize + _SLACK_BYTES
        device_mem = None if self._device == HOST else budget
        pager = Pager(ram=budget, device=self._device, device_mem=device_mem)
        layers = [LayerShape(Q_HEADS, KV_HEADS, DIM, DIM)] * nr_layers
        self.batch = Batch.create(pager, layers, DTYPES[dtype], owns_pager=True)
        self._query = query.to(dtype)
        self.output = torch.full_like(self._query, math.nan)
        with self.batch.use():
            self.batch.reset(len(query))
            if self._device != HOST:
                self.batch.set_stream(current_stream(self._device))
            for seq, keys, values in zip(self.batch.seqs, *kv, strict=True):
                self._fill(seq, keys, values)
        self._items = (_abi.AttendItem * len(query))(
            *(
                _abi.AttendItem(
                    seq=seq, nr_queries=q.shape[1], queries=_view(q), output=_view(output)
                )
                for seq, q, output in zip(self.batch.seqs, self._query, self.output, strict=True)
            )
        )

    def _fill(self, seq: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        check(lib.kvp_step_begin(seq, keys.shape[1], None))
        for layer in range(self.nr_layers):
            check(lib.kvp_seq_append(seq, layer, keys.shape[1], _view(keys), _view(values)))
        check(lib.kvp_step_commit(seq))

    def burst(self, nr_calls: int | None = None) -> float:
        """Attends to the layers in rotation: by default, to each once."""
        call = attend_call(device=self._device)

        def attend(index: int) -> None:
            call.layer = index % self.nr_layers
            check(lib.kvp_attend(call, self._items, len(self._items)))

        wait = functools.partial(synchronize, self._device)
        with self.batch.use():
            return time_each(attend, nr_calls or self.nr_layers, wait)
