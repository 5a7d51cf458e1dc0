"""Hands torch's tensors and threads to the library."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from . import _abi
from .errors import UnsupportedError

DTYPES = {torch.float32: _abi.F32, torch.float16: _abi.F16, torch.bfloat16: _abi.BF16}


def check_tensor(name: str, tensor: torch.Tensor) -> None:
    """Raises unless the library can read the tensor's memory."""
    if not tensor.is_cpu:
        raise UnsupportedError(f"its {name} are on {tensor.device}, and the pager runs on the CPU")
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(
            f"its {name} are {tensor.dtype}, and pages hold float32, float16 or bfloat16"
        )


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


def attend_call(nr_threads: int | None = None) -> _abi.AttendCall:
    """A call that runs on torch's threads: they spin between ops and would starve any others."""
    call = _abi.AttendCall(nr_threads=min(nr_threads or torch.get_num_threads(), _abi.MAX_THREADS))
    if context := _gomp_parallel():
        call.executor = ctypes.cast(_abi.lib.kvp_executor_openmp, ctypes.c_void_p)
        call.executor_context = context
    return call
