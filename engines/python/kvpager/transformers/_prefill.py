"""Readies a cache for generate(): reuses what matches, and computes the rest in chunks."""

from typing import Any

import torch
from transformers import PreTrainedModel

from .._abi import TOKEN_UNKNOWN
from .._torch import HOST
from ..errors import BudgetError, InvalidArgumentError, TokensGoneError
from . import _history
from ._store import Store
from ._support import TOKEN_AXES

Inputs = dict[str, Any]

_PAGE_TOKENS = 32
_CHUNKS_PER_BUDGET = 4


def prefill(
    model: PreTrainedModel,
    store: Store,
    inputs: Inputs,
    *,
    continues: bool,
    nr_wanted: int | None,
    chunk_tokens: int,
) -> Inputs:
    """Caches a prompt but for its last columns, and returns the inputs that remain.

    Args:
        inputs: for a forward pass over the whole prompt.
        continues: the prompt follows the cached columns, instead of starting at column 0.
        nr_wanted: how many of the last columns' outputs the caller needs. None: all.
    """
    offset = store.committed_length() if continues else 0
    described = _history.describe(inputs, _history.read_padding(inputs), offset, HOST)
    prompt = described.fields
    nr_rows, nr_columns = prompt.shape[:2]
    limit = max(0, nr_columns - (nr_wanted or nr_columns))
    long_rope = store.rope.is_long(prompt[..., _history.POSITION])

    if continues:
        rows, expansion, start = list(range(nr_rows)), list(range(nr_rows)), 0
        _repeat_rows(store, nr_rows)
    else:
        rows, expansion = _distinct_rows(prompt, inputs.get("inputs_embeds"))
        if long_rope != store.long_rope:
            store.reset()
        start = _keep_common_prefix(store, prompt[rows, :limit])

    # Under LongRoPE a pass gets the long factors only if it reaches past the switch itself.
    min_stop = 0
    if long_rope and store.rope.longrope is not None:
        min_stop = 1 + int(
            (prompt[..., _history.POSITION] >= store.rope.longrope).any(0).nonzero()[0]
        )
    has_repeats = len(rows) < nr_rows
    ends = None
    if store.batch.is_lossy:
        ends = described.stored.sum(1)
        if offset and len(store.history) == nr_rows:
            ends += store.history.stored.sum(1)
        chunk_tokens = _fit_chunk(store, len(rows), chunk_tokens)
        store.prompt_ends = ends[rows].tolist()
    # The last pass is generate()'s own, and cannot be tried again with fewer columns.
    while (
        has_repeats
        or start + chunk_tokens < nr_columns
        or (store.batch.is_lossy and not _has_room(store, nr_rows, nr_columns - start))
    ):
        stop = min(max(start + chunk_tokens, min_stop), limit)
        if stop <= start or stop < min_stop:
            break
        chunk = _columns(inputs, offset, start, stop)
        try:
            model(**(_rows(chunk, rows, nr_rows) if has_repeats else chunk))
            start = stop
        except BudgetError:
            # A step needs room for all its tokens uncompressed, so a shorter one may fit.
            if not store.batch.is_lossy or stop <= max(start + 1, min_stop):
                raise
            chunk_tokens = (stop - start) // 2
    if has_repeats and start:
        store.select(expansion)
    if ends is not None:
        store.prompt_ends = ends.tolist()
    return _columns(inputs, offset, start, nr_columns)


def _fit_chunk(store: Store, nr_rows: int, chunk_tokens: int) -> int:
    """A chunk that took most of the budget would squeeze out what came before it."""
    room = _first_tier(store)[0] // _CHUNKS_PER_BUDGET
    nr_pages = max(1, room // (nr_rows * _PAGE_TOKENS * store.geometry.token_bytes))
    return min(chunk_tokens, nr_pages * _PAGE_TOKENS)


def _has_room(store: Store, nr_rows: int, nr_columns: int) -> bool:
    """Whether a pass would fit twice over without any compression."""
    budget, used = _first_tier(store)
    return 2 * nr_rows * (nr_columns + _PAGE_TOKENS) * store.geometry.token_bytes <= budget - used


def _first_tier(store: Store) -> tuple[int, int]:
    """The budget of the memory that pages are written to, and the bytes charged to it."""
    stats = store.batch.pager.stats()
    if store.batch.pager.device == "cpu":
        return stats["budget_bytes"], stats["resident_bytes"]
    return stats["device_budget_bytes"], stats["device_bytes"]


def _distinct_rows(
    prompt: torch.Tensor, embeds: torch.Tensor | None
) -> tuple[list[int], list[int]]:
    """The rows that differ from the one above, and which of them each row equals.

    Beams and parallel samples arrive as runs of equal rows, which are computed once and forked.
    """
    changes = [
        (x[1:] != x[:-1]).flatten(1).any(1).tolist() for x in (prompt, embeds) if x is not None
    ]
    rows, expansion = [0], [0]
    for row in range(1, len(prompt)):
        if any(changed[row - 1] for changed in changes):
            rows.append(row)
        expansion.append(len(rows) - 1)
    return rows, expansion


def _repeat_rows(store: Store, nr_rows: int) -> None:
    held = len(store.history)
    if held and held != nr_rows and nr_rows % held == 0:
        store.select([row * held // nr_rows for row in range(nr_rows)])


def _keep_common_prefix(store: Store, prompt: torch.Tensor) -> int:
    """Leaves the cache with one row per row of `prompt`, cut to what all match."""
    common = 0
    if store.committed_length():
        cached = store.history.fields.cpu()
        rows, common = _history.best_matches(cached, prompt)
        _check_comparable(cached[rows], prompt, common)
    if common:
        try:
            store.select(rows)
            store.truncate(common)
            return common
        except (TokensGoneError, BudgetError):
            pass  # Lost tokens, or no room for forks. The prompt can still be recomputed.
    store.reset()
    return 0


def _check_comparable(history: torch.Tensor, prompt: torch.Tensor, column: int) -> None:
    if column >= min(history.shape[1], prompt.shape[1]):
        return
    cached, given = history[:, column, _history.TOKEN], prompt[:, column, _history.TOKEN]
    # The ids may be mere stand-ins for those embeddings, or a new prompt. Neither guess is safe.
    if ((cached == TOKEN_UNKNOWN) & (given >= 0)).any():
        raise InvalidArgumentError(
            "the cache was filled from inputs_embeds, so it cannot be compared with input_ids. "
            "To continue it, pass only the new tokens, with an attention_mask that also covers "
            "the cached ones; to start over, call reset()"
        )


def _columns(inputs: Inputs, offset: int, start: int, stop: int) -> Inputs:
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


def _rows(inputs: Inputs, rows: list[int], nr_rows: int) -> Inputs:
    part = dict(inputs)
    for name in (*TOKEN_AXES, "attention_mask"):
        tensor = inputs.get(name)
        if tensor is not None:
            axis = tensor.ndim - 2 if name == "position_ids" else 0
            if tensor.shape[axis] == nr_rows:
                part[name] = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
    return part
