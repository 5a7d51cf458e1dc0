"""The native sequences behind the rows of one batch."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from . import _abi
from ._abi import check, lib
from ._lifetime import Gate
from .errors import ClosedError, PagerError, from_projections
from .pager import Pager
from .policy import PolicyTraits, policy_traits


@dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of a key's first channels, and how channels pair up."""

    frequencies: tuple[float, ...]
    interleaved: bool


@dataclass(frozen=True)
class LayerShape:
    """As `struct kvp_layer_desc`."""

    nr_q_heads: int
    nr_kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    shares_back: int = 0
    rope: Rope | None = None

    def describe(self) -> _abi.LayerDesc:
        desc = _abi.LayerDesc(**{name: x for name, x in vars(self).items() if name != "rope"})
        if self.rope:
            desc.nr_rope_pairs = len(self.rope.frequencies)
            desc.rope_frequencies = (ctypes.c_float * desc.nr_rope_pairs)(*self.rope.frequencies)
            desc.rope_interleaved = self.rope.interleaved
        return desc


@dataclass
class _Model:
    """A native model, which lives as long as a batch or any of its forks."""

    pager: Pager
    owns_pager: bool
    flags: int
    handle: ctypes.c_void_p = field(default_factory=ctypes.c_void_p)
    # An entry for each batch beyond the first. Whoever finds it empty is the last.
    forks: list[None] = field(default_factory=list)


def _release(model: _Model, owned: list[ctypes.c_void_p]) -> None:
    # A closed pager has freed all of this itself.
    with contextlib.suppress(ClosedError), model.pager._gate:
        while owned:
            lib.kvp_seq_free(owned.pop())
        try:
            model.forks.pop()
        except IndexError:
            lib.kvp_model_free(model.handle)
            if model.owns_pager:
                model.pager.close()


