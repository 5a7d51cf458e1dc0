"""The exceptions that kvpager raises."""

import errno as _errno
import re


class PagerError(RuntimeError):
    """The base of them all. `errno` is set where the C library reported the error."""

    errno: int | None = None


class InvalidArgumentError(PagerError, ValueError):
    """A bad argument, or a call out of order."""


class ProjectionsError(InvalidArgumentError):
    """A policy's file of projections cannot be read, is damaged, or suits another model."""


class UnsupportedError(PagerError, ValueError):
    """A model or an input that cannot be served correctly."""


class ClosedError(PagerError, ValueError):
    """The cache or its pager has been closed."""


class BudgetError(PagerError, MemoryError):
    """A budget is exhausted, or the system or the device refused memory."""


class DiskError(PagerError, OSError):
    """The disk tier cannot be used."""


class DiskFullError(DiskError):
    """The disk tier is full or takes no more writes."""


class DamagedPageError(DiskError):
    """A swapped page could not be read back intact."""


class StoreBusyError(DiskError):
    """Another process has the disk folder's store open, or a pager that cannot give it up."""


class DaemonError(PagerError, ConnectionError):
    """The daemon did not answer in time, refused this client, or may have lost what it took."""


class DeviceError(PagerError):
    """The device has failed a call."""


class DeviceMissingError(DeviceError):
    """The device, its driver or its plug-in is missing. The message says which."""


class TokensGoneError(PagerError, ValueError):
    """A crop would need tokens that the cache no longer holds."""


class ForkedError(PagerError):
    """The pager belongs to the process that this one was forked from."""


_TYPES: dict[int, type[PagerError]] = {
    _errno.EINVAL: InvalidArgumentError,
    _errno.E2BIG: InvalidArgumentError,
    _errno.ENOMEM: BudgetError,
    _errno.ENOSPC: DiskFullError,
    _errno.EIO: DamagedPageError,
    _errno.ENODEV: DeviceMissingError,
    _errno.ERANGE: TokensGoneError,
    _errno.ECHILD: ForkedError,
    _errno.ENOTCONN: DaemonError,
    _errno.EACCES: DiskError,
    _errno.EEXIST: DiskError,
    _errno.ENAMETOOLONG: DiskError,
    _errno.ENOENT: DiskError,
    _errno.ENOTDIR: DiskError,
    _errno.ENOTSUP: DiskError,
    _errno.EPERM: DiskError,
    _errno.EROFS: DiskError,
}


def first_line(error: BaseException) -> str:
    """A foreign exception's message, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def from_projections(error: PagerError) -> PagerError:
    """For an error in making a sequence that reads such a file. The swap folder is not at fault."""
    if error.errno is None or isinstance(error, BudgetError | DeviceError | ForkedError):
        return error
    refusal = ProjectionsError(*error.args)
    refusal.errno = error.errno
    return refusal


def from_errno(number: int, message: str) -> PagerError:
    """The exception for one of the library's error numbers."""
    kind = _TYPES.get(number, PagerError)
    # The disk and the device share a number, and only the message tells them apart.
    if number == _errno.EIO and re.search(r"\bcuda:\d+ failed", message):
        kind = DeviceError
    if message.startswith("the daemon"):
        kind = DaemonError
    error = kind(message)
    error.errno = number
    return error
