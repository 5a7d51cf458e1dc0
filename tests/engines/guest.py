"""The emulated plug-in from Python: its guests (plugin.h) and its switches (control.h)."""

import contextlib
import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

_ErrorFunction = CFUNCTYPE(None, c_char_p)
_Copy = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
LAUNCH = 1
_PRINT_ERROR = _ErrorFunction(print)


class GuestOps(ctypes.Structure):
    _fields_ = (
        ("open", CFUNCTYPE(c_int, c_uint32, _ErrorFunction, POINTER(c_void_p))),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("stream", CFUNCTYPE(c_void_p, c_void_p)),
        ("device_name", CFUNCTYPE(c_char_p, c_void_p)),
        ("alloc", CFUNCTYPE(c_int, c_void_p, c_size_t, c_bool, POINTER(c_void_p))),
        ("free", CFUNCTYPE(None, c_void_p, c_void_p, c_bool)),
        ("upload", _Copy),
        ("download", _Copy),
        ("copy", _Copy),
        ("read", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)),
        ("wait", CFUNCTYPE(c_int, c_void_p)),
    )


class Plugin(ctypes.Structure):
    _fields_ = (
        ("abi", c_uint32),
        ("version", c_char_p),
        ("open", c_void_p),
        ("guest", POINTER(GuestOps)),
    )


class Settings(ctypes.Structure):
    _fields_ = (
        *((name, c_bool) for name in ("eager", "no_driver", "no_cublas")),
        *((name, c_int) for name in ("nr_devices", "major", "minor")),
        ("nr_multiprocessors", c_uint32),
        ("memory_bytes", c_uint64),
        ("capturing_stream", c_void_p),
    )


class Controls(ctypes.Structure):
    _fields_ = (
        ("seed", c_void_p),
        ("get", CFUNCTYPE(None, POINTER(Settings))),
        ("set", CFUNCTYPE(None, POINTER(Settings))),
        ("fail_call", CFUNCTYPE(None, c_int, c_uint64, c_bool)),
        ("recover", CFUNCTYPE(None)),
    )


@contextlib.contextmanager
def broken(path, *, no_driver=False, failing_launch=0):
    """Takes the driver away, or fails a launch: 1 is the next."""
    controls, before = Controls.in_dll(ctypes.CDLL(path), "kvp_emu"), Settings()
    controls.get(before)
    settings = Settings.from_buffer_copy(before)
    settings.no_driver = no_driver
    controls.set(settings)
    controls.fail_call(LAUNCH, failing_launch, False)
    try:
        yield
    finally:
        controls.recover()
        controls.set(before)


class Guest:
    """A stream, and memory to use on it."""

    def __init__(self, path):
        self._ops = Plugin.in_dll(ctypes.CDLL(path), "kvp_plugin").guest.contents
        self._handle = c_void_p()
        self._blocks = []
        assert self._ops.open(0, _PRINT_ERROR, self._handle) == 0
        self.cuda_stream = self._ops.stream(self._handle)
        self.device_name = self._ops.device_name(self._handle).decode()

    def call(self, name, *arguments):
        assert getattr(self._ops, name)(self._handle, *arguments) == 0, name

    def alloc(self, nr_bytes, *, dma):
        base = c_void_p()
        self.call("alloc", nr_bytes, dma, base)
        self._blocks.append((base, dma))
        return base.value

    def close(self):
        for base, dma in self._blocks:
            self._ops.free(self._handle, base, dma)
        self._ops.close(self._handle)
