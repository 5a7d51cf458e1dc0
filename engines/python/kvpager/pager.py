"""Memory budgets with their swap space and prefix cache, which any number of caches may share."""

import ctypes
import logging
import operator
import os
import re
import threading
from functools import partial
from typing import Any

from . import _abi
from ._abi import c_bytes, c_string, check, lib
from ._handover import StoreAccess
from ._lifetime import Gate, in_callback
from .blocks import BlockBatch, BlockQueue, Namespace
from .errors import InvalidArgumentError

Size = int | str
Folder = str | os.PathLike[str]
# A socket's path, or True for the default one.
Daemon = str | os.PathLike[str] | bool

_MAX_DEADLINE_SECONDS = 86400

_logger = logging.getLogger("kvpager")


def _forward_log(_context: int | None, level: int, message: bytes) -> None:
    in_callback.active = True
    try:
        severity = logging.ERROR if level == _abi.LOG_ERROR else logging.WARNING
        _logger.log(severity, "%s", message.decode(errors="replace"))
    finally:
        in_callback.active = False


_LOG = _abi.LogFunction(_forward_log)


def parse_size(size: Size) -> int:
    """Bytes in a size such as 4096, "64M" or "1.5 GiB". K, M, G and T are powers of 1024."""
    if isinstance(size, str):
        parsed = ctypes.c_uint64()
        check(lib.kvp_size_parse(c_string(size), parsed))
        return parsed.value
    if isinstance(size, bool) or not hasattr(size, "__index__") or not 0 <= size < 2**64:
        raise InvalidArgumentError(
            f'{size!r} is not a size: give a whole number of bytes or a string such as "256MiB"'
        )
    return operator.index(size)


def _positive_size(name: str, size: Size) -> int:
    # To the library, zero means the default, which is no limit that anyone asking for 0 meant.
    if not (nr_bytes := parse_size(size)):
        raise InvalidArgumentError(f"{name} must be above zero")
    return nr_bytes


def _absolute(folder: Folder) -> str:
    """The store is opened later, perhaps in another working directory."""
    path = os.fsdecode(os.path.expanduser(folder))
    return os.path.join(os.getcwd(), path) if path and not os.path.isabs(path) else path


def parse_device(device: object) -> str:
    """Turns a name or a torch.device into "cpu", "cuda" or "cuda:N"."""
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?", str(device)):
        raise InvalidArgumentError(f'unknown device "{device}"; choose cpu, cuda or cuda:N')
    return str(device)


def _choose_device(device: object, has_budget: bool) -> str:
    if device is None:
        device = "cuda" if has_budget else "cpu"
    name = parse_device(device)
    if name == "cpu" and has_budget:
        raise InvalidArgumentError("device_mem is a GPU's budget, but the device is the CPU")
    return "cuda:0" if name == "cuda" else name


def _configure_daemon(
    config: _abi.Config, daemon: Daemon | None, password: str | None, deadline: float | None
) -> None:
    if daemon is None or daemon is False:
        if password is not None or deadline is not None:
            raise InvalidArgumentError("daemon_password and daemon_deadline need a daemon")
        return
    if daemon is not True and not (isinstance(daemon, str | os.PathLike) and os.fspath(daemon)):
        raise InvalidArgumentError(
            f"daemon must be a socket's path, or True for the default one, not {daemon!r}"
        )
    config.daemon = b"" if daemon is True else c_string(os.path.expanduser(daemon))
    if password is not None:
        # c_string() would repeat it in its message.
        if not isinstance(password, str) or not password or "\0" in password:
            raise InvalidArgumentError("daemon_password must be text, not empty and without a NUL")
        config.daemon_password = c_string(password)
    if deadline is not None:
        is_number = isinstance(deadline, int | float) and not isinstance(deadline, bool)
        if not (is_number and 0 < deadline <= _MAX_DEADLINE_SECONDS):
            raise InvalidArgumentError(
                f"daemon_deadline must be seconds, above 0 and up to {_MAX_DEADLINE_SECONDS}"
            )
        config.daemon_deadline_ns = max(1, round(deadline * 1e9))


