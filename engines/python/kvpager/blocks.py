"""Values by key in a pager's cache, for engines that keep their own attention."""

import array
import contextlib
import ctypes
import enum
import errno
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from . import _abi
from ._abi import c_bytes, c_hint, check, lib
from ._buffers import segments
from ._lifetime import Gate
from .errors import ClosedError, InvalidArgumentError

if TYPE_CHECKING:
    from .pager import Pager

Key = bytes | str
# Anything with the buffer protocol, a contiguous tensor on the CPU, or a list of those.
Value = Any

_REAP_BATCHES = 256
# Python runs signal handlers only between calls.
_REAP_SLICE_SECONDS = 0.1


class BlockStatus(enum.Enum):
    """What became of one key."""

    OK = "ok"
    MISS = "miss"
    TOO_SHORT = "too short"  # a get's buffers; `BlockBatch.sizes` says what the value needs
    DECLINED = "declined"  # a put, for want of room; the key's earlier value is gone too
    UNANSWERED = "unanswered"  # a put or a delete, by the daemon; the earlier value may remain


_STATUSES = {
    0: BlockStatus.OK,
    errno.ENOENT: BlockStatus.MISS,
    errno.ERANGE: BlockStatus.TOO_SHORT,
    errno.ENOTCONN: BlockStatus.UNANSWERED,
}


