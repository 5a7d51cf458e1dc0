"""Gives torch a cuda:0 whose memory and streams are those of the emulated plug-in.

torch computes on the CPU, and this mode tracks which storages count as being on the device. As
CUDA does, it refuses to mix them with the host's, and it logs the calls that would wait for the
device. The address of such a storage is in the emulator's device memory, where a read by the host
faults. Its bytes get there by a copy that is only queued on the current stream, and come back by
waiting for that stream alone, so work on any other sees NaN and is not seen.
"""

import contextlib
import ctypes
import sys
import weakref
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gpus import CUDA, note_wait
from guest import Guest

_MEMORY_BYTES = 16 << 20
_ALIGNMENT = 512
_TORCH = Path(torch.__file__).parent

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_IGNORE_CONTENTS = {"stride", "size", "dim", "numel", "__len__", "element_size", "is_contiguous"}
_IGNORE_CONTENTS |= {"__set__", "__hash__", "_has_compatible_shallow_copy_type", "_parse_to"}
_READS = {"item", "tolist", "equal", "allclose", "nonzero", "masked_select", "unique"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__repr__"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_cuda(device):
    return torch.device(device).type == "cuda"


class StandInGpu(TorchFunctionMode):
    def __init__(self, plugin_path, monkeypatch):
        super().__init__()
        self._plugin_path = plugin_path
        self.stream = Guest(plugin_path)
        self._guests = [self.stream]
        self._memory = self.stream.alloc(_MEMORY_BYTES, dma=False)
        self._staging = self.stream.alloc(_MEMORY_BYTES, dma=True)
        self.stream.call("upload", self._memory, b"\xff" * _MEMORY_BYTES, _MEMORY_BYTES)
        self._used_bytes = 0
        # Each storage on the device, and its address once that has been asked for.
        self._addresses = weakref.WeakKeyDictionary()
        self._log = []
        for name, function in {
            "current_stream": lambda device=None: self.stream,
            "synchronize": lambda device=None: self._synchronize(),
            "is_current_stream_capturing": lambda: False,
            "is_available": lambda: True,
            "get_device_name": lambda device=None: self.stream.device_name,
            "mem_get_info": lambda device=None: (64 << 20, 64 << 20),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._synchronize()
        for guest in self._guests:
            guest.close()

    @contextlib.contextmanager
    def waits(self):
        self._log = []
        yield self._log
        self._log = []

    @contextlib.contextmanager
    def other_stream(self):
        self._synchronize()
        before, self.stream = self.stream, Guest(self._plugin_path)
        self._guests.append(self.stream)
        yield
        self._synchronize()
        self.stream = before

    def _synchronize(self):
        self._note_wait()
        for guest in self._guests:
            guest.call("wait")

    def _note_wait(self):
        frame = sys._getframe()
        while (name := frame.f_code.co_filename) == __file__ or _TORCH in Path(name).parents:
            frame = frame.f_back
        note_wait(self._log, name)

    def _holds(self, tensor):
        return tensor.untyped_storage() in self._addresses

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            field = function.__self__.__name__
            is_ours = field in _PROPERTIES and self._holds(args[0])
            return _PROPERTIES[field] if is_ours else function(*args)
        if name in _IGNORE_CONTENTS:
            return function(*args, **kwargs)
        if name == "data_ptr" and self._holds(args[0]):
            return self._address(args[0])
        with self._at_hand(_tensors((args, kwargs))):
            if name in ("to", "cpu", "cuda"):
                return self._move(name, args[0], args[1:], kwargs)
            return self._compute(function, args, kwargs)

    def _address(self, tensor):
        storage = tensor.untyped_storage()
        if self._addresses[storage] is None:
            offset, nr_bytes = self._used_bytes, storage.nbytes()
            self._used_bytes += nr_bytes + _ALIGNMENT - nr_bytes % _ALIGNMENT
            assert self._used_bytes <= _MEMORY_BYTES, "the stand-in never reuses memory"
            ctypes.memmove(self._staging + offset, storage.data_ptr(), nr_bytes)
            self.stream.call("copy", self._memory + offset, self._staging + offset, nr_bytes)
            self._addresses[storage] = self._memory + offset
        return self._addresses[storage] + tensor.storage_offset() * tensor.itemsize

    @contextlib.contextmanager
    def _at_hand(self, tensors):
        """Brings what lives in device memory to where torch computes, and takes changes back."""
        fetched = []
        for storage in {tensor.untyped_storage() for tensor in tensors}:
            if address := self._addresses.get(storage):
                copy = storage.data_ptr(), storage.nbytes()
                self.stream.call("download", copy[0], address, copy[1])
                fetched.append((address, copy, ctypes.string_at(*copy)))
        yield
        for address, copy, before in fetched:
            if ctypes.string_at(*copy) != before:
                self.stream.call("upload", address, *copy)

    def _move(self, name, tensor, args, kwargs):
        is_held = self._holds(tensor)
        copy = kwargs.pop("copy", False)
        if name != "to":
            to_device, dtype = name == "cuda", None
        elif args and isinstance(args[0], torch.Tensor):
            to_device, dtype = self._holds(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            to_device = is_held if device is None else _is_cuda(device)
        if to_device != is_held:
            self._note_wait()
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or to_device != is_held)
        return self._place(result) if to_device else result

    def _compute(self, function, args, kwargs):
        name, tensors = function.__name__, _tensors((args, kwargs))
        on_device = any(map(self._holds, tensors))
        if on_device:
            self._check_operands(name, args, tensors)
        if kwargs.get("device") is not None and (on_device := _is_cuda(kwargs["device"])):
            kwargs["device"] = "cpu"
        if on_device and name in _FROM_PYTHON:
            self._note_wait()
        result = function(*args, **kwargs)
        writes_host = name == "copy_" and not self._holds(args[0])
        return self._place(result) if on_device and not writes_host else result

    def _check_operands(self, name, args, tensors):
        is_mixed = any(tensor.ndim and not self._holds(tensor) for tensor in tensors)
        if name in _INDEXING:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if not self._holds(args[0]) and any(map(self._holds, _tensors(index))):
                raise RuntimeError("a tensor on the CPU was indexed by one on cuda:0")
            counts = any(x.dtype == torch.bool for x in _tensors(index))
            waits = is_mixed or counts or any(isinstance(x, list) for x in index)
        elif name == "numpy" or (is_mixed and name != "copy_"):
            raise RuntimeError(f"{name} was given tensors on cuda:0 and on the CPU")
        else:
            waits = is_mixed or name in _READS
        if waits:
            self._note_wait()

    def _place(self, result):
        for tensor in _tensors(result):
            self._addresses.setdefault(tensor.untyped_storage(), None)
        return result
