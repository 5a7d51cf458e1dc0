"""Decides which of a cache's columns may be published or matched, and under which name.

Invariants, for a cache whose rows are in the namespace of `_snapshot`:
 U1. The first `_nr_plain` columns come from passes that began with that snapshot, and were given
     nothing but ids, positions and padding. `plain_columns` checks those three for each row.
 U2. The first `_nr_checked` of them were followed by an equal snapshot. Only they are published.
"""

import contextlib
import copy
import ctypes
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from .. import _abi
from .._abi import c_bytes, c_hint, check, lib
from .._memo import Memo, shelf_of
from .._torch import HOST
from ..errors import BudgetError, InvalidArgumentError, PagerError
from ..pager import Pager
from ._history import POSITION, TOKEN, TYPE, History
from ._identity import Identity, Snapshot, UnsureError, take_snapshot
from ._probe import Geometry
from ._support import KNOWN_INPUTS
from ._user_hooks import Watch

if TYPE_CHECKING:
    from ._store import Store

PAGE_TOKENS = 32

_HARMLESS_INPUTS = KNOWN_INPUTS | {
    "cache",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "past_key_values",
    "return_dict",
    "use_cache",
}
_logger = logging.getLogger("kvpager")
_process_memo = Memo(None)


def plain_columns(history: History, geometry: Geometry) -> torch.Tensor:
    """bool [row, column]: the tokens that would have the same KV in a batch of their own."""
    fields, stored = history.fields.to(HOST), history.stored
    ranks = stored.cumsum(1) - 1
    is_plain = (fields[..., TOKEN] >= 0) & (fields[..., POSITION] == ranks)
    is_plain &= fields[..., TYPE] == _abi.TOKEN_UNKNOWN
    # Windows count pads, so only those before the first token are harmless.
    is_harmless_pad = (ranks < 0) & (not geometry.counts_columns)
    return torch.where(stored, is_plain, is_harmless_pad).cumprod(1).bool() & stored


