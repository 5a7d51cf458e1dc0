"""A cryptographic digest of tensors' bytes, for the price of reading them once.

Nothing short of reading them shows that tensors are unchanged: an edit through `.data` or numpy
leaves no trace, nor does a write to the file that they are mapped from. So a seeded checksum of
every byte is taken each time, and only the SHA-256 that goes with it is remembered.
"""

import ctypes
import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import xxhash

from ._memo import Memo
from ._torch import HOST

# The digest depends on this. Pieces are hashed on several threads.
_PIECE_BYTES = 16 << 20
# On a GPU, rows of this many bytes are multiplied by a random matrix, exactly, in integers.
_ROW_BYTES = 1 << 16
# Each column lets a change through with a chance of at most 2^-8.
_NR_COLUMNS = 16
# CUDA's integer product takes no fewer.
_MIN_ROWS = 32

_Hash = Callable[[memoryview], bytes]


def fingerprint(tensors: Sequence[torch.Tensor], memo: Memo) -> bytes | None:
    """The same on any device. None if the tensors changed while they were being read."""
    checksum = _checksum(tensors, memo.seed)
    if digest := memo.get(checksum):
        return digest
    digest = _digest(tensors)
    if _checksum(tensors, memo.seed) != checksum:
        return None
    memo.put(checksum, digest)
    return digest


def _digest(tensors: Sequence[torch.Tensor]) -> bytes:
    return _hash_pieces(tensors, lambda memory: hashlib.sha256(memory).digest())


def _checksum(tensors: Sequence[torch.Tensor], seed: int) -> bytes:
    layout = repr((seed, [(tensor.nbytes, tensor.is_cpu) for tensor in tensors])).encode()
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
        on_host.append(_fold(on_device, seed))
    sums = _hash_pieces(on_host, partial(xxhash.xxh3_128_digest, seed=seed))
    return hashlib.sha256(layout + sums).digest()


def _fold(tensors: Sequence[torch.Tensor], seed: int) -> torch.Tensor:
    """A thousandth of the bytes, on the host, that changes if any of them does."""
    noise = hashlib.shake_256(seed.to_bytes(8, "little")).digest(_NR_COLUMNS * _ROW_BYTES)
    matrix = torch.frombuffer(bytearray(noise), dtype=torch.int8).to(tensors[0].device)
    parts = []
    for data in map(_as_bytes, tensors):
        # Shorter rows for a small tensor. What does not fill a row is passed on as it is.
        width = min(_ROW_BYTES, len(data) // _MIN_ROWS // 256 * 256)
        nr_folded = len(data) // width * width if width and not data.storage_offset() % 16 else 0
        if nr_folded:
            columns = matrix[: _NR_COLUMNS * width].view(_NR_COLUMNS, width).T
            parts.append(_as_bytes(torch._int_mm(data[:nr_folded].view(-1, width), columns)))
        parts.append(data[nr_folded:].clone())
    return torch.cat(parts).to(HOST)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.int8)


def _hash_pieces(tensors: Sequence[torch.Tensor], function: _Hash) -> bytes:
    runs: list[tuple[torch.Tensor, range]] = []
    # Detached, so that the memory stays even if another thread assigns to `.data`.
    for tensor in map(torch.Tensor.detach, tensors):
        starts = range(0, tensor.nbytes, _PIECE_BYTES)
        step = 1 if tensor.is_contiguous() else max(1, len(starts))
        runs += [(tensor, starts[at : at + step]) for at in range(0, len(starts), step)]
    tickets, results = itertools.count(), [b""] * len(runs)

    def work() -> None:
        while (index := next(tickets)) < len(runs):
            results[index] = _hash_run(function, *runs[index])

    nr_threads = min(torch.get_num_threads(), sum(x.nbytes for x in tensors) // _PIECE_BYTES)
    # Another thread would not read a device's tensors in the order of this one's stream.
    if nr_threads < 2 or not all(tensor.is_cpu for tensor in tensors):
        work()
    else:
        with ThreadPoolExecutor(nr_threads - 1, "kvpager-fingerprint") as pool:
            helpers = [pool.submit(work) for _ in range(nr_threads - 1)]
            work()
            for helper in helpers:
                helper.result()
    return hashlib.sha256(b"".join(results)).digest()


def _hash_run(function: _Hash, tensor: torch.Tensor, starts: range) -> bytes:
    tensor, result = tensor.contiguous(), b""
    for start in starts:
        source, nr_bytes = tensor, min(_PIECE_BYTES, tensor.nbytes - start)
        if not tensor.is_cpu:
            source, start = _as_bytes(tensor)[start : start + nr_bytes].to(HOST), 0
        memory = (ctypes.c_char * nr_bytes).from_address(source.data_ptr() + start)
        result += nr_bytes.to_bytes(8, "little") + function(memoryview(memory))
    return result
