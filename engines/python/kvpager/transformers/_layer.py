"""The per-layer view of a cache that transformers expects."""

from typing import Any, Protocol

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from ..errors import UnsupportedError
from ._placeholders import PagedStates


class Backing(Protocol):
    def committed_length(self) -> int:
        """Columns, pads included, before the running forward pass."""

    def length(self, layer_idx: int) -> int:
        """The same, plus those that the running pass has given to this layer."""

    def update(
        self, layer_idx: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedStates, PagedStates]: ...


class PagedLayer(CacheLayerMixin):
    """Holds nothing. Whatever changes rows or lengths is done to the cache as a whole."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, backing: Backing, layer_idx: int) -> None:
        self._backing = backing
        self._layer_idx = layer_idx
        self.is_initialized = True

    def _no_tensor(self) -> Any:
        raise UnsupportedError("a PagedCache has no dense tensors of keys and values to read")

    keys = values = property(_no_tensor)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Nothing is allocated ahead of a step."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return self._backing.update(self._layer_idx, key_states, value_states)

    def get_seq_length(self) -> int:
        return self._backing.length(self._layer_idx)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._backing.committed_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1


def make_layers(model: PreTrainedModel, backing: Backing) -> list[Any]:
    config = model.config.get_text_config(decoder=True)
    indices = [getattr(module, "layer_idx", None) for module in model.modules()]
    counts = [index + 1 for index in indices if isinstance(index, int)]
    nr_layers = max([getattr(config, "num_hidden_layers", 0), *counts])
    return [PagedLayer(backing, index) for index in range(nr_layers)]
