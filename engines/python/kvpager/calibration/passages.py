"""Cuts a text into passages to train on, and others that are held out."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..evaluation.passages import encode, text_start

_log = logging.getLogger(__name__)

_PASSAGE_TOKENS = 1024
# A shorter passage is repeated up to this length, or no token of it would be folded.
_LEAST_TOKENS = 128
# One part in so many is held out, at the end of the text.
_HELD_OUT_PARTS = 5
# One training passage in so many says its first half twice. Prose seldom makes a model copy from
# far back, and the channels that do so would otherwise be dropped.
_COPY_PERIOD = 4
# A corpus is thinned to this many pieces before it is tokenized.
_NR_PIECES = 256
_PIECE_CHARACTERS = 16384


@dataclass(frozen=True)
class Passages:
    ids: list[torch.Tensor]
    # Without those that only lengthen a short passage.
    nr_tokens: int


def tokenize(tokenizer: Any, text: str, nr_tokens: int) -> tuple[list[int], list[int]]:
    """The tokens with which the model's inputs begin, and plenty of the text's."""
    length = max(_PIECE_CHARACTERS, nr_tokens // 4)
    if (stride := len(text) // _NR_PIECES) > length:
        text = "\n".join(text[i * stride : i * stride + length] for i in range(_NR_PIECES))
    return text_start(tokenizer), encode(tokenizer, text)


def split(
    start: list[int], ids: list[int], nr_tokens: int, context: int | None
) -> tuple[Passages, Passages]:
    """Up to `nr_tokens` for training, and fewer that are held out. They share no position."""
    if len(ids) < 2:
        raise InvalidArgumentError(
            f"the text gives {len(ids)} of the 2 tokens needed to train on one and hold one out"
        )
    length = min(_PASSAGE_TOKENS, context or _PASSAGE_TOKENS) - len(start)
    border = len(ids) - max(len(ids) // _HELD_OUT_PARTS, 1)
    if border < nr_tokens:
        _log.warning(
            f"the text has only {border} tokens to train on, of the {nr_tokens} wanted; "
            "a longer one gives better projections"
        )
    return (
        _with_copies(_spread(start, ids[:border], nr_tokens, length), len(start)),
        _spread(start, ids[border:], math.ceil(nr_tokens / (_HELD_OUT_PARTS - 1)), length),
    )


def _spread(start: list[int], ids: list[int], nr_tokens: int, longest: int) -> Passages:
    """Passages of one length, each from the middle of an equal part of `ids`."""
    nr_tokens = min(nr_tokens, len(ids))
    nr_passages = math.ceil(nr_tokens / longest)
    length, stride = nr_tokens // nr_passages, len(ids) // nr_passages
    padded = max(length, min(_LEAST_TOKENS, longest))
    passages = []
    for index in range(nr_passages):
        first = index * stride + (stride - length) // 2
        repeated = ids[first : first + length] * math.ceil(padded / length)
        passages.append(torch.tensor(start + repeated[:padded]))
    return Passages(passages, length * nr_passages)


def _with_copies(passages: Passages, nr_start: int) -> Passages:
    for ids in passages.ids[_COPY_PERIOD - 1 :: _COPY_PERIOD]:
        half = (len(ids) - nr_start) // 2
        ids[len(ids) - half :] = ids[nr_start : nr_start + half]
    return passages
