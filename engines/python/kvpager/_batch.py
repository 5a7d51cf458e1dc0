"""The native sequences behind the rows of one batch."""

import contextlib
import ctypes
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from . import _abi
from ._abi import check, lib
from ._lifetime import Gate
from .errors import ClosedError
from .pager import Pager


@dataclass(frozen=True)
class LayerShape:
    """As `struct kvp_layer_desc`."""

    nr_q_heads: int
    nr_kv_heads: int
    key_dim: int
    value_dim: int
    window: int = 0
    shares_back: int = 0


@dataclass
class _Model:
    """A native model, which lives as long as a batch or any of its forks."""

    pager: Pager
    owns_pager: bool
    options: _abi.SeqOptions
    handle: ctypes.c_void_p = field(default_factory=ctypes.c_void_p)
    # An entry for each batch beyond the first. Whoever finds it empty is the last.
    forks: list[None] = field(default_factory=list)


def _release(model: _Model, seqs: list[int]) -> None:
    # A closed pager has freed all of this itself.
    with contextlib.suppress(ClosedError), model.pager._gate:
        while seqs:
            lib.kvp_seq_free(seqs.pop())
        try:
            model.forks.pop()
        except IndexError:
            lib.kvp_model_free(model.handle)
            if model.owns_pager:
                model.pager.close()


class Batch:
    """One sequence per row. Call its methods, one thread at a time, inside `with batch.use()`."""

    def __init__(self, model: _Model) -> None:
        self.seqs: list[int] = []
        self.pager = model.pager
        self._model = model
        self._gate = Gate(self, "cache", partial(_release, model, self.seqs))

    @classmethod
    def create(
        cls,
        pager: Pager,
        layers: Sequence[LayerShape],
        dtype: int,
        *,
        policy: str = "exact",
        flags: int = 0,
        owns_pager: bool = False,
    ) -> "Batch":
        """An empty batch. If it `owns_pager`, the last of its forks to close closes that too."""
        descs = (_abi.LayerDesc * len(layers))(*(_abi.LayerDesc(**asdict(x)) for x in layers))
        desc = _abi.ModelDesc(dtype=dtype, nr_layers=len(layers), layers=descs)
        model = _Model(pager, owns_pager, _abi.SeqOptions(flags=flags, policy=policy.encode()))
        with pager._gate:
            check(lib.kvp_model_create(pager._handle, desc, model.handle))
        return cls(model)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        with self._gate, self.pager._gate:
            yield

    @property
    def closed(self) -> bool:
        return self._gate.closed or self.pager.closed

    def close(self) -> None:
        self._gate.close()

    def fork(self) -> "Batch":
        self._model.forks.append(None)
        child = Batch(self._model)
        try:
            child.seqs.extend(_fork_all(self.seqs))
        except BaseException:
            child.close()
            raise
        return child

    def reset(self, nr_rows: int) -> None:
        """Replaces the rows with `nr_rows` empty ones."""
        self._replace([])
        for _ in range(nr_rows):
            seq = ctypes.c_void_p()
            check(lib.kvp_seq_create(self._model.handle, self._model.options, seq))
            self.seqs.append(seq.value or 0)

    def select(self, rows: Sequence[int]) -> None:
        """Makes row i what row `rows[i]` was, forking only the repeats. All or nothing."""
        first_use = {row: i for i, row in reversed(list(enumerate(rows)))}
        repeats = [i for i, row in enumerate(rows) if first_use[row] != i]
        seqs = [self.seqs[row] for row in rows]
        for i, seq in zip(repeats, _fork_all([seqs[i] for i in repeats]), strict=True):
            seqs[i] = seq
        self._replace(seqs)

    def truncate(self, lengths: Sequence[int]) -> None:
        """Keeps each row's first tokens. All or nothing."""
        # A row with trimmed windows may refuse after others have been cut, so cut forks.
        may_refuse = len(self.seqs) > 1 and self._model.options.flags & _abi.SEQ_TRIM_WINDOWS
        seqs = _fork_all(self.seqs) if may_refuse else list(self.seqs)
        try:
            for seq, length in zip(seqs, lengths, strict=True):
                check(lib.kvp_seq_truncate(seq, length))
        except BaseException:
            _free_all(set(seqs) - set(self.seqs))
            raise
        self._replace(seqs)

    def roll_back(self, lengths: Sequence[int]) -> None:
        """Takes a step back, whether a row has yet to begin it, is in it or has committed it."""
        for seq, length in zip(self.seqs, lengths, strict=True):
            check(lib.kvp_step_abort(seq))
            if _stats(seq).nr_tokens > length:
                check(lib.kvp_seq_truncate(seq, length))

    def total(self, *fields: str) -> dict[str, int]:
        """Fields of `struct kvp_seq_stats`, summed over the rows."""
        stats = [_stats(seq) for seq in self.seqs]
        return {name: sum(getattr(row, name) for row in stats) for name in fields}

    def _replace(self, seqs: list[int]) -> None:
        # In this order an interrupt can leak a sequence, but never leave a freed one listed.
        unused = set(self.seqs) - set(seqs)
        self.seqs[:] = seqs
        _free_all(unused)


def _stats(seq: int) -> _abi.SeqStats:
    stats = _abi.SeqStats()
    check(lib.kvp_seq_stats(seq, stats))
    return stats


def _free_all(seqs: Iterable[int]) -> None:
    for seq in seqs:
        lib.kvp_seq_free(seq)


def _fork_all(seqs: Sequence[int]) -> list[int]:
    forks: list[int] = []
    try:
        for seq in seqs:
            fork = ctypes.c_void_p()
            check(lib.kvp_seq_fork(seq, fork))
            forks.append(fork.value or 0)
    except BaseException:
        _free_all(forks)
        raise
    return forks