class Reuse:
    """A cache's side of the prefix cache. Its methods are called inside `with store.use()`."""

    def __init__(
        self,
        model: PreTrainedModel,
        pager: Pager,
        tenant: bytes | str,
        salt: bytes | str,
        hint: str | None,
    ) -> None:
        self.hint = hint
        self.nr_reused = 0
        # Why the latest prompt, or a part of it, was neither matched nor published.
        self.obstacle: str | None = None
        self._reported: set[str] = set()
        self._model, self._pager = model, pager
        self._tenant, self._salt = c_bytes("tenant", tenant), c_bytes("salt", salt)
        self._memo = Memo(shelf_of(pager, tenant), _process_memo)
        self._snapshot: Snapshot | None = None
        self._nr_plain = self._nr_checked = 0
        # The columns that came from the prefix cache, in every row.
        self._nr_matched = 0
        # Inside generate() or prefill(), one snapshot serves all passes.
        self._in_call = False
        self._latest: Snapshot | None = None
        self._prompt_columns = 0

    def fork(self) -> "Reuse":
        child = copy.copy(self)
        child._in_call, child._prompt_columns, child.nr_reused = False, 0, 0
        return child

    def begin_call(self, nr_columns: int) -> bool:
        """For a prompt that ends at that column. Says whether the model has changed."""
        self._in_call, self._prompt_columns, self.obstacle = True, nr_columns, None
        self._nr_matched = 0
        self._look()
        earlier, latest = self._snapshot, self._latest
        return bool(earlier and latest and earlier.identity != latest.identity)

    def end_call(self, store: "Store") -> None:
        if self._in_call:
            self._in_call, self._prompt_columns = False, 0
            self._publish(store)

    def can_match(self, inputs: Mapping[str, Any], device: torch.device) -> bool:
        return self._latest is not None and self._takes_plain_inputs(inputs, 0, device)

    @property
    def has_hooks(self) -> bool:
        return bool(self._latest and self._latest.hooks.numbers)

    def is_plain_up_to(self, nr_columns: int) -> bool:
        return self._nr_plain >= nr_columns

    def match(
        self, seqs: list[int], prompts: list[torch.Tensor], limits: list[int], long_rope: bool
    ) -> list[int]:
        """Fills empty sequences with at most `limits` of their prompts' tokens."""
        assert self._latest
        counts, count = [0] * len(seqs), ctypes.c_uint32()
        with (
            self._pager._store.held_if_possible(),
            self._namespace(self._latest.identity, long_rope) as space,
        ):
            for seq in seqs:
                check(lib.kvp_seq_set_namespace(seq, space))
            for row, (seq, ids, limit) in enumerate(zip(seqs, prompts, limits, strict=True)):
                if limit:
                    prompt = _abi.Prompt(nr_tokens=len(ids), token_ids=ids.data_ptr())
                    prompt.nr_computed, prompt.hint = len(ids) - limit, c_hint(self.hint)
                    check(lib.kvp_seq_match(seq, prompt, count))
                    counts[row] = count.value
        return counts

    def adopt(self, nr_columns: int) -> None:
        """Rows that were matched up to that column have replaced the store's."""
        self._snapshot = self._latest
        self._nr_plain = self._nr_checked = self._nr_matched = nr_columns

    def before_step(
        self, store: "Store", inputs: Mapping[str, Any], nr_columns: int, long_rope: bool
    ) -> Watch | None:
        """Returns a watch for the pass to run under, if its columns may be published."""
        start = store.committed_length()
        self._forget_beyond(start)
        if self._in_call and self._nr_checked < self._prompt_columns <= start:
            # Not before the first token is out, and not only when the reply is complete.
            self._prompt_columns = 0
            self._publish(store)
        if not self._in_call:
            # Anything may have happened since the last pass, and looking costs a decode step.
            if start and (nr_columns < PAGE_TOKENS or self._nr_plain < start):
                return None
            self.obstacle = None
            self._look()
        if not start:
            self._bind(store, long_rope)
        latest, bound = self._latest, self._snapshot
        if not (latest and bound and latest.identity == bound.identity):
            return None
        if self._nr_plain < start or not self._takes_plain_inputs(
            inputs, start, store.geometry.device
        ):
            return None
        return Watch(latest.hooks)

    def after_step(self, store: "Store", watch: Watch, has_pruned: bool) -> None:
        """Runs before the policy compresses the pass, or windows are trimmed."""
        if watch.saw_change:
            self._give_up("a forward hook changes what the model computes")
            return
        if has_pruned:
            self.obstacle = "the policy pruned the prompt while it was computed"
            return
        self._nr_plain = store.committed_length()
        is_due = not self._in_call or (
            store.batch.is_lossy and self._nr_checked < self._prompt_columns
        )
        if store.batch.trims_windows:
            windows = [shape.window for shape in store.geometry.layers if shape.window]
            is_due |= any(self._nr_plain - self._nr_checked + PAGE_TOKENS >= x for x in windows)
        if is_due:
            self._publish(store)

    def set_hint(self, store: "Store", hint: str | None) -> None:
        """It applies to what the rows have published, too."""
        self.hint = hint
        self._forget_beyond(store.committed_length())
        if hint:
            self._offer_checked(store)

    def invalidate(self, has_longrope: bool) -> None:
        identities = {self._snapshot.identity} if self._snapshot else set()
        try:
            identities.add(take_snapshot(self._model, self._memo).identity)
        except UnsureError as cause:
            if not identities:
                raise InvalidArgumentError(f"the model has no namespace: {cause}") from None
        with self._pager._store.held():
            for identity in identities:
                for long_rope in (False, True) if has_longrope else (False,):
                    with self._namespace(identity, long_rope) as space:
                        check(lib.kvp_namespace_invalidate(space))
        self._nr_plain = self._nr_checked = 0

    def _look(self) -> None:
        try:
            self._latest = take_snapshot(self._model, self._memo)
        except UnsureError as cause:
            self._latest = None
            self._give_up(str(cause))
        if self._latest != self._snapshot:
            self._nr_plain = min(self._nr_plain, self._nr_checked)
            if self._latest and self._snapshot and self._latest.identity == self._snapshot.identity:
                self._snapshot = self._latest

    def _give_up(self, cause: str) -> None:
        if cause not in self._reported:
            self._reported.add(cause)
            _logger.warning("prefixes are not reused: %s", cause)
        self.obstacle = cause

    def _forget_beyond(self, nr_columns: int) -> None:
        self._nr_plain = min(self._nr_plain, nr_columns)
        self._nr_checked = min(self._nr_checked, nr_columns)
        if nr_columns < self._nr_matched:
            self._nr_matched = 0

    def _bind(self, store: "Store", long_rope: bool) -> None:
        self._snapshot = None
        if not self._latest:
            return
        # Without room for so little, the step will say so itself.
        with (
            contextlib.suppress(BudgetError),
            self._namespace(self._latest.identity, long_rope) as space,
        ):
            for seq in store.batch.seqs:
                check(lib.kvp_seq_set_namespace(seq, space))
            self._snapshot = self._latest

    def _takes_plain_inputs(
        self, inputs: Mapping[str, Any], start: int, device: torch.device
    ) -> bool:
        cause = _unusual_input(inputs, start, device)
        if cause:
            self._give_up(cause)
        return not cause

    def _publish(self, store: "Store") -> None:
        self._forget_beyond(store.committed_length())
        if not self._nr_plain or (
            self._nr_plain == self._nr_checked and not self._pager.has_daemon
        ):
            return
        plain = plain_columns(store.history.prefix(self._nr_plain), store.geometry)
        counts, earlier = plain.sum(1), plain[:, : self._nr_checked].sum(1)
        # A match that ends inside a page found all of that page.
        earlier = earlier.maximum(plain[:, : self._nr_matched].sum(1) + PAGE_TOKENS - 1)
        if not (counts // PAGE_TOKENS > earlier // PAGE_TOKENS).any():
            if self._pager.has_daemon:
                # It may have lost what was matched in memory, or published before.
                self._offer_checked(store)
            return
        expected = self._snapshot
        self._look()
        if self._latest != expected:
            self._latest = None
            self._give_up("the model changed while it was running")
            return
        self._nr_checked = self._nr_plain
        if not self._offer(store, counts.tolist()) and store.batch.is_lossy:
            # The policy has compressed every row, so further columns are not worth a snapshot.
            self._nr_plain = self._nr_checked = 0

    def _offer_checked(self, store: "Store") -> None:
        if self._nr_checked:
            plain = plain_columns(store.history.prefix(self._nr_checked), store.geometry)
            self._offer(store, plain.sum(1).tolist())

    def _offer(self, store: "Store", counts: list[int]) -> bool:
        """Publishes each row's first tokens. Says whether any row got all its whole pages in."""
        done, is_whole = ctypes.c_uint32(), False
        with self._pager._store.held_if_possible():
            for seq, count in zip(store.batch.seqs, counts, strict=True):
                try:
                    check(lib.kvp_seq_publish(seq, count, c_hint(self.hint), done))
                    is_whole |= done.value + PAGE_TOKENS > count
                except PagerError as error:
                    _logger.warning("a prefix was not published: %s", error)
        return is_whole

    @contextlib.contextmanager
    def _namespace(self, identity: Identity, long_rope: bool) -> Iterator[ctypes.c_void_p]:
        desc = _abi.NamespaceDesc(
            weights=c_bytes("weights", identity.weights),
            adapter=c_bytes("adapter", identity.adapter),
            layout=c_bytes("layout", "transformers" + ", long RoPE" * long_rope),
            tenant=self._tenant,
            salt=self._salt,
        )
        space = ctypes.c_void_p()
        try:
            check(lib.kvp_namespace_open(self._pager._handle, desc, space))
            yield space
        finally:
            lib.kvp_namespace_close(space)


def _unusual_input(inputs: Mapping[str, Any], start: int, device: torch.device) -> str | None:
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    for name, value in inputs.items():
        is_absent = value is None or (isinstance(value, Mapping | list | tuple) and not value)
        if not is_absent and (
            name not in _HARMLESS_INPUTS or name.endswith(("type_ids", "embeds"))
        ):
            return f"the model was given {name}"
    positions, columns = inputs.get("position_ids"), inputs.get("cache_position")
    if positions is not None and positions.ndim == 3 and (positions != positions[:1]).any():
        return "position_ids differ between their axes"
    if columns is not None and columns.tolist() != list(range(start, start + len(columns))):
        return "cache_position does not count the columns"
    return None
