"""A stream and memory on a plug-in's device, through `struct kvp_guest_ops` of plugin.h."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p

_ErrorFunction = CFUNCTYPE(None, c_char_p)
_Copy = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t)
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


class Guest:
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
