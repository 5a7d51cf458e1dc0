"""Finds where a caller's buffers lie, and keeps them there."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _abi
from .errors import InvalidArgumentError


class _View(ctypes.Structure):
    """Py_buffer. ctypes itself gives the address only of a buffer that is writable."""

    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 15))


_get_view = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_View), ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_view = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_View))(
    ("PyBuffer_Release", ctypes.pythonapi)
)


class Scattered(NamedTuple):
    """A value whose pieces have been located already, which is faster when there are many."""

    segments: "ctypes.Array[_abi.Segment]"
    owner: object


def segments(value: Any, writable: bool, owners: list[object]) -> "ctypes.Array[_abi.Segment]":
    """Of a buffer or a list of them. The addresses hold while `owners` is kept."""
    if isinstance(value, Scattered):
        owners.append(value.owner)
        return value.segments
    parts: Sequence[Any] = value if isinstance(value, list | tuple) else (value,)
    return (_abi.Segment * len(parts))(*(_segment(part, writable, owners) for part in parts))


def _segment(buffer: Any, writable: bool, owners: list[object]) -> _abi.Segment:
    if hasattr(buffer, "data_ptr"):
        if not buffer.is_cpu or not buffer.is_contiguous():
            raise InvalidArgumentError("a tensor for a block must be contiguous and on the CPU")
        owners.append(buffer.untyped_storage())
        return _abi.Segment(buffer.data_ptr(), buffer.nbytes)
    try:
        memory = memoryview(buffer)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"a block needs a buffer, a tensor or a list of them, not {type(buffer).__name__}"
        ) from None
    if not memory.c_contiguous:
        raise InvalidArgumentError("a buffer for a block must be contiguous")
    if writable and memory.readonly:
        raise InvalidArgumentError(f"a get cannot write into read-only {type(buffer).__name__}")
    owners.append(memory)
    view = _View()
    _get_view(memory, view, 0)
    address = view.buf
    _release_view(view)
    return _abi.Segment(address, memory.nbytes)