def chain_keys(
    token_ids: Iterable[int], block_tokens: int, *, parent: bytes | None = None, extra: Key = b""
) -> list[bytes]:
    """A key for each whole block, which names every token up to the block's end.

    `parent` is the key of the block before the first token. `extra` goes into the first key.
    """
    try:
        ids = array.array("i", list(token_ids))
    except (TypeError, OverflowError) as error:
        raise InvalidArgumentError(f"token ids must be whole numbers of 32 bits: {error}") from None
    if not isinstance(block_tokens, int) or not 0 < block_tokens < 2**32:
        raise InvalidArgumentError("block_tokens must be a whole number above zero")
    width = _abi.CHAIN_KEY_BYTES
    if parent is not None and (not isinstance(parent, bytes) or len(parent) != width):
        raise InvalidArgumentError(f"parent must be a key of {width} bytes")
    if len(ids) < block_tokens:
        return []
    keys = ctypes.create_string_buffer(len(ids) // block_tokens * width)
    first = c_bytes("extra", extra) if extra else None
    check(lib.kvp_chain_keys(parent, first, ids.buffer_info()[0], len(ids), block_tokens, keys))
    raw = keys.raw
    return [raw[at : at + width] for at in range(0, len(raw), width)]


class BlockBatch:
    """One operation on several keys. One that was queued has results once it is reaped."""

    def __init__(self, space: "Namespace", batch: _abi.BlockBatch, owners: list[object]) -> None:
        self.context: object = None
        self.done = False
        self._space, self._batch, self._owners = space, batch, owners

    @property
    def statuses(self) -> list[BlockStatus]:
        failure = BlockStatus.DECLINED if self._batch.op == _abi.BLOCK_PUT else BlockStatus.MISS
        return [_STATUSES.get(-item.status, failure) for item in self._items()]

    @property
    def sizes(self) -> list[int]:
        """After a probe or a get, the bytes of each value; 0 for a miss."""
        return [x.value_bytes if -x.status in (0, errno.ERANGE) else 0 for x in self._items()]

    @property
    def nr_leading(self) -> int:
        """How many keys come before the first whose status is not OK."""
        self._check_done()
        return int(self._batch.nr_leading)

    def _items(self) -> list[_abi.BlockItem]:
        self._check_done()
        return list(self._batch.items[: self._batch.nr_items])

    def _check_done(self) -> None:
        if not self.done:
            raise InvalidArgumentError("the batch has no results until its queue hands it back")

    def _finish(self) -> None:
        self.done, self._owners = True, []


def _close_namespace(pager: "Pager", handle: ctypes.c_void_p) -> None:
    # A closed pager has freed it.
    with contextlib.suppress(ClosedError), pager._gate:
        lib.kvp_namespace_close(handle)
    pager._store.pins.pop()


class Namespace:
    """The blocks of one model, layout and tenant. `Pager.namespace` opens one.

    Each operation returns a `BlockBatch`, and takes some of these:
        chain: the keys are consecutive blocks of one prefix and name their content, so a put
            leaves a cached value alone. Replacement learns from the probes of whole prompts.
        parent: for a chain, the key before the first.
        hint: "likely" or "never", if the caller knows whether the blocks will be used again.
        peek: it is not a use, and replacement learns nothing.
        direct: values move straight between the buffers and the store, and are not kept in RAM.
        queue: do not wait. The buffers belong to the batch until `queue.reap()` returns it.
        context: anything; it comes back as the batch's `context`.
    """

    def __init__(self, pager: "Pager", desc: _abi.NamespaceDesc) -> None:
        self._pager, self._handle = pager, ctypes.c_void_p()
        with pager._store.held():
            check(lib.kvp_namespace_open(pager._handle, desc, self._handle))
            pager._store.pins.append(None)
            self._gate = Gate(self, "namespace", partial(_close_namespace, pager, self._handle))
            # As `kvpager stat` and `kvpager purge` name it.
            self.id: str = lib.kvp_namespace_id(self._handle).decode()

    def probe(
        self,
        keys: Sequence[Key],
        *,
        chain: bool = False,
        parent: Key = b"",
        hint: str | None = None,
        peek: bool = False,
        queue: "BlockQueue | None" = None,
        context: object = None,
    ) -> BlockBatch:
        """Says which keys are cached, and their values' sizes. A later get may still miss."""
        batch = self._batch(_abi.BLOCK_PROBE, keys, None, _flags(chain, peek, False), parent, hint)
        return self._run(batch, queue, context)

    def get(
        self,
        keys: Sequence[Key],
        buffers: Sequence[Value],
        *,
        chain: bool = False,
        parent: Key = b"",
        hint: str | None = None,
        peek: bool = False,
        direct: bool = False,
        queue: "BlockQueue | None" = None,
        context: object = None,
    ) -> BlockBatch:
        """Reads each value into its buffer, which may hold anything unless the status is OK."""
        flags = _flags(chain, peek, direct)
        batch = self._batch(_abi.BLOCK_GET, keys, buffers, flags, parent, hint)
        return self._run(batch, queue, context)

    def put(
        self,
        keys: Sequence[Key],
        values: Sequence[Value],
        *,
        chain: bool = False,
        parent: Key = b"",
        hint: str | None = None,
        direct: bool = False,
        queue: "BlockQueue | None" = None,
        context: object = None,
    ) -> BlockBatch:
        """Caches the values. They reach the store in the background."""
        flags = _flags(chain, False, direct)
        batch = self._batch(_abi.BLOCK_PUT, keys, values, flags, parent, hint)
        return self._run(batch, queue, context)

    def delete(
        self, keys: Sequence[Key], *, queue: "BlockQueue | None" = None, context: object = None
    ) -> BlockBatch:
        return self._run(self._batch(_abi.BLOCK_DELETE, keys, None, 0, b"", None), queue, context)

    def invalidate(self) -> None:
        """Ends all its blocks, in constant time, and returns when that is durable."""
        with self._gate, self._pager._gate:
            check(lib.kvp_namespace_invalidate(self._handle))

    def close(self) -> None:
        """Its blocks stay, and its queued batches still finish."""
        self._gate.close()

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Namespace cannot be copied or pickled")

    def _batch(
        self,
        op: int,
        keys: Sequence[Key],
        values: Sequence[Value] | None,
        flags: int,
        parent: Key,
        hint: str | None,
    ) -> BlockBatch:
        if isinstance(keys, bytes | str):
            raise InvalidArgumentError("keys must be a list of keys, even if there is only one")
        if values is not None and len(values) != len(keys):
            raise InvalidArgumentError(f"there are {len(keys)} keys but {len(values)} buffers")
        owners: list[object] = []
        items = (_abi.BlockItem * len(keys))()
        for index, key in enumerate(keys):
            item = _abi.BlockItem(key=c_bytes("a key", key))
            if values is not None:
                parts = segments(values[index], op == _abi.BLOCK_GET, owners)
                item.segments, item.nr_segments = parts, len(parts)
            items[index] = item
        batch = _abi.BlockBatch(op=op, flags=flags, hint=c_hint(hint), space=self._handle)
        batch.items, batch.nr_items, batch.parent = items, len(keys), c_bytes("parent", parent)
        return BlockBatch(self, batch, owners)

    def _run(self, batch: BlockBatch, queue: "BlockQueue | None", context: object) -> BlockBatch:
        batch.context = context
        with self._gate, self._pager._gate:
            if queue is not None:
                queue._submit(batch)
            else:
                check(lib.kvp_blocks_run(batch._batch))
                batch._finish()
        return batch


def _flags(chain: bool, peek: bool, direct: bool) -> int:
    chosen = (_abi.BLOCKS_CHAIN, chain), (_abi.BLOCKS_PEEK, peek), (_abi.BLOCKS_DIRECT, direct)
    return sum(flag for flag, is_set in chosen if is_set)


def _hand_back(pager: "Pager", pending: set[int], address: int) -> BlockBatch:
    pending.discard(address)
    batch = pager._in_flight.pop(address)
    batch._finish()
    batch._space._gate.__exit__()
    return batch


def _free_queue(pager: "Pager", handle: ctypes.c_void_p, pending: set[int]) -> None:
    # A closed pager frees it, and keeps the buffers until then.
    with contextlib.suppress(ClosedError), pager._gate:
        lib.kvp_block_queue_free(handle)
        for address in list(pending):
            _hand_back(pager, pending, address)


class BlockQueue:
    """Runs batches in the background. They take effect in order, but may finish in any."""

    def __init__(self, pager: "Pager") -> None:
        self._pager, self._handle = pager, ctypes.c_void_p()
        self._pending: set[int] = set()
        with pager._gate:
            check(lib.kvp_block_queue_create(pager._handle, self._handle))
        self._gate = Gate(self, "queue", partial(_free_queue, pager, self._handle, self._pending))

    def fileno(self) -> int:
        """Polls as readable while a finished batch waits: for select, selectors or asyncio."""
        with self._gate, self._pager._gate:
            return int(lib.kvp_block_queue_fd(self._handle))

    @property
    def nr_pending(self) -> int:
        """Batches that have been queued and not yet reaped."""
        return len(self._pending)

    def reap(self, timeout: float | None = 0) -> list[BlockBatch]:
        """Finished batches. If any is under way, waits up to `timeout` seconds for the first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        addresses = (ctypes.c_void_p * _REAP_BATCHES)()
        while True:
            seconds = min(max(0, deadline - time.monotonic()), _REAP_SLICE_SECONDS)
            with self._gate, self._pager._gate:
                count = lib.kvp_block_queue_reap(
                    self._handle, addresses, _REAP_BATCHES, math.ceil(1e3 * seconds)
                )
                check(min(count, 0))
                if count or not seconds or not self._pending:
                    done = addresses[:count]
                    return [_hand_back(self._pager, self._pending, x or 0) for x in done]

    def close(self) -> None:
        """Waits for its batches, which then have their results."""
        self._gate.close()

    def __enter__(self) -> "BlockQueue":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a BlockQueue cannot be copied or pickled")

    def _submit(self, batch: BlockBatch) -> None:
        if batch._space._pager is not self._pager:
            raise InvalidArgumentError("the queue belongs to another pager than the namespace")
        address = ctypes.addressof(batch._batch)
        with self._gate:
            # Listed first: another thread may reap it at once. The namespace stays until then.
            batch._space._gate.__enter__()
            self._pager._in_flight[address] = batch
            self._pending.add(address)
            if status := lib.kvp_block_queue_submit(self._handle, batch._batch):
                try:
                    check(status)
                finally:
                    _hand_back(self._pager, self._pending, address)
