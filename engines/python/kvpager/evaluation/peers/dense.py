"""Runs a passage through one of transformers' own caches."""

import torch
from transformers import Cache

from ...errors import UnsupportedError
from ...transformers._probe import cache_argument
from ..engine import Engine
from ..outcome import Tally
from ..replay import Recording


def fill(engine: Engine, recording: Recording, cache: Cache) -> None:
    """Gives the cache the recorded prompt, as a prefill would."""
    if any(shape.window or shape.shares_back for shape in engine.geometry.layers):
        raise UnsupportedError("peers need a model whose layers all have full attention")
    for layer, (keys, values) in zip(engine.geometry.sources, recording.states(), strict=True):
        cache.update(keys, values, layer)


def feed(engine: Engine, cache: Cache, tally: Tally, start: int, stop: int) -> None:
    """Feeds a part of the stream in one pass. The cache must not change what it holds meanwhile."""
    passage = tally.passage
    ids = torch.tensor([passage.stream[start:stop]])
    logits = engine.model(ids, **{cache_argument(engine.model): cache}, use_cache=True).logits
    for at in passage.stops:
        if start < at <= stop:
            tally.add_logits(logits[0, at - 1 - start])


def dense_bytes(engine: Engine, nr_tokens: int) -> int:
    return 2 * engine.geometry.token_elements * nr_tokens
