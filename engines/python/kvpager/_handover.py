"""Passes a folder's store between this process's pagers, since only one may have it open.

Lock order: a cache's lock, then its folder's. Finalizers take neither.
"""

import atexit
import contextlib
import ctypes
import errno
import logging
import os
import threading
import weakref
from collections.abc import Iterator

from ._abi import check, lib
from ._lifetime import Gate
from .errors import ClosedError, PagerError, StoreBusyError

# A closed pager keeps the store until its last call has ended and it has flushed.
_RELEASE_SECONDS = 30

_logger = logging.getLogger("kvpager")


class _Folder:
    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.holder: StoreAccess | None = None


# By device and inode, so that every spelling of a path gives the same one.
_folders: dict[tuple[int, int], _Folder] = {}
os.register_at_fork(after_in_child=_folders.clear)
# Of pagers whose store is a daemon's, which all may use at once.
_attached: "weakref.WeakSet[StoreAccess]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_attached.clear)


@atexit.register
def _flush_all() -> None:
    """Pagers close at exit, but not one that a daemon thread is still using."""
    for holder in [*(folder.holder for folder in list(_folders.values())), *_attached]:
        if holder:
            holder.flush_unless_released()


def _busy(message: str) -> StoreBusyError:
    error = StoreBusyError(message)
    error.errno = errno.EBUSY
    return error


class StoreAccess:
    """One pager's claim on the store. It does not keep that pager alive."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        handle: ctypes.c_void_p,
        gate: Gate,
        released: threading.Event,
    ) -> None:
        self.path = None if path is None else os.fspath(path)
        self._handle, self._gate, self._released = handle, gate, released
        self._folder = _Folder()
        if path is not None:
            status = os.stat(path)
            self._folder = _folders.setdefault((status.st_dev, status.st_ino), self._folder)
        # An entry for each open namespace of blocks. Without the store, a put or a delete
        # would leave the earlier value on disk, so it is not handed over while there are any.
        self.pins: list[None] = []
        self._users: set[object] = set()
        self._complaint = ""

    @classmethod
    def of_daemon(
        cls, handle: ctypes.c_void_p, gate: Gate, released: threading.Event
    ) -> "StoreAccess":
        """It has nothing to open or hand over, whatever the pager's disk folder."""
        access = cls(None, handle, gate, released)
        _attached.add(access)
        return access

    def open(self) -> None:
        """Opens the store ahead of its use, unless another of our pagers has it."""
        holder = self._folder.holder
        if holder is None or holder._gate.closed:
            with self.held():
                pass

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The store is open in this pager meanwhile, if it has a disk folder."""
        user, folder = object(), self._folder
        with self._gate:
            try:
                if self.path is not None:
                    with folder.changed:
                        self._take()
                        self._users.add(user)
                yield
            finally:
                self._users.discard(user)
                with folder.changed:
                    folder.changed.notify_all()

    @contextlib.contextmanager
    def held_if_possible(self) -> Iterator[None]:
        """The same for prefixes, which lose nothing by staying in memory."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self.held())
            except PagerError as error:
                if not self._gate.closed and self._complaint != str(error):
                    self._complaint = str(error)
                    _logger.warning("prefixes are cached in memory only: %s", error)
            yield

    def flush_unless_released(self) -> None:
        with self._gate.past_closing() as is_alive:
            if is_alive:
                lib.kvp_pager_flush(self._handle)

    def _take(self) -> None:
        folder = self._folder
        while (holder := folder.holder) is not self and holder is not None and holder._users:
            folder.changed.wait(1)
        if holder is self:
            return
        if holder is not None:
            holder._give_up()
        try:
            check(lib.kvp_pager_open_store(self._handle))
        except PagerError as error:
            if error.errno != errno.EBUSY:
                raise
            raise _busy(
                f"{error}. One process at a time can use the prefix cache in {self.path}: wait "
                "for the other to end, give this one a folder of its own, or pass reuse=False "
                "(--no-reuse to a command) to use the folder for swap only"
            ) from None
        folder.holder = self

    def _give_up(self) -> None:
        try:
            with self._gate:
                if self.pins:
                    raise _busy(
                        f"another Pager of this process keeps the store in {self.path} for its "
                        "blocks: share that pager, or close its namespaces"
                    )
                self._folder.holder = None
                # It is closed even if its last flush fails, which the library has logged.
                lib.kvp_pager_close_store(self._handle)
        except ClosedError:
            self._released.wait(_RELEASE_SECONDS)
            self._folder.holder = None
