"""The inputs of a prompt, computed a few rows and columns at a time."""

from typing import Any

import torch
from transformers import PreTrainedModel

from .._torch import HOST
from ..errors import BudgetError
from . import _history
from ._store import Store
from ._support import TOKEN_AXES

Inputs = dict[str, Any]


class Prompt:
    """Its columns count from its own first, which follows `offset` cached ones."""

    def __init__(
        self,
        model: PreTrainedModel,
        store: Store,
        inputs: Inputs,
        offset: int,
        nr_wanted: int | None,
        chunk_tokens: int,
    ) -> None:
        self._model, self._store, self._offset = model, store, offset
        self.inputs = inputs
        self.chunk_tokens = chunk_tokens
        self.history = _history.describe(inputs, _history.read_padding(inputs), offset, HOST)
        # The caller needs the outputs from this column on.
        self.limit = max(0, self.history.nr_columns - nr_wanted) if nr_wanted else 0
        # For a lossy policy, the tokens that each row will have in the end.
        self.ends: list[int] | None = None
        positions = self.history.fields[..., _history.POSITION]
        self.long_rope = store.rope.is_long(positions)
        # Under LongRoPE a pass gets the long factors only if it reaches past the switch itself.
        self._min_stop = 0
        if self.long_rope and store.rope.longrope is not None:
            self._min_stop = 1 + int((positions >= store.rope.longrope).any(0).nonzero()[0])

    def announce(self, rows: list[int]) -> None:
        """Tells a lossy policy where these rows, which are the store's, will end."""
        if self.ends is not None:
            self._store.announce([self.ends[row] for row in rows])

    def can_compute(self, start: int) -> bool:
        """Whether a pass can begin at `start` and leave the caller its columns."""
        return start < self.limit and self._min_stop <= self.limit

    def compute(self, rows: list[int], start: int, limit: int) -> int:
        """Runs at most one chunk of these rows, and returns the column that they have reached."""
        stop = min(max(start + self.chunk_tokens, self._min_stop), limit)
        try:
            self._model(**self._rows(self.columns(start, stop), rows))
        except BudgetError:
            # A step needs room for all its tokens uncompressed, so a shorter one may fit.
            if not self._store.batch.is_lossy or stop <= max(start + 1, self._min_stop):
                raise
            self.chunk_tokens = (stop - start) // 2
            return start
        return stop

    def columns(self, start: int, stop: int) -> Inputs:
        inputs, offset = self.inputs, self._offset
        part = dict(inputs)
        for name, axis in TOKEN_AXES.items():
            if inputs.get(name) is not None:
                part[name] = inputs[name].narrow(axis, start, stop - start).contiguous()
        if inputs.get("attention_mask") is not None:
            part["attention_mask"] = inputs["attention_mask"][:, : offset + stop]
        if inputs.get("cache_position") is not None:
            device = inputs["cache_position"].device
            part["cache_position"] = torch.arange(offset + start, offset + stop, device=device)
        return part

    def _rows(self, inputs: Inputs, rows: list[int]) -> Inputs:
        nr_rows = len(self.history)
        if rows == list(range(nr_rows)):
            return inputs
        part = dict(inputs)
        for name in (*TOKEN_AXES, "attention_mask"):
            tensor = inputs.get(name)
            if tensor is not None:
                axis = tensor.ndim - 2 if name == "position_ids" else 0
                if tensor.shape[axis] == nr_rows:
                    part[name] = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
        return part
