"""A whole model's decode step with a PagedCache in RAM, against DynamicCache."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Cache, DynamicCache

from ..errors import InvalidArgumentError, PagerError
from ..transformers import PagedCache
from .common import load_model, note
from .timing import Row, compare, time_each

_BURST_TOKENS = 4
_CHUNK_TOKENS = 512


class _Decoder:
    """Decodes the last few of `ids` in each burst, and then takes them back."""

    def __init__(self, model: Any, cache: Cache, ids: torch.Tensor) -> None:
        self._model = model
        self._cache = cache
        self._tokens = ids[:, -_BURST_TOKENS:].split(1, dim=1)
        for chunk in ids[:, :-_BURST_TOKENS].split(_CHUNK_TOKENS, dim=1):
            self._forward(chunk)
        cache.activate_past_recording()

    @torch.no_grad()
    def _forward(self, ids: torch.Tensor) -> None:
        self.logits: torch.Tensor = self._model(ids, cache=self._cache, logits_to_keep=1).logits

    def burst(self) -> float:
        seconds = time_each(lambda i: self._forward(self._tokens[i]), _BURST_TOKENS)
        self._cache.crop(-_BURST_TOKENS)
        return seconds


def model_rows(
    name: str, targets: Mapping[int, float | None], nr_threads: int, nr_rounds: int
) -> Iterator[Row]:
    torch.set_num_threads(nr_threads)
    model = load_model(name, "float32")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "max_position_embeddings", max(targets)) < max(targets):
        raise InvalidArgumentError(f"the benchmark needs a model that takes {max(targets)} tokens")
    generator = torch.Generator().manual_seed(0)
    for nr_tokens, target in targets.items():
        note(f"filling both caches with {nr_tokens} tokens")
        ids = torch.randint(config.vocab_size, (1, nr_tokens), generator=generator)
        with PagedCache(model) as cache:
            ours = _Decoder(model, cache, ids)
            peer = _Decoder(model, DynamicCache(config=model.config), ids)
            times = compare(ours.burst, peer.burst, nr_rounds)
        difference = float((ours.logits - peer.logits).abs().max())
        if not difference < 1e-2:
            raise PagerError(f"the two caches' logits differ by {difference:.3g}")
        yield {
            "name": f"model decode f32, {nr_tokens} tokens",
            "baseline": f"DynamicCache, {model.config._attn_implementation}",
            "target": target,
            **times,
            "model": name,
            "threads": nr_threads,
            "logit_difference": difference,
        }
