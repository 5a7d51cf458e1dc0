"""Measures how a model's keys turn with their position, for policies that shift cached keys.

A few tokens are each run at a ladder of positions, with attention giving zeros. Position then
reaches a key through RoPE alone, and the angle between two rungs gives each pair's frequency.
"""

import contextlib
import math
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from .._batch import LayerShape, Rope
from .._torch import HOST
from ._probe import Geometry, Watcher, watch
from ._support import RopeLimits

_NR_TOKENS = 4
# Each rung refines the frequency that the one below it gave, well within half a turn.
_RUNG_FACTOR = 8
_FARTHEST = _RUNG_FACTOR**6
# Relative error of a fit. bfloat16 stays under 0.01; a wrong layout gives ten times this.
_TOLERANCE = 0.03

# The rungs, and for each cached layer its keys on the host as [rung, token and head, channel].
_Ladder = tuple[list[int], dict[int, torch.Tensor]]


def with_rope(model: PreTrainedModel, geometry: Geometry) -> tuple[LayerShape, ...]:
    """The layers, with RoPE described where they have it.

    None is described unless turning the keys is all that position does, whatever the length.
    """
    if RopeLimits.of(model) != RopeLimits(longrope=None, dynamic=None):
        return geometry.layers
    positions, keys = _keys_on_longest_ladder(model)
    ropes: dict[int, Rope | None] = {}
    for source, samples in keys.items():
        if (samples - samples[:1]).norm() <= _TOLERANCE * samples.norm():
            ropes[source] = None
        elif rope := _fit(positions, samples):
            ropes[source] = rope
        else:
            return geometry.layers
    return tuple(
        replace(shape, rope=ropes[source])
        for shape, source in zip(geometry.layers, geometry.sources, strict=True)
    )


def _keys_on_longest_ladder(model: PreTrainedModel) -> _Ladder:
    """A model that looks positions up in a table is taken only to the table's end."""
    config = model.config.get_text_config(decoder=True)
    # On a GPU a look-up past the end is no exception to catch: it ruins the CUDA context.
    if model.device == HOST or getattr(config, "rope_parameters", None):
        with contextlib.suppress(IndexError, RuntimeError):
            return _keys_on_ladder(model, _FARTHEST)
    return _keys_on_ladder(model, getattr(config, "max_position_embeddings", 2) - 1)


def _keys_on_ladder(model: PreTrainedModel, farthest: int) -> _Ladder:
    positions = [0, 1]
    while positions[-1] < farthest:
        positions.append(min(positions[-1] * _RUNG_FACTOR, farthest))
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    tokens = torch.arange(1, _NR_TOKENS + 1, device=HOST) * vocabulary // (_NR_TOKENS + 1)
    watcher = Watcher()
    ids = tokens[:, None].repeat(1, len(positions))
    watch(model, watcher, input_ids=ids, position_ids=ids.new_tensor(positions).expand_as(ids))
    return positions, {
        source: keys.new.cpu().double().permute(2, 0, 1, 3).flatten(1, 2)
        for source, (keys, _) in watcher.updated.items()
    }


def _fit(positions: list[int], keys: torch.Tensor) -> Rope | None:
    """The layout and frequencies that explain the keys best, if any do."""
    best, least = None, _TOLERANCE
    for nr_pairs in range(keys.shape[-1] // 2, 0, -1):
        turned, rest = keys[..., : 2 * nr_pairs], keys[..., 2 * nr_pairs :]
        if (rest_error := float((rest - rest[:1]).norm() / keys.norm())) >= _TOLERANCE:
            break
        for interleaved in False, True:
            halves = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
            pairs = torch.complex(*halves)
            frequencies = _frequencies(positions, pairs)
            angles = frequencies.new_tensor(positions)[:, None, None] * frequencies
            misfit = (pairs - pairs[:1] * torch.exp(1j * angles)).norm() / keys.norm()
            # Of equal fits the later wins: it leaves out pairs that do not turn.
            if (error := math.hypot(misfit, rest_error)) <= least * (1 + 1e-3):
                best, least = Rope(tuple(frequencies.tolist()), interleaved), error
    return best


def _frequencies(positions: list[int], pairs: torch.Tensor) -> torch.Tensor:
    """Radians per position, from pairs of channels as complex numbers, [rung, sample, pair]."""
    angles = (pairs * pairs[:1].conj()).sum(1).angle()
    frequencies = torch.zeros_like(angles[0])
    for position, angle in zip(positions[1:], angles[1:], strict=True):
        turns = ((frequencies * position - angle) / math.tau).round()
        frequencies = (angle + turns * math.tau) / position
    return frequencies
