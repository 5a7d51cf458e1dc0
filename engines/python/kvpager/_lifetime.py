"""Frees a native object exactly once, and never under a call that is using it."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator

from .errors import ClosedError, ForkedError


class _CallbackState(threading.local):
    active = False


# Set while the library is calling us. The garbage collector may finalize anything there, but
# the library must not be entered again.
in_callback = _CallbackState()


class Gate:
    """Calls run inside `with gate`. Closing turns new ones away; the last one out frees.

    Finalizers run on any thread between any two bytecodes, so a lock could deadlock. The gate
    relies on single list operations being atomic instead.
    """

    def __init__(self, owner: object, name: str, release: Callable[[], None]) -> None:
        self.closed = False
        self._name = name
        self._pid = os.getpid()
        self._users: list[None] = []
        self._release = [release]
        self._finalizer = weakref.finalize(owner, self.close)

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise ForkedError(f"this {self._name} was opened before fork(); open a new one here")
        self._users.append(None)
        if self.closed:
            self.__exit__()
            raise ClosedError(f"the {self._name} is closed")

    def __exit__(self, *exception: object) -> None:
        self._users.pop()
        if self.closed:
            self._release_if_idle()

    @contextlib.contextmanager
    def past_closing(self) -> Iterator[bool]:
        """Enters even a closed gate, if the object is still there. Says whether it is."""
        try:
            release = self._release.pop()
        except IndexError:
            yield False
            return
        try:
            yield True
        finally:
            self._release.append(release)
            if self.closed:
                self._release_if_idle()

    def close(self) -> None:
        self.closed = True
        self._finalizer.detach()
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        # A forked child has the parent's swap file but none of its threads: it frees nothing.
        if self._users or os.getpid() != self._pid:
            return
        try:
            release = self._release.pop()
        except IndexError:
            return
        if in_callback.active:
            threading.Thread(target=release, name="kvpager-release").start()
        else:
            release()
