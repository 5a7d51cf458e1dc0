"""Moves whole blocks between vLLM's KV cache and a namespace.

A block's value is its page in each layer, as bytes. A tensor's shape does not say how a kernel
packs a page, so nothing here looks inside one.
"""

import contextlib
import ctypes
import queue
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch

from .._abi import Segment
from .._buffers import Scattered
from .._torch import HOST
from ..blocks import BlockBatch, Namespace
from ..errors import UnsupportedError
from ._messages import Job

_STAGE_BYTES = 32 << 20


def page_view(name: str, cache: torch.Tensor, nr_blocks: int, page_bytes: int) -> torch.Tensor:
    """A layer's cache as [nr_blocks][page_bytes], without a copy."""
    # A kernel may divide each block into several of its own.
    nr_parts, rest = divmod(cache.shape[0], nr_blocks)
    width = cache.element_size()
    sizes = (nr_parts, *cache.shape[1:])
    extent = width * (1 + sum((x - 1) * y for x, y in zip(sizes, cache.stride(), strict=True)))
    stride = width * nr_parts * cache.stride(0)
    if rest or not extent <= page_bytes <= stride:
        raise UnsupportedError(
            f"kvpager needs each block of a layer in one piece, but {name} has the shape "
            f"{tuple(cache.shape)} and the strides {cache.stride()} for {nr_blocks} blocks; "
            "try VLLM_KV_CACHE_LAYOUT=LBHNC"
        )
    view = torch.empty(0, dtype=torch.uint8, device=cache.device)
    offset = width * cache.storage_offset()
    return view.set_(cache.untyped_storage(), offset, (nr_blocks, page_bytes), (stride, 1))


class Pages(Protocol):
    """Any thread may load and save, and each waits until its blocks have moved."""

    def fence(self) -> torch.cuda.Event | None:
        """On the model's thread: marks the work that a transfer has to wait for."""

    def load(self, space: Namespace, job: Job) -> int:
        """Returns how many leading blocks have arrived. The others hold nothing damaged."""

    def save(self, space: Namespace, job: Job) -> None: ...


def _nr_whole(batch: BlockBatch, block_bytes: int) -> int:
    sizes = batch.sizes[: batch.nr_leading]
    return next((at for at, size in enumerate(sizes) if size != block_bytes), len(sizes))


class HostPages:
    """The pager copies straight from and to the cache."""

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        self._layers = layers
        self._block_bytes = sum(x.shape[1] for x in layers)
        # [layer][address, length] of block 0, and what the next block adds to it.
        self._first = torch.tensor([(x.data_ptr(), x.shape[1]) for x in layers], device=HOST)
        self._step = torch.tensor([(x.stride(0), 0) for x in layers], device=HOST)

    def fence(self) -> None:
        return None

    def load(self, space: Namespace, job: Job) -> int:
        batch = space.get(job.keys, self._locate(job.block_ids), chain=True, parent=job.parent)
        nr_loaded = _nr_whole(batch, self._block_bytes)
        # A kernel may multiply the slots that it masks by zero, which would keep a NaN.
        for block_id in job.block_ids[nr_loaded:]:
            for layer in self._layers:
                ctypes.memset(layer[block_id].data_ptr(), 0, layer.shape[1])
        return nr_loaded

    def save(self, space: Namespace, job: Job) -> None:
        space.put(job.keys, self._locate(job.block_ids), chain=True, parent=job.parent)

    def _locate(self, block_ids: list[int]) -> list[Scattered]:
        # numpy, because torch would start a team of threads beside the model's.
        ids = torch.tensor(block_ids, device=HOST).numpy()
        table = self._first.numpy() + ids[:, None, None] * self._step.numpy()
        row = Segment * len(self._layers)
        return [Scattered(row.from_buffer(x), self._layers) for x in table]


class _Stage:
    """Room for some blocks on both sides of the bus, and a stream that is not the model's."""

    def __init__(self, nr_blocks: int, widths: list[int], device: torch.device) -> None:
        shape, is_cuda = (nr_blocks, sum(widths)), device.type == "cuda"
        self.host = torch.empty(shape, dtype=torch.uint8, device=HOST, pin_memory=is_cuda)
        self.device = torch.empty(shape, dtype=torch.uint8, device=device)
        self.layers = self.device.split(widths, dim=1)
        self.stream = torch.cuda.Stream(device) if is_cuda else None

    @contextlib.contextmanager
    def copying(self, block_ids: list[int]) -> Iterator[torch.Tensor]:
        """Gives the ids on the device, and ends when the copies have."""
        try:
            with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                yield torch.tensor(block_ids, device=self.device.device)
        finally:
            if self.stream:
                self.stream.synchronize()


class StagedPages:
    """For a cache that the pager cannot address: blocks cross the bus in large pieces."""

    def __init__(
        self, layers: Sequence[torch.Tensor], nr_threads: int, stage_bytes: int = _STAGE_BYTES
    ) -> None:
        self._layers, self._device = layers, layers[0].device
        widths = [x.shape[1] for x in layers]
        self._block_bytes = sum(widths)
        self._stage_blocks = max(1, stage_bytes // self._block_bytes)
        self._stages: queue.SimpleQueue[_Stage] = queue.SimpleQueue()
        for _ in range(nr_threads):
            self._stages.put(_Stage(self._stage_blocks, widths, self._device))

    def fence(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def load(self, space: Namespace, job: Job) -> int:
        with self._stage() as stage:
            for start, keys, parent in self._pieces(job, 0):
                batch = space.get(keys, stage.host[: len(keys)].unbind(), chain=True, parent=parent)
                if count := _nr_whole(batch, self._block_bytes):
                    with stage.copying(job.block_ids[start : start + count]) as ids:
                        stage.device[:count].copy_(stage.host[:count], non_blocking=True)
                        for layer, staged in zip(self._layers, stage.layers, strict=True):
                            layer.index_copy_(0, ids, staged[:count])
                if count < len(keys):
                    return start + count
        return len(job.keys)

    def save(self, space: Namespace, job: Job) -> None:
        # A put would skip what is cached too, but only after it has crossed the bus.
        nr_cached = space.probe(job.keys, chain=True, parent=job.parent, peek=True).nr_leading
        with self._stage() as stage:
            for start, keys, parent in self._pieces(job, nr_cached):
                count = len(keys)
                with stage.copying(job.block_ids[start : start + count]) as ids:
                    for layer, staged in zip(self._layers, stage.layers, strict=True):
                        staged[:count].copy_(layer.index_select(0, ids))
                    stage.host[:count].copy_(stage.device[:count], non_blocking=True)
                space.put(keys, stage.host[:count].unbind(), chain=True, parent=parent)

    def _pieces(self, job: Job, first: int) -> Iterator[tuple[int, list[bytes], bytes]]:
        for start in range(first, len(job.keys), self._stage_blocks):
            parent = job.keys[start - 1] if start else job.parent
            yield start, job.keys[start : start + self._stage_blocks], parent

    @contextlib.contextmanager
    def _stage(self) -> Iterator[_Stage]:
        stage = self._stages.get()
        try:
            # vLLM may have made its tensors in this mode, and then only it may write to them.
            with torch.inference_mode():
                yield stage
        finally:
            self._stages.put(stage)
