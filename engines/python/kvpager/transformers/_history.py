"""What each column of a batch holds, pads included, which the pager never sees.

A history is an int32 tensor [row, column, field]. Its fields are all that shaped the column's
keys and values, so equal prefixes have equal KV, unless a token is unknown. A history is
replaced and never changed, so forks share it.
"""

from collections.abc import Mapping
from typing import Any

import torch

from .._abi import TOKEN_UNKNOWN
from ..errors import InvalidArgumentError

TOKEN, POSITION, TYPE = range(3)
_PAD = -2


def empty(nr_rows: int = 0) -> torch.Tensor:
    return torch.empty(nr_rows, 0, 3, dtype=torch.int32)


def stored(history: torch.Tensor) -> torch.Tensor:
    """[row, column]: true where the column is a token and not a pad."""
    return history[..., TOKEN] != _PAD


def lengths(history: torch.Tensor) -> list[int]:
    return stored(history).sum(1).tolist()


def positions(inputs: Mapping[str, Any], start: int, nr_columns: int) -> torch.Tensor:
    given: torch.Tensor | None = inputs.get("position_ids")
    if given is None:
        return torch.arange(start, start + nr_columns)
    # Multimodal RoPE has several axes, which are equal for text.
    return given[0] if given.ndim == 3 else given


def describe(inputs: Mapping[str, Any], start: int) -> torch.Tensor:
    """The history of a forward pass's new columns, the first of which is column `start`."""
    ids, embeds = inputs.get("input_ids"), inputs.get("inputs_embeds")
    source = ids if embeds is None else embeds
    if source is None or source.ndim != (2 if embeds is None else 3) or 0 in source.shape:
        raise InvalidArgumentError(
            "a forward pass needs input_ids [batch, tokens] or inputs_embeds "
            "[batch, tokens, hidden], with at least one token"
        )
    nr_rows, nr_columns = source.shape[:2]
    new = torch.full((nr_rows, nr_columns, 3), TOKEN_UNKNOWN, dtype=torch.int32)
    if embeds is None:
        new[..., TOKEN] = source
    new[..., POSITION] = positions(inputs, start, nr_columns)
    if (types := inputs.get("token_type_ids")) is not None:
        new[..., TYPE] = types[:, -nr_columns:]
    if (mask := inputs.get("attention_mask")) is not None:
        if mask.shape != (nr_rows, start + nr_columns):
            raise InvalidArgumentError(
                f"attention_mask has shape {list(mask.shape)}, but must cover {start} cached and "
                f"{nr_columns} new columns in each of {nr_rows} rows"
            )
        new.masked_fill_(mask[:, start:, None] == 0, _PAD)
    return new


def check_padding(history: torch.Tensor, mask: torch.Tensor | None) -> None:
    """Raises unless `mask` shows the cached columns as they were when they were cached."""
    kept = stored(history)
    if not (kept.all() if mask is None else torch.equal(mask[:, : kept.shape[1]] != 0, kept)):
        raise InvalidArgumentError(
            "attention_mask must mark exactly the cached pads: they were not stored, and a "
            "stored token cannot be hidden later"
        )


def best_matches(history: torch.Tensor, prompt: torch.Tensor) -> tuple[list[int], int]:
    """The cached row that best begins each row of `prompt`, and the columns that all match."""
    width = min(history.shape[1], prompt.shape[1])
    rows, common = [], width
    for row in prompt[:, :width]:
        same = (history[:, :width] == row).all(-1) & (row[:, TOKEN] != TOKEN_UNKNOWN)
        length, best = same.cumprod(1).sum(1).max(0)
        rows.append(int(best))
        common = min(common, int(length))
    return rows, common