def _release(
    handle: ctypes.c_void_p, released: threading.Event, in_flight: dict[int, BlockBatch]
) -> None:
    lib.kvp_pager_close(handle)
    in_flight.clear()
    released.set()


class Pager:
    """Keeps the caches that use it inside one RAM budget, and spills the rest to disk.

    With a device, pages are kept and attended to there, and RAM takes what it has no room for.

    Args:
        ram: the budget for pages, metadata and staging. Default: half of the usable memory.
        disk: a folder for swap and the store, created if it is missing. Default: no disk tier.
        disk_size: the most that the two may grow to. Default: nine tenths of the free space.
        store_size: the store's part of that. Default: half; without `disk_size`, a store keeps
            its size, and a new one gets at most 64 GiB.
        daemon: the socket of a kvpagerd, or True for the default one. It takes the store's
            place, so `disk` is for swap alone. It need not be running.
        daemon_password: chooses the daemon's tenant. Default: this process's user does.
        daemon_deadline: seconds after which a silent daemon gives misses. Default: 2.
        replacement: what the prefix cache evicts first, "learned" or "lru".
        device: "cpu", "cuda" or "cuda:N". Default: "cuda" with `device_mem`, else "cpu".
        device_mem: the budget on the device. Default: half of what it has free.
        host_tier: whether RAM keeps pages that leave the device. If not, they go to disk.
        threads: threads for one attention call. Default: as many as the engine uses.
        io_engine: "io_uring" or "threads". Default: io_uring where it is allowed.
        kernel: "scalar" or "avx2". Default: the fastest that this CPU runs.

    Raises:
        DeviceMissingError: there is no such device, no driver or no plug-in.

    Fallbacks, disk faults and the loss of the daemon are reported to the "kvpager" logger.
    """

    def __init__(
        self,
        ram: Size | None = None,
        disk: Folder | None = None,
        *,
        disk_size: Size | None = None,
        store_size: Size | None = None,
        daemon: Daemon | None = None,
        daemon_password: str | None = None,
        daemon_deadline: float | None = None,
        replacement: str = "learned",
        device: object = None,
        device_mem: Size | None = None,
        host_tier: bool = True,
        threads: int | None = None,
        io_engine: str = "auto",
        kernel: str = "auto",
    ) -> None:
        config = _abi.Config(io_engine=c_string(io_engine), kernel=c_string(kernel), log=_LOG)
        config.replacement = c_string(replacement)
        _configure_daemon(config, daemon, daemon_password, daemon_deadline)
        self.has_daemon = config.daemon is not None
        if ram is not None:
            config.ram_bytes = _positive_size("ram", ram)
        if disk is not None:
            config.disk_dir = c_string(disk := _absolute(disk))
            config.flags |= _abi.MANUAL_STORE
        if disk_size is not None:
            if disk is None:
                raise InvalidArgumentError("disk_size needs a disk folder")
            config.disk_bytes = _positive_size("disk_size", disk_size)
        if store_size is not None:
            if disk is None and not self.has_daemon:
                raise InvalidArgumentError("store_size needs a disk folder")
            config.store_bytes = _positive_size("store_size", store_size)
        self.device = _choose_device(device, has_budget=device_mem is not None)
        if self.device != "cpu":
            config.device = c_string(self.device)
        if device_mem is not None:
            config.device_bytes = _positive_size("device_mem", device_mem)
        if not host_tier:
            if self.device == "cpu":
                raise InvalidArgumentError("host_tier=False needs a device")
            config.flags |= _abi.NO_HOST_TIER
        if threads is not None:
            if not isinstance(threads, int) or not 1 <= threads <= _abi.MAX_THREADS:
                raise InvalidArgumentError(f"threads must be from 1 to {_abi.MAX_THREADS}")
            config.nr_threads = threads
        self.threads = threads
        self._handle = ctypes.c_void_p()
        check(lib.kvp_pager_open(config, self._handle))
        # Batches whose buffers the library may still use, by address.
        self._in_flight: dict[int, BlockBatch] = {}
        released = threading.Event()
        self._gate = Gate(self, "pager", partial(_release, self._handle, released, self._in_flight))
        claim = self._handle, self._gate, released
        self._store = (
            StoreAccess.of_daemon(*claim) if self.has_daemon else StoreAccess(disk, *claim)
        )
        # Tokens that were matched and then computed or held anyway, which is no reuse.
        self._nr_unused = 0
        self._unused_lock = threading.Lock()

    def stats(self) -> dict[str, Any]:
        """The fields of `struct kvp_stats`: occupancy in bytes, and counters since opening."""
        stats = _abi.Stats()
        with self._gate:
            check(lib.kvp_pager_stats(self._handle, stats))
        values = {name: getattr(stats, name) for name, *_ in stats._fields_[1:]}
        return values | {
            "tokens_reused": max(0, stats.tokens_reused - self._nr_unused),
            "direct_io": bool(stats.direct_io),
            "daemon_connected": bool(stats.daemon_connected),
            "io_engine": stats.io_engine.decode(),
            "kernel": stats.kernel.decode(),
        }

    def set_budget(self, ram: Size) -> None:
        """Changes the RAM budget. If what is stored would not fit, the old budget stays."""
        with self._gate:
            check(lib.kvp_pager_set_budget(self._handle, _positive_size("ram", ram)))

    def set_device_budget(self, device_mem: Size) -> None:
        """The same for the device's budget."""
        nr_bytes = _positive_size("device_mem", device_mem)
        with self._gate:
            check(lib.kvp_pager_set_device_budget(self._handle, nr_bytes))

    def flush(self) -> None:
        """Returns when all that was published, put or deleted will survive a power cut.

        Raises:
            DaemonError: some of that may not have reached the daemon.
        """
        with self._gate:
            check(lib.kvp_pager_flush(self._handle))

    def namespace(
        self,
        weights: bytes | str,
        *,
        adapter: bytes | str = b"",
        layout: bytes | str = b"",
        tenant: bytes | str = b"",
        salt: bytes | str = b"",
        rank: int = 0,
        nr_ranks: int = 1,
    ) -> Namespace:
        """Opens a namespace of blocks, and the store, which stays with this pager meanwhile.

        Args:
            weights: a digest of the weights' content and the model's settings, not a name.
            adapter: the same for adapters.
            layout: the dtype, shape and order of the values.
            tenant, salt: who may see the blocks, and anything else that sets them apart.
            rank, nr_ranks: in tensor or pipeline parallelism.

        Raises:
            StoreBusyError: the store is in use elsewhere.
        """
        if not (isinstance(rank, int) and isinstance(nr_ranks, int)) or not (
            0 <= rank < nr_ranks < 2**32
        ):
            raise InvalidArgumentError("rank must be a whole number from 0 to nr_ranks - 1")
        parts = {"adapter": adapter, "layout": layout, "tenant": tenant, "salt": salt}
        fields = {name: c_bytes(name, x) for name, x in (parts | {"weights": weights}).items()}
        return Namespace(self, _abi.NamespaceDesc(**fields, rank=rank, nr_ranks=nr_ranks))

    def block_queue(self) -> BlockQueue:
        """A queue for batches of blocks that the caller does not want to wait for."""
        return BlockQueue(self)

    def _count_unused(self, nr_tokens: int) -> None:
        with self._unused_lock:
            self._nr_unused += nr_tokens

    @property
    def closed(self) -> bool:
        return self._gate.closed

    def close(self) -> None:
        """Flushes the store, and frees the pager and its caches, once running calls have ended."""
        self._gate.close()

    def __enter__(self) -> "Pager":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Pager cannot be copied or pickled")
