"""A forward pass that reads two copies of the cache, as a pager with latent pages does.

Each query sees the first tokens and the newest as they are, and the rest in a folded copy.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from ..transformers import _dispatch
from ..transformers._layer import make_layers
from ..transformers._placeholders import PagedMask, PagedStates
from ..transformers._probe import Watcher, cache_argument

# The policies' defaults.
NR_SINKS = 4
_NR_RECENT = 28
_FOLD_TOKENS = 32
# Queries that attend at once. Only keys near them are needed in both copies.
_BLOCK_TOKENS = 128

# From a layer_idx, a side and states, [1, head, token, dim], to their folded copy.
Fold = Callable[[int, str, torch.Tensor], torch.Tensor]


def replay(model: PreTrainedModel, ids: torch.Tensor, fold: Fold) -> torch.Tensor:
    """The logits, [token, vocabulary], of one passage."""
    watcher = _Replay(fold)
    cache = {cache_argument(model): Cache(layers=make_layers(model, watcher))}
    ids = ids[None].to(model.device)
    output = _dispatch.run(watcher, model.forward, input_ids=ids, **cache, use_cache=True)
    logits: torch.Tensor = output.logits.squeeze(0)
    return logits


def _fold_ends(positions: torch.Tensor) -> torch.Tensor:
    """Where the folded tokens end, for queries at these positions."""
    nr_folds = (positions - NR_SINKS - _NR_RECENT).clamp(min=0) // _FOLD_TOKENS
    return NR_SINKS + nr_folds * _FOLD_TOKENS


class _Replay(Watcher):
    def __init__(self, fold: Fold) -> None:
        super().__init__()
        self._fold = fold
        # Both copies along the token axis, the exact one first.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def update(
        self, layer_idx: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedStates, PagedStates]:
        self._copies[layer_idx] = (
            torch.cat([keys, self._fold(layer_idx, "keys", keys)], 2),
            torch.cat([values, self._fold(layer_idx, "values", values)], 2),
        )
        return super().update(layer_idx, keys, values)

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        return functools.partial(self._attend, eager)

    def _attend(
        self,
        eager: _dispatch.Function,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: PagedStates,
        value: PagedStates,
        attention_mask: PagedMask,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        is_plain = not options.get("softcap") and options.get("s_aux") is None
        outputs = []
        for index, block in enumerate(query.split(_BLOCK_TOKENS, 2)):
            columns, visible = _view(index * _BLOCK_TOKENS, query.shape[2], attention_mask)
            columns, visible = columns.to(query.device), visible.to(query.device)
            keys, values = (x.index_select(2, columns) for x in self._copies[key.layer_idx])
            mask = query.new_full((1, 1, *visible.shape), -torch.inf).masked_fill(visible, 0)
            if is_plain:
                # It keeps no weights for the backward pass, as `eager` would.
                output = torch.nn.functional.scaled_dot_product_attention(
                    block, keys, values, mask, scale=options.get("scaling"), enable_gqa=True
                ).transpose(1, 2)
            else:
                output = eager(module, block, keys, values, mask, **options)[0]
            outputs.append(output)
        return torch.cat(outputs, 1), None


def _view(start: int, nr_tokens: int, mask: PagedMask) -> tuple[torch.Tensor, torch.Tensor]:
    """The columns of both copies that a block of queries reads, and which query sees which."""
    queries = torch.arange(start, min(start + _BLOCK_TOKENS, nr_tokens))[:, None]
    tokens = torch.arange(nr_tokens)
    visible = tokens <= queries
    if (first := mask.first_columns()) is not None:
        visible &= tokens >= first[0, queries]
    is_folded = (tokens >= NR_SINKS) & (tokens < _fold_ends(queries))
    visible = torch.cat([visible & ~is_folded, visible & is_folded], 1)
    columns = visible.any(0).nonzero()[:, 0]
    return columns, visible[:, columns]
