"""The cache that `Llama` asks before a completion, and hands its state after it."""

import logging
from collections.abc import Sequence

import llama_cpp
import numpy as np

from ..errors import InvalidArgumentError, PagerError, UnsupportedError
from ..pager import Pager
from . import _identity
from ._forms import Blocks, Snapshots
from ._layout import Layout

_MAX_BLOCK_BYTES = 256 << 20

_logger = logging.getLogger("kvpager")


def _check_support(model: llama_cpp.Llama) -> None:
    if model._logits_all:
        raise UnsupportedError(
            "logits_all, which a draft model also sets, needs the logits of every prompt token,"
            " and a cached prefix has none"
        )
    if hasattr(model.chat_handler, "clip_model_path"):
        raise UnsupportedError("a chat handler for images gives the cache no key for them")
    if (
        model.context_params.embeddings
        or not llama_cpp.llama_get_causal_attn(model.ctx)
        or not llama_cpp.llama_get_memory(model.ctx)
        or llama_cpp.llama_model_has_encoder(model.model)
        or llama_cpp.llama_model_is_diffusion(model.model)
    ):
        raise UnsupportedError("only a causal decoder that generates has prefixes to cache")


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    return int(llama_cpp.Llama.longest_token_prefix(first, second))


class PrefixCache(llama_cpp.BaseLlamaCache):  # type: ignore[misc]
    """Caches the prefixes of one model: `model.set_cache(PrefixCache(model, pager))`.

    Creating it empties the model's context and decodes a few tokens.

    Args:
        block_tokens: prompts share blocks of this many tokens. The attribute is 0 where states
            are stored whole, as with recurrent layers or a sliding window.
        weights: a digest of the GGUF's content, which saves reading the file.
        tenant, salt: who may see the prefixes, and anything else that sets them apart.

    Raises:
        UnsupportedError: skipping prompt tokens would change the model's results.
    """

    def __init__(
        self,
        model: llama_cpp.Llama,
        pager: Pager,
        *,
        block_tokens: int = 64,
        weights: bytes | str | None = None,
        tenant: bytes | str = b"",
        salt: bytes | str = b"",
    ) -> None:
        if not isinstance(block_tokens, int) or block_tokens < 1:
            raise InvalidArgumentError("block_tokens must be a whole number above zero")
        _check_support(model)
        super().__init__(pager.stats()["budget_bytes"])
        self._model, self._pager = model, pager
        states = _identity.sample_states(model)
        # After a restore, llama.cpp reuses the cells that have left a window.
        layout = None if llama_cpp.llama_model_n_swa(model.model) else Layout.learn(states)
        self.block_tokens = (
            min(block_tokens, _MAX_BLOCK_BYTES // layout.token_bytes) if layout else 0
        )
        self.namespace = pager.namespace(
            _identity.describe_weights(model, weights, states[-1]),
            adapter=_identity.describe_adapter(model),
            layout=_identity.describe_layout(model, self.block_tokens),
            tenant=tenant,
            salt=salt,
        )
        self._form = (
            Blocks(self.namespace, layout, self.block_tokens)
            if layout
            else Snapshots(self.namespace)
        )
        # The tokens that completions are known to have put into the context. Whatever else it
        # holds may have been shifted or loaded, and nothing that is built on that is stored.
        self._known: list[int] = []
        # A completion is adding to them, or was abandoned while it did.
        self._is_growing = False

    @property
    def cache_size(self) -> int:
        """The bytes that the pager caches in this process's RAM."""
        return int(self._pager.stats()["cache_bytes"])

    def __contains__(self, key: Sequence[int]) -> bool:
        return self._form.contains(key)

    def __getitem__(self, key: Sequence[int]) -> llama_cpp.LlamaState:
        """The state of the longest cached prefix. KeyError if the model holds as much."""
        prompt, held = list(key), self._reusable_tokens(key)
        nr_held, nr_known = _common(held, prompt), self._count_known(held)
        try:
            found = self._form.load(prompt, nr_held)
        except PagerError as error:
            _logger.warning("a prefix could not be loaded: %s", error)
            found = None
        self._is_growing = found is not None or nr_held <= nr_known
        self._known = prompt if self._is_growing else prompt[:nr_known]
        if found is None:
            raise KeyError("no longer prefix is cached")
        state, nr_tokens = found
        # `Llama` compares all of them with the prompt, and copies the array's length.
        input_ids = np.full_like(self._model.input_ids, -1)
        input_ids[:nr_tokens] = prompt[:nr_tokens]
        scores = np.zeros((1, 1), np.single)
        # Loading sets the seed, which a hit must not change.
        seed = self._model._seed
        return llama_cpp.LlamaState(input_ids, scores, nr_tokens, state, len(state), seed)

    def __setitem__(self, key: Sequence[int], value: llama_cpp.LlamaState) -> None:
        held = value.input_ids[: value.n_tokens].tolist()
        self._known = held[: min(_common(held, key), self._count_known(held))]
        self._is_growing = False
        try:
            self._form.store(self._known, value.llama_state, len(held))
        except PagerError as error:
            _logger.warning("a prefix could not be stored: %s", error)

    def _count_known(self, held: list[int]) -> int:
        nr_known = _common(held, self._known)
        return len(held) if self._is_growing and nr_known == len(self._known) else nr_known

    def _reusable_tokens(self, prompt: Sequence[int]) -> list[int]:
        held: list[int] = self._model.input_ids[: self._model.n_tokens].tolist()
        memory = llama_cpp.llama_get_memory(self._model.ctx)
        goes_back = _common(held, prompt[:-1]) < len(held)
        # `Llama` would go back to a window whose tokens are gone, and compute without them.
        if goes_back and llama_cpp.llama_memory_seq_pos_min(memory, 0) > 0:
            _identity.empty(self._model)
            return []
        return held
