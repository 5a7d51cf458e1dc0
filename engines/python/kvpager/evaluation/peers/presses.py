"""kvpress's presses, as kvpress:press=snapkv,ratio=5.

kvpress needs another transformers, so a worker in its environment says which tokens each press
keeps of the prompt. A press never acts again, so decoding is dense attention under that mask.
It is charged for the prompt's tokens at 16 bits, and not for those that it gains afterwards.
"""

import contextlib
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from ...errors import InvalidArgumentError, PagerError, UnsupportedError
from ...transformers import _dispatch
from ..engine import Engine
from ..outcome import Tally
from ..replay import Recording
from ..specs import Spec
from . import press_worker
from .dense import dense_bytes, feed, fill


def check_press(spec: Spec) -> None:
    try:
        is_sized = 1 < float(spec.parameters.get("ratio", "")) < math.inf
    except ValueError:
        is_sized = False
    is_known = spec.parameters.get("press") in press_worker.PRESSES
    if not (is_known and is_sized) or spec.without("press", "ratio").parameters:
        raise InvalidArgumentError(
            f"{spec}: the parameters are press ({', '.join(press_worker.PRESSES)}) and ratio, "
            "above 1"
        )


class _MaskedPass(_dispatch.ForwardPass):
    """Causal attention that sees of the prompt only what is `kept`, [layer, head, token]."""

    def __init__(self, kept: torch.Tensor) -> None:
        self._layers = iter(kept)

    def build_mask(self, **arguments: Any) -> object:
        return None

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        return self._attend

    def _attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        if options.get("softcap") or options.get("s_aux") is not None:
            raise UnsupportedError("presses are measured on plain softmax attention only")
        nr_heads, nr_queries = query.shape[1:3]
        kept = next(self._layers).repeat_interleave(nr_heads // key.shape[1], 0)
        old = kept[:, None].expand(-1, nr_queries, -1)
        new = torch.ones(nr_heads, nr_queries, nr_queries, dtype=torch.bool).tril()
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, torch.cat([old, new], -1)[None], scale=scaling, enable_gqa=True
        )
        return output.transpose(1, 2), None


def measure_masked(engine: Engine, recording: Recording, tally: Tally, kept: torch.Tensor) -> None:
    cache = DynamicCache()
    fill(engine, recording, cache)
    _dispatch.run(_MaskedPass(kept), feed, engine, cache, tally, 0, tally.passage.stops[-1])
    prompt_bytes = dense_bytes(engine, kept.shape[-1])
    tally.add_size(prompt_bytes * int(kept.sum()) // kept.numel(), prompt_bytes)


class Presses:
    """Starts the worker when it is first needed."""

    def __init__(self, model: str, python: str | None) -> None:
        self._model, self._python = model, python or sys.executable
        self._worker: subprocess.Popen[str] | None = None

    def measure(
        self, engine: Engine, recording: Recording, tallies: list[Tally]
    ) -> Iterator[Tally]:
        specs = [Spec.parse(tally.name).parameters for tally in tallies]
        presses = [(spec["press"], float(spec["ratio"])) for spec in specs]
        with tempfile.TemporaryDirectory(prefix="kvpager-") as folder:
            path = str(Path(folder, "kept.pt"))
            self._ask({"ids": recording.ids.tolist(), "presses": presses, "path": path})
            masks = torch.load(path, weights_only=True)
        for tally, kept in zip(tallies, masks, strict=True):
            measure_masked(engine, recording, tally, kept)
            yield tally

    def close(self) -> None:
        if self._worker is not None:
            with contextlib.suppress(BrokenPipeError), self._worker:
                self._worker.terminate()
            self._worker = None

    def _ask(self, request: dict[str, Any]) -> None:
        worker = self._worker = self._worker or self._start()
        assert worker.stdin is not None
        assert worker.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=worker.stdin, flush=True)
        if not worker.stdout.readline():
            raise PagerError(
                f"the kvpress worker failed under {self._python}; --kvpress-python must name the "
                "Python of an environment with kvpress 0.5.4"
            )

    def _start(self) -> "subprocess.Popen[str]":
        arguments = press_worker.__file__, self._model, str(torch.get_num_threads())
        command = [self._python, "-I", *arguments]
        try:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        except OSError as error:
            raise InvalidArgumentError(f"cannot run {self._python}: {error.strerror}") from None
