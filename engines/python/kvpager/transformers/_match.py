"""Fills a cache's rows from the prefix cache, each as far as its own prompt is cached.

A batch is a rectangle, so the rows that matched least are computed first, and the others join
them as their columns are reached.
"""

import contextlib
from dataclasses import dataclass

import torch

from ..errors import BudgetError
from ._history import TOKEN, History
from ._prompt import Prompt
from ._reuse import PAGE_TOKENS, Reuse, plain_columns
from ._store import Store

# A match starts from the first token, so it must promise a gain in proportion to what the cache
# already holds. A lossy row's match is an uncompressed copy, and so is dearer.
_HELD_PER_GAIN, _HELD_PER_LOSSY_GAIN = 16, 1


@dataclass
class _Match:
    row: int
    store: Store
    nr_tokens: int
    column: int  # the first that is left to compute


def skip_cached(store: Store, prompt: Prompt, rows: list[int], start: int) -> int:
    """Given a store with `start` columns of these rows, returns how many it has afterwards."""
    reuse = store.reuse
    if reuse is None or not _is_worth_a_look(store, reuse, prompt, len(rows), start):
        return start
    with contextlib.ExitStack() as stack:
        try:
            matches = _find(store, reuse, prompt, rows, stack)
        except BudgetError:
            return start
        nr_tokens = sum(match.nr_tokens for match in matches)
        held = int(store.history.stored.sum())
        is_used = False
        try:
            if nr_tokens > held:
                start = _assemble(store, reuse, prompt, rows, matches)
                is_used = start > 0
        finally:
            if is_used:
                reuse.nr_reused += nr_tokens
            else:
                store.batch.pager._count_unused(nr_tokens)
    return start


def _is_worth_a_look(store: Store, reuse: Reuse, prompt: Prompt, nr_rows: int, start: int) -> bool:
    gain = prompt.limit - start
    held_per_gain = _HELD_PER_LOSSY_GAIN if store.batch.is_lossy else _HELD_PER_GAIN
    if gain < PAGE_TOKENS or gain * held_per_gain < start:
        return False
    # A pass of our own, for lagging rows or to try hooks, might not reach LongRoPE's switch.
    if prompt.long_rope and (nr_rows > 1 or (reuse.has_hooks and not prompt.can_compute(0))):
        return False
    return reuse.can_match(prompt.inputs, store.geometry.device)


def _find(
    store: Store, reuse: Reuse, prompt: Prompt, rows: list[int], stack: contextlib.ExitStack
) -> list[_Match]:
    history = prompt.history.select(rows)
    # Hooks are tried on at least one column before a match is trusted.
    limit = prompt.limit - reuse.has_hooks
    limits = plain_columns(history, store.geometry)[:, :limit].sum(1).tolist()
    ids = [x[y, TOKEN].clamp(min=0) for x, y in zip(history.fields, history.stored, strict=True)]
    stores = []
    for _ in rows:
        stores.append(store.sibling(store.batch.policy))
        stack.callback(stores[-1].batch.close)
        stores[-1].reset(1)
    counts = reuse.match([x.batch.seqs[0] for x in stores], ids, limits, prompt.long_rope)
    nr_pads = (history.stored.cumsum(1) == 0).sum(1).tolist()
    return [
        _Match(row, own, count, min(pads + count, limit))
        for row, own, count, pads in zip(rows, stores, counts, nr_pads, strict=True)
    ]


def _assemble(
    store: Store, reuse: Reuse, prompt: Prompt, rows: list[int], matches: list[_Match]
) -> int:
    """Replaces the store's rows, and returns their columns: 0 if the matches had to be dropped."""
    matches = sorted(matches, key=lambda match: match.column)
    column = matches[0].column
    joined: list[int] = []
    try:
        store.reset()
        reuse.adopt(column)
        for match in matches:
            while column < match.column:
                column = prompt.compute(joined, column, match.column)
            own = prompt.history.select([match.row]).prefix(column)
            match.store.history = History(own.fields.to(store.geometry.device), own.stored)
            match.store.long_rope = prompt.long_rope
            store.take(match.store)
            joined.append(match.row)
            prompt.announce(joined)
        store.select([joined.index(row) for row in rows])
        if reuse.has_hooks:
            prompt.announce(rows)
            while column == matches[-1].column:
                column = prompt.compute(rows, column, prompt.limit)
            given = prompt.history.fields[rows, :column]
            if not (
                reuse.is_plain_up_to(column) and torch.equal(store.history.fields.cpu(), given)
            ):
                store.reset()
                return 0
    except BaseException:
        store.reset()
        raise
    return column
