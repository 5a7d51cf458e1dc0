"""transformers' QuantizedCache, as quantized:backend=quanto,nbits=4."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import LlamaConfig, PreTrainedConfig, QuantizedCache

from ...errors import InvalidArgumentError, first_line
from ..engine import Engine
from ..outcome import Tally
from ..replay import Recording
from ..specs import Spec
from .dense import dense_bytes, feed, fill

_BACKENDS = ("quanto", "hqq")
_NUMBERS = ("nbits", "axis_key", "axis_value", "q_group_size", "residual_length")


def check_quantized(spec: Spec) -> None:
    _make_cache(spec, LlamaConfig(num_hidden_layers=1))


def _make_cache(spec: Spec, config: PreTrainedConfig) -> QuantizedCache:
    backend, numbers = spec.parameters.get("backend", _BACKENDS[0]), spec.without("backend")
    if backend not in _BACKENDS or numbers.without(*_NUMBERS).parameters:
        raise InvalidArgumentError(
            f"{spec}: the parameters are backend ({' or '.join(_BACKENDS)}), {', '.join(_NUMBERS)}"
        )
    try:
        options = {key: int(value) for key, value in numbers.parameters.items()}
        if any(options.get(key, 1) < 1 for key in ("q_group_size", "residual_length")):
            raise ValueError("sizes must be above zero")
        return QuantizedCache(backend, config, **options)
    except (ImportError, ValueError) as error:
        raise InvalidArgumentError(f"{spec}: {first_line(error)}") from error


def measure_quantized(engine: Engine, recording: Recording, tally: Tally) -> None:
    """Only a full residual changes what is stored, so a pass up to there equals single tokens."""
    cache = _make_cache(Spec.parse(tally.name), engine.model.config)
    fill(engine, recording, cache)
    layers: list[Any] = cache.layers
    start, end, period = 0, tally.passage.stops[-1], layers[0].residual_length
    while start < end:
        # The cache is at its largest one token before it empties its residual.
        stop = min(end, start + max(1, period - 1 - start % period))
        feed(engine, cache, tally, start, stop)
        held = [(x._quantized_keys, x._quantized_values, x.keys, x.values) for x in layers]
        tally.add_size(_stored_bytes(held), dense_bytes(engine, cache.get_seq_length()))
        start = stop


def _stored_bytes(thing: Any) -> int:
    """In all the tensors inside `thing`, counting floats at 16 bits."""
    if hasattr(thing, "__tensor_flatten__"):
        return _stored_bytes([getattr(thing, name) for name in thing.__tensor_flatten__()[0]])
    if isinstance(thing, torch.Tensor):
        return thing.numel() * (2 if thing.is_floating_point() else thing.itemsize)
    if isinstance(thing, Mapping):
        return _stored_bytes(list(thing.values()))
    return sum(map(_stored_bytes, thing)) if isinstance(thing, list | tuple) else 0
