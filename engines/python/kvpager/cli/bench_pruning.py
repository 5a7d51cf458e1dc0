"""A prompt's first token under a policy that prunes, against computing the prompt in full."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from ..errors import InvalidArgumentError
from ..transformers import PagedCache
from .common import load_model, note
from .timing import Row, compare, time_each


def _paged_prefill(cache: PagedCache, ids: torch.Tensor) -> float:
    cache.reset()
    return time_each(lambda _: cache.prefill(ids), 1)


@torch.no_grad()
def _dense_prefill(model: Any, ids: torch.Tensor) -> float:
    cache = DynamicCache(config=model.config)
    return time_each(lambda _: model(ids, cache=cache, logits_to_keep=1), 1)


def pruning_rows(
    name: str, policy: str, nr_tokens: int, nr_threads: int, nr_rounds: int, has_target: bool
) -> Iterator[Row]:
    """How many tokens a layer keeps does not depend on the text, so the ids are random."""
    torch.set_num_threads(nr_threads)
    model = load_model(name, "float32")
    config = model.config.get_text_config(decoder=True)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, nr_tokens), generator=generator)
    with PagedCache(model, policy=policy) as pruned, PagedCache(model) as exact:
        if config.max_position_embeddings < nr_tokens:
            raise InvalidArgumentError(f"the benchmark needs a model that takes {nr_tokens} tokens")
        peers = {
            "PagedCache, exact": functools.partial(_paged_prefill, exact, ids),
            f"DynamicCache, {model.config._attn_implementation}": functools.partial(
                _dense_prefill, model, ids
            ),
        }
        for baseline, peer in peers.items():
            note(f"computing {nr_tokens} tokens with {policy} and with {baseline}")
            times = compare(functools.partial(_paged_prefill, pruned, ids), peer, nr_rounds)
            stats = pruned.stats()
            yield {
                "name": f"pruned prefill f32, {nr_tokens} tokens",
                "baseline": baseline,
                "target": 1.0 if has_target else None,
                **times,
                "model": name,
                "policy": policy,
                "threads": nr_threads,
                "kept_share": stats["cache_kept_tokens"] / (stats["cache_streams"] * nr_tokens),
            }
