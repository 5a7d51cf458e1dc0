"""Reads back what one KV head holds."""

import ctypes
import operator
from dataclasses import dataclass

import torch

from .. import _abi
from .._abi import check, lib
from .._torch import HOST
from ..errors import InvalidArgumentError
from ._store import Store

_TIERS = {_abi.TIER_DEVICE: "device", _abi.TIER_RAM: "ram", _abi.TIER_DISK: "disk"}


@dataclass(frozen=True, eq=False)
class KeptTokens:
    """The tokens of one KV head, by rising position. Each field has one entry per token.

    The tensors are on the CPU, wherever the model is.
    """

    positions: torch.Tensor
    """Counted in the row's tokens, without pads."""
    shifts: torch.Tensor
    """Under positions by cache rank, the key counts as this much later."""
    key_bits: torch.Tensor
    value_bits: torch.Tensor
    tiers: tuple[str, ...]
    """"device", "ram" or "disk"."""
    archived: torch.Tensor
    """Under recall: whether the token is in the archive alone,"""
    skipped: torch.Tensor
    """and whether the latest query left its page unread. Its value may then be the mean."""
    latent: torch.Tensor
    """Whether it is expanded from a latent page. The bits are then the latent's."""
    scores: torch.Tensor
    """The policy's, before any pooling; 0 if it has none."""
    keys: torch.Tensor | None
    """[token, dim] in float32, as attention sees them: decoded, and shifted."""
    values: torch.Tensor | None

    def __len__(self) -> int:
        return len(self.positions)


def read_kept(store: Store, layer: int, head: int, row: int, with_states: bool) -> KeptTokens:
    layer = _index("layer", layer, len(store.geometry.layers))
    shape = store.geometry.layers[layer]
    head = _index("head", head, shape.nr_kv_heads)
    if not store.committed_length():
        raise InvalidArgumentError("the cache is empty")
    seq = store.batch.seqs[_index("row", row, len(store.batch.seqs))]

    capacity, count = store.committed_length(), ctypes.c_uint32()
    array = (_abi.KeptToken * capacity)()
    states = [
        torch.empty(capacity, dim, dtype=torch.float32, device=HOST) if with_states else None
        for dim in (shape.key_dim, shape.value_dim)
    ]
    addresses = [None if x is None else x.data_ptr() for x in states]
    check(lib.kvp_seq_read_head(seq, layer, head, capacity, array, *addresses, count))
    tokens = array[: count.value]
    keys, values = (None if x is None else x[: count.value].clone() for x in states)

    def column(name: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor([getattr(token, name) for token in tokens], dtype=dtype, device=HOST)

    return KeptTokens(
        positions=column("position"),
        shifts=column("shift"),
        key_bits=column("key_bits"),
        value_bits=column("value_bits"),
        tiers=tuple(_TIERS[token.tier] for token in tokens),
        archived=column("flags") & _abi.KEPT_ARCHIVED != 0,
        skipped=column("flags") & _abi.KEPT_SKIPPED != 0,
        latent=column("flags") & _abi.KEPT_LATENT != 0,
        scores=column("score", torch.float32),
        keys=keys,
        values=values,
    )


def _index(name: str, index: int, count: int) -> int:
    if not hasattr(index, "__index__") or not -count <= index < count:
        raise InvalidArgumentError(f"{name} must be from 0 to {count - 1}, not {index!r}")
    return operator.index(index) % count
