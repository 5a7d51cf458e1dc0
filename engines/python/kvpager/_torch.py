"""Hands torch's tensors, streams and threads to the library."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from . import _abi
from .errors import UnsupportedError

DTYPES = {torch.float32: _abi.F32, torch.float16: _abi.F16, torch.bfloat16: _abi.BF16}
MEMORIES = {"cpu": _abi.MEMORY_HOST, "cuda": _abi.MEMORY_DEVICE}
# Named wherever a tensor is made for the library to read: torch's default device may be another.
HOST = torch.device("cpu")


def device_name(device: torch.device | str) -> str:
    return "the CPU" if str(device) == "cpu" else str(device)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise UnsupportedError(
            f"its {name} are {dtype}, and pages hold float32, float16 or bfloat16"
        )


def check_tensor(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    """Raises unless the library can read the tensor as memory of `device`."""
    if tensor.device != device:
        raise UnsupportedError(
            f"its {name} are on {device_name(tensor.device)}, but the cache was made for a model "
            f"on {device_name(device)}"
        )
    check_dtype(name, tensor.dtype)


def current_stream(device: torch.device) -> int:
    """The cudaStream_t on which torch would now launch a kernel."""
    stream: int = torch.cuda.current_stream(device).cuda_stream
    return stream


def synchronize(device: torch.device) -> None:
    if device != HOST:
        torch.cuda.synchronize(device)


@functools.cache
def _gomp_parallel() -> int | None:
    if "ATen parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    # A process may hold several OpenMP runtimes. Looking through torch's library finds its own.
    path = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    try:
        function = ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


def attend_call(nr_threads: int | None = None, device: torch.device = HOST) -> _abi.AttendCall:
    """A call for a model that computes on `device`.

    On the CPU it runs on torch's threads: they spin between ops and would starve any others.
    """
    if device != HOST:
        return _abi.AttendCall()
    call = _abi.AttendCall(nr_threads=min(nr_threads or torch.get_num_threads(), _abi.MAX_THREADS))
    if context := _gomp_parallel():
        call.executor = ctypes.cast(_abi.lib.kvp_executor_openmp, ctypes.c_void_p)
        call.executor_context = context
    return call