class Batch:
    """One sequence per row. Call its methods, one thread at a time, inside `with batch.use()`."""

    def __init__(self, model: _Model, policy: str) -> None:
        self.seqs: list[int] = []
        self.policy = policy
        traits = policy_traits(policy)
        self.is_lossy = PolicyTraits.LOSSY in traits
        self.reads_token_ids = PolicyTraits.NEEDS_CLASSES in traits
        self.projects = PolicyTraits.PROJECTS in traits
        self.prunes = PolicyTraits.PRUNES in traits
        self.pager = model.pager
        self._model = model
        # Every sequence that was made, listed before it exists, so that no interrupt loses one.
        self._owned: list[ctypes.c_void_p] = []
        self._gate = Gate(self, "cache", partial(_release, model, self._owned))

    @classmethod
    def create(
        cls,
        pager: Pager,
        layers: Sequence[LayerShape],
        dtype: int,
        *,
        policy: str = "exact",
        flags: int = 0,
        token_classes: bytes = b"",
        weights_id: str | None = None,
        owns_pager: bool = False,
    ) -> "Batch":
        """An empty batch. If it `owns_pager`, the last of its forks to close closes that too."""
        descs = (_abi.LayerDesc * len(layers))(*(layer.describe() for layer in layers))
        desc = _abi.ModelDesc(dtype=dtype, nr_layers=len(layers), layers=descs)
        desc.token_classes, desc.nr_token_classes = token_classes or None, len(token_classes)
        desc.weights_id = _abi.c_string(weights_id) if weights_id else None
        model = _Model(pager, owns_pager, flags)
        with pager._gate:
            check(lib.kvp_model_create(pager._handle, desc, model.handle))
        return cls(model, policy)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        with self._gate, self.pager._gate:
            yield

    @property
    def closed(self) -> bool:
        return self._gate.closed or self.pager.closed

    @property
    def trims_windows(self) -> bool:
        return bool(self._model.flags & _abi.SEQ_TRIM_WINDOWS)

    def close(self) -> None:
        self._gate.close()

    def sibling(self, policy: str) -> "Batch":
        """An empty batch of the same native model."""
        child = Batch(self._model, policy)
        self._model.forks.append(None)
        return child

    def fork(self) -> "Batch":
        child = self.sibling(self.policy)
        try:
            child.seqs = [child._make(lib.kvp_seq_fork, seq) for seq in self.seqs]
        except BaseException:
            child.close()
            raise
        return child

    def reset(self, nr_rows: int) -> None:
        """Replaces the rows with `nr_rows` empty ones."""
        self.seqs = []
        self._free_unused()
        options = _abi.SeqOptions(flags=self._model.flags, policy=_abi.c_string(self.policy))
        create = lib.kvp_seq_create, self._model.handle, options
        try:
            self.seqs = [self._make(*create) for _ in range(nr_rows)]
        except PagerError as error:
            if self.projects:
                raise from_projections(error) from None
            raise

    def select(self, rows: Sequence[int]) -> None:
        """Makes row i what row `rows[i]` was, forking only the repeats. All or nothing."""
        seqs: list[int] = []
        try:
            for seq in (self.seqs[row] for row in rows):
                seqs.append(self._make(lib.kvp_seq_fork, seq) if seq in seqs else seq)
            self.seqs = seqs
        finally:
            self._free_unused()

    def take(self, other: "Batch") -> None:
        """Moves a sibling's rows below this batch's. They keep their own policy."""
        while other._owned:
            self._owned.append(other._owned.pop())
        self.seqs, other.seqs = self.seqs + other.seqs, []

    def truncate(self, lengths: Sequence[int]) -> None:
        """Keeps each row's first tokens. All or nothing."""
        seqs = self.seqs
        try:
            # A row that has lost tokens may refuse after others have been cut, so cut forks.
            if len(seqs) > 1 and (self.is_lossy or self.trims_windows):
                seqs = [self._make(lib.kvp_seq_fork, seq) for seq in seqs]
            for seq, length in zip(seqs, lengths, strict=True):
                check(lib.kvp_seq_truncate(seq, length))
            self.seqs = seqs
        finally:
            self._free_unused()

    def roll_back(self, lengths: Sequence[int]) -> None:
        """Takes a step back, whether a row has yet to begin it, is in it or has committed it."""
        for seq, length in zip(self.seqs, lengths, strict=True):
            check(lib.kvp_step_abort(seq))
            if seq_stats(seq).nr_tokens > length:
                check(lib.kvp_seq_truncate(seq, length))

    def set_stream(self, stream: int) -> None:
        """Orders the rows' use of device tensors on a cudaStream_t."""
        for seq in self.seqs:
            check(lib.kvp_seq_set_stream(seq, stream))

    def expect_prompt(self, ends: Sequence[int]) -> None:
        """Says at how many tokens each row's prompt ends. A row that has them expects none."""
        for seq, end in zip(self.seqs, ends, strict=True):
            check(lib.kvp_seq_expect_prompt(seq, end if end > seq_stats(seq).nr_tokens else 0))

    def compress(self) -> None:
        """Lets the policy act on the committed steps. A failure is counted, and tried again."""
        for seq in self.seqs:
            lib.kvp_seq_compress(seq)

    def total(self, *fields: str) -> dict[str, int]:
        """Fields of `struct kvp_seq_stats`, summed over the rows."""
        stats = [seq_stats(seq) for seq in self.seqs]
        return {name: sum(getattr(row, name) for row in stats) for name in fields}

    def projection_bytes(self) -> int:
        """Of the projections that the rows share."""
        return max((seq_stats(seq).projection_bytes for seq in self.seqs), default=0)

    def _make(self, function: Callable[..., int], *arguments: object) -> int:
        seq = ctypes.c_void_p()
        self._owned.append(seq)
        check(function(*arguments, seq))
        return seq.value or 0

    def _free_unused(self) -> None:
        used = set(self.seqs)
        for index in reversed(range(len(self._owned))):
            if self._owned[index].value not in used:
                lib.kvp_seq_free(self._owned.pop(index))


def seq_stats(seq: int) -> _abi.SeqStats:
    stats = _abi.SeqStats()
    check(lib.kvp_seq_stats(seq, stats))
    return stats
