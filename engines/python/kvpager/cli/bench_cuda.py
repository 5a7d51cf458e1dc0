"""f16 decode attention on a GPU, against the fastest backend and set-up of torch's SDPA.

Bursts are timed on the host's clock between two waits for the device, so each contender pays
for its launches too.
"""

import contextlib
import functools
import itertools
import warnings
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .._torch import synchronize
from ..errors import DeviceMissingError, PagerError, first_line
from ..pager import Pager
from .bench_decode import DIM, KV_HEADS, PagedDecode, checked_error, draw_inputs, nr_copies
from .timing import Row, compare, time_each

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_NR_TRIALS = 3


def find_device(name: str) -> torch.device:
    """Raises DeviceMissingError unless both the pager and torch can use the GPU."""
    with Pager(device=name) as pager:
        if not torch.cuda.is_available():
            raise DeviceMissingError(f"this torch ({torch.__version__}) cannot use {pager.device}")
        return torch.device(pager.device)


@dataclass(frozen=True)
class _Setup:
    backend: SDPBackend
    query: torch.Tensor
    copies: list[tuple[torch.Tensor, ...]]
    gqa: bool

    def attend(self, index: int) -> torch.Tensor:
        keys, values = self.copies[index % len(self.copies)]
        return sdpa(self.query, keys, values, enable_gqa=self.gqa)

    def burst(self, nr_calls: int) -> float:
        wait = functools.partial(synchronize, self.query.device)
        with sdpa_kernel(self.backend):
            return time_each(self.attend, nr_calls, wait)


def _setups(query: torch.Tensor, kv: torch.Tensor, count: int) -> dict[str, _Setup]:
    query, kv = query.half(), kv.half()
    folded = query.view(len(query), KV_HEADS, -1, DIM)
    queries = {"GQA flag": query, "heads folded into rows": folded}
    # clone() keeps these strides.
    layouts = {"by head": kv, "by token": kv.transpose(2, 3).contiguous().transpose(2, 3)}
    copies = {name: [x.clone().unbind() for _ in range(count)] for name, x in layouts.items()}
    return {
        f"{backend}, {form}, {layout}": _Setup(
            _BACKENDS[backend], queries[form], copies[layout], gqa=queries[form] is query
        )
        for backend, form, layout in itertools.product(_BACKENDS, queries, layouts)
    }


def _refusals(setups: dict[str, _Setup], expected: torch.Tensor) -> dict[str, str]:
    """Why each set-up that cannot compete cannot: torch has no such kernel, or it is wrong."""
    causes = {}
    for name, setup in setups.items():
        try:
            # torch warns once for every backend that it passes over.
            with warnings.catch_warnings(), sdpa_kernel(setup.backend):
                warnings.simplefilter("ignore")
                checked_error("it", setup.attend(0).reshape(expected.shape), expected)
        except RuntimeError as error:
            causes[name] = first_line(error)
    if len(causes) == len(setups):
        raise PagerError(f"no fused SDPA backend runs on this GPU: {next(iter(causes.values()))}")
    return causes


def _reference(query: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = query.view(len(query), KV_HEADS, -1, DIM) @ kv[0].mT * DIM**-0.5
    return (logits.softmax(-1) @ kv[1]).view(query.shape)


def decode_row(
    device: torch.device,
    shape: tuple[int, int],
    *,
    rotation_bytes: int,
    nr_calls: int,
    nr_rounds: int,
    target: float | None,
) -> Row:
    """For a `shape` of rows and tokens, in bursts of `nr_calls`."""
    query, kv = draw_inputs(*shape, device)
    expected, count = _reference(query, kv), nr_copies(kv, torch.float16, rotation_bytes)
    setups = _setups(query, kv, count)
    refusals = _refusals(setups, expected)
    bursts = {
        name: functools.partial(setup.burst, nr_calls)
        for name, setup in setups.items()
        if name not in refusals
    }
    trials = [{name: burst() for name, burst in bursts.items()} for _ in range(_NR_TRIALS)]
    setups_ms = {name: 1e3 * min(trial[name] for trial in trials) for name in bursts}
    best = min(setups_ms, key=setups_ms.__getitem__)

    paged = PagedDecode(query, kv, torch.float16, count)
    with contextlib.closing(paged.batch):
        paged.burst()
        error = checked_error("paged attention", paged.output, expected)
        syncs_before = paged.batch.pager.stats()["host_syncs"]
        times = compare(functools.partial(paged.burst, nr_calls), bursts[best], nr_rounds)
        stats = paged.batch.pager.stats()
    return {
        "name": f"attention f16, {shape[0]} x {shape[1]} tokens, {device}",
        "baseline": f"torch SDPA, {best}",
        "target": target,
        **times,
        "kernel": stats["kernel"],
        "gpu": torch.cuda.get_device_name(device),
        "relative_error": error,
        "host_syncs": stats["host_syncs"] - syncs_before,
        "pages_offloaded": stats["pages_offloaded"],
        "baseline_setups_ms": setups_ms,
        "baseline_refusals": refusals,
    }
