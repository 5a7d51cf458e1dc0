"""What each column of a batch holds, pads included, which the pager never sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._abi import TOKEN_UNKNOWN
from .._torch import HOST
from ..errors import InvalidArgumentError

TOKEN, POSITION, TYPE = range(3)
_PAD = -2


@dataclass(frozen=True, eq=False)
class History:
    """It is replaced and never changed, so forks share it."""

    # int32 [row, column, field]: all that shaped the column's keys and values, so equal prefixes
    # have equal KV, unless a token is unknown. On the model's device: a step need not read it.
    fields: torch.Tensor
    # bool [row, column], on the host: true where the column is a token and not a pad.
    stored: torch.Tensor

    @classmethod
    def empty(cls, nr_rows: int = 0) -> "History":
        fields = torch.empty(nr_rows, 0, 3, dtype=torch.int32, device=HOST)
        return cls(fields, torch.empty(nr_rows, 0, dtype=torch.bool, device=HOST))

    def __len__(self) -> int:
        return self.stored.shape[0]

    @property
    def nr_columns(self) -> int:
        return self.stored.shape[1]

    def lengths(self) -> list[int]:
        return self.stored.sum(1).tolist()

    def select(self, rows: Sequence[int]) -> "History":
        return History(self.fields[list(rows)], self.stored[list(rows)])

    def prefix(self, nr_columns: int) -> "History":
        return History(self.fields[:, :nr_columns], self.stored[:, :nr_columns])

    def join(self, other: "History", axis: int) -> "History":
        if not self.stored.shape[axis]:
            return other
        fields = torch.cat([self.fields, other.fields], axis)
        return History(fields, torch.cat([self.stored, other.stored], axis))


def positions(
    inputs: Mapping[str, Any], start: int, nr_columns: int, device: torch.device = HOST
) -> torch.Tensor:
    """Those in `inputs`, wherever they are, or else the default ones, on `device`."""
    given: torch.Tensor | None = inputs.get("position_ids")
    if given is None:
        return torch.arange(start, start + nr_columns, device=device)
    # Multimodal RoPE has several axes, which are equal for text.
    return given[0] if given.ndim == 3 else given


def read_padding(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """The attention mask as bool on the host, which must know how many tokens each row gains."""
    mask: torch.Tensor | None = inputs.get("attention_mask")
    return None if mask is None else (mask != 0).cpu()


def describe(
    inputs: Mapping[str, Any], padding: torch.Tensor | None, start: int, device: torch.device
) -> History:
    """The history of a forward pass's new columns, the first of which is column `start`."""
    ids, embeds = inputs.get("input_ids"), inputs.get("inputs_embeds")
    source = ids if embeds is None else embeds
    if source is None or source.ndim != (2 if embeds is None else 3) or 0 in source.shape:
        raise InvalidArgumentError(
            "a forward pass needs input_ids [batch, tokens] or inputs_embeds "
            "[batch, tokens, hidden], with at least one token"
        )
    nr_rows, nr_columns = source.shape[:2]
    new = torch.full((nr_rows, nr_columns, 3), TOKEN_UNKNOWN, dtype=torch.int32, device=device)
    if embeds is None:
        new[..., TOKEN] = source
    new[..., POSITION] = positions(inputs, start, nr_columns, device)
    if (types := inputs.get("token_type_ids")) is not None:
        new[..., TYPE] = types[:, -nr_columns:]
    if padding is None:
        return History(new, torch.ones(nr_rows, nr_columns, dtype=torch.bool, device=HOST))
    if padding.shape != (nr_rows, start + nr_columns):
        raise InvalidArgumentError(
            f"attention_mask has shape {list(padding.shape)}, but must cover {start} cached and "
            f"{nr_columns} new columns in each of {nr_rows} rows"
        )
    stored = padding[:, start:]
    if not stored.all():
        mask = stored if device == HOST else inputs["attention_mask"][:, start:].to(device)
        new.masked_fill_(mask[..., None] == 0, _PAD)
    return History(new, stored)


def check_padding(history: History, padding: torch.Tensor | None) -> None:
    """Raises unless `padding` shows the cached columns as they were when they were cached."""
    kept = history.stored
    if not (kept.all() if padding is None else torch.equal(padding[:, : kept.shape[1]], kept)):
        raise InvalidArgumentError(
            "attention_mask must mark exactly the cached pads: they were not stored, and a "
            "stored token cannot be hidden later"
        )


def check_positions(inputs: Mapping[str, Any], history: History, start: int) -> None:
    """Raises unless the tokens from column `start` on are at their places in their sequences."""
    stored = history.stored[:, start:]
    ranks = history.stored[:, :start].sum(1, keepdim=True) + stored.cumsum(1) - 1
    given = inputs.get("position_ids")
    given = positions(inputs, start, stored.shape[1]) if given is None else given.cpu()
    if ((given != ranks) & stored).any():
        raise InvalidArgumentError(
            "the policy takes RoPE off each key by the token's place in its row, so position_ids "
            "must count each row's tokens from 0, without its pads. For a padded batch, pass "
            "position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0), cut to the new columns"
        )


def best_matches(history: torch.Tensor, prompt: torch.Tensor) -> tuple[list[int], int]:
    """From fields: the cached row that best begins each prompt, and the columns that all match."""
    width = min(history.shape[1], prompt.shape[1])
    rows, common = [], width
    for row in prompt[:, :width]:
        same = (history[:, :width] == row).all(-1) & (row[:, TOKEN] != TOKEN_UNKNOWN)
        length, best = same.cumprod(1).sum(1).max(0)
        rows.append(int(best))
        common = min(common, int(length))
    return rows, common
