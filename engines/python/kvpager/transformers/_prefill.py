"""Readies a cache for generate(): reuses what matches, and computes the rest in chunks."""

import torch
from transformers import PreTrainedModel

from .._abi import TOKEN_UNKNOWN
from ..errors import BudgetError, InvalidArgumentError, TokensGoneError
from . import _history
from ._match import skip_cached
from ._prompt import Inputs, Prompt
from ._reuse import PAGE_TOKENS
from ._store import Store

_CHUNK_TOKENS = 512
_CHUNKS_PER_BUDGET = 4


def prefill(
    model: PreTrainedModel,
    store: Store,
    inputs: Inputs,
    *,
    continues: bool,
    nr_wanted: int | None,
    chunk_tokens: int | None,
) -> Inputs:
    """Caches a prompt but for its last columns, and returns the inputs that remain.

    Args:
        inputs: for a forward pass over the whole prompt.
        continues: the prompt follows the cached columns, instead of starting at column 0.
        nr_wanted: how many of the last columns' outputs the caller needs. None: all.
        chunk_tokens: the most columns in a pass, if the user has said.
    """
    offset = store.committed_length() if continues else 0
    prompt = Prompt(model, store, inputs, offset, nr_wanted, chunk_tokens or _CHUNK_TOKENS)
    nr_rows, nr_columns = prompt.history.stored.shape
    model_changed = bool(store.reuse and store.reuse.begin_call(offset + nr_columns))

    if continues:
        rows, expansion, start = list(range(nr_rows)), list(range(nr_rows)), 0
        _repeat_rows(store, nr_rows)
    else:
        rows, expansion = _distinct_rows(prompt.history.fields, inputs.get("inputs_embeds"))
        if model_changed or prompt.long_rope != store.long_rope:
            store.reset()
        start = _keep_common_prefix(store, prompt.history.fields[rows, : prompt.limit])
    if store.batch.prunes and (chunk_tokens or nr_columns) >= nr_columns - start:
        # Only a pass that is a whole prompt can be pruned, so none is announced.
        prompt.chunk_tokens = nr_columns
        if not _has_room(store, len(rows), nr_columns - start):
            prompt.chunk_tokens = _fit_chunk(store, len(rows), nr_columns)
    elif store.batch.is_lossy:
        ends = prompt.history.stored.sum(1)
        if offset and len(store.history) == nr_rows:
            ends += store.history.stored.sum(1)
        prompt.ends = ends.tolist()
        prompt.chunk_tokens = _fit_chunk(store, len(rows), prompt.chunk_tokens)
    if not continues:
        start = skip_cached(store, prompt, rows, start)

    has_repeats = len(rows) < nr_rows
    prompt.announce(rows)
    # The last pass is generate()'s own, and cannot be tried again with fewer columns.
    while (
        has_repeats
        or start + prompt.chunk_tokens < nr_columns
        or (store.batch.is_lossy and not _has_room(store, nr_rows, nr_columns - start))
    ):
        if not prompt.can_compute(start):
            break
        start = prompt.compute(rows, start, prompt.limit)
    if has_repeats and start:
        store.select(expansion)
    if prompt.ends is not None:
        store.prompt_ends = prompt.ends
    return prompt.columns(start, nr_columns)


def _fit_chunk(store: Store, nr_rows: int, chunk_tokens: int) -> int:
    """A chunk that took most of the budget would squeeze out what came before it."""
    room = _first_tier(store)[0] // _CHUNKS_PER_BUDGET
    nr_pages = max(1, room // (nr_rows * PAGE_TOKENS * store.geometry.token_bytes))
    return min(chunk_tokens, nr_pages * PAGE_TOKENS)


def _has_room(store: Store, nr_rows: int, nr_columns: int) -> bool:
    """Whether a pass would fit twice over without any compression."""
    budget, used = _first_tier(store)
    return 2 * nr_rows * (nr_columns + PAGE_TOKENS) * store.geometry.token_bytes <= budget - used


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
