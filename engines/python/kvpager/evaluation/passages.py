"""Cuts a text into test cases: a prompt, its true continuation, and turns that ask for recall.

Sentences such as "The Harper key is 9f3a..." are written over each prompt's earlier part. After
the continuation, each turn gives the beginning of one, and the model must copy the rest. What is
fed never depends on the model's answers, so every cache sees the same tokens. Keys are
hexadecimal because small models copy that reliably, and neither prose nor random words.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidArgumentError

_FRAME = ("\n\nThe", " key is ", ".\n\n")
# Keys lie in this first part of the prompt, out of any recent window's reach.
_FAR_SHARE = 0.7
_MIN_NAMES = 256


@dataclass(frozen=True)
class Task:
    """Lengths, in tokens, that all passages of a run share."""

    context: int
    continuation: int
    turns: int
    cue: int
    answer: int


@dataclass(frozen=True)
class Passage:
    source: str
    task: Task
    prompt: tuple[int, ...]
    # What follows the prompt.
    stream: tuple[int, ...]
    # A step feeds the stream up to its stop, and is asked for the token there. The first
    # `task.continuation` stops score the continuation, and the rest score the answers.
    stops: tuple[int, ...]


class Cutter:
    def __init__(self, tokenizer: Any, task: Task, seed: int) -> None:
        self._tokenizer, self._task, self._seed = tokenizer, task, seed
        self._before, self._between, self._end = map(self._encode, _FRAME)
        self._start = text_start(tokenizer)
        self._names = _names(tokenizer) if task.turns else []
        if task.turns:
            self._check_room()

    def cut(self, texts: Sequence[tuple[str, str]], count: int) -> list[Passage]:
        """Passages from (name, text) in turn. A larger count only adds to a text's passages."""
        passages = []
        for index, (name, text) in enumerate(texts):
            passages += self._cut_one(name, text, len(range(index, count, len(texts))))
        return passages

    def _cut_one(self, name: str, text: str, count: int) -> list[Passage]:
        ids = self._encode(text)
        length = self._task.context - len(self._start) + self._task.continuation + 1
        starts = list(range(0, len(ids) - length + 1, length))
        if len(starts) < count:
            raise InvalidArgumentError(
                f"{name} has {len(ids)} tokens, enough for {len(starts)} passages of {length} "
                f"but not for {count}: add a --text, or lower --passages or --context"
            )
        random.Random(self._seed).shuffle(starts)
        return [self._passage(name, self._start + ids[at : at + length]) for at in starts[:count]]

    def _passage(self, name: str, ids: list[int]) -> Passage:
        task, draw = self._task, random.Random(f"{self._seed} {ids}")
        prompt, stream = ids[: task.context], ids[task.context :]
        stops = list(range(1, len(stream)))
        phrases = [self._phrase(draw) for _ in range(task.turns)]
        for index, phrase in enumerate(phrases):
            planted, slot = phrase + self._end, self._slot_tokens()
            at = index * slot + slot // 4 + draw.randint(0, slot - slot // 4 - len(planted))
            prompt[at : at + len(planted)] = planted
        draw.shuffle(phrases)
        for phrase in phrases:
            stream += phrase
            stops += range(len(stream) - task.answer, len(stream))
        return Passage(name, task, tuple(prompt), tuple(stream), tuple(stops))

    def _phrase(self, draw: random.Random) -> list[int]:
        """A sentence up to the end of its key. All have the same number of tokens."""
        length = self._task.cue + self._task.answer
        key: list[int] = []
        while len(key) < length:
            key += self._encode(f"{draw.getrandbits(256):064x}") or [draw.choice(self._names)]
        return [*self._before, draw.choice(self._names), *self._between, *key[:length]]

    def _slot_tokens(self) -> int:
        return int(self._task.context * _FAR_SHARE) // self._task.turns

    def _check_room(self) -> None:
        task, slot = self._task, self._slot_tokens()
        length = len(self._phrase(random.Random(0)) + self._end)
        if slot - slot // 4 < length:
            raise InvalidArgumentError(
                f"a context of {task.context} tokens has no room for {task.turns} keys "
                f"of {length}: raise --context, or lower --turns"
            )

    def _encode(self, text: str) -> list[int]:
        return encode(self._tokenizer, text)


def encode(tokenizer: Any, text: str) -> list[int]:
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return ids


def text_start(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before every text, if it does."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def _names(tokenizer: Any) -> list[int]:
    """Tokens that are whole capitalized words or, where there are few of those, any plain ones."""
    plain = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
    pieces = tokenizer.convert_ids_to_tokens(plain)
    # Byte-level and SentencePiece vocabularies mark the start of a word with these.
    name = re.compile("[\u0120\u2581][A-Z][a-z]{4,}")
    names = [token for token, text in zip(plain, pieces, strict=True) if name.fullmatch(text or "")]
    return names if len(names) >= _MIN_NAMES else plain
