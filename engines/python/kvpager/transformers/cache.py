"""PagedCache, as transformers and its users see it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from .._abi import c_bytes, c_hint
from .._torch import HOST, device_name
from ..errors import InvalidArgumentError, PagerError, StoreBusyError, TokensGoneError
from ..pager import Daemon, Folder, Pager, Size, parse_device
from ..policy import policy_traits
from . import _hooks
from ._description import describe
from ._kept import KeptTokens, read_kept
from ._layer import make_layers
from ._probe import cache_argument
from ._reuse import Reuse
from ._store import Store
from ._support import refusal
from ._token_classes import check_tokenizer

_ROW_STATS = (
    "logical_bytes",
    "page_bytes",
    "resident_bytes",
    "metadata_bytes",
    "footprint_bytes",
    "dense_16bit_bytes",
    "archived_tokens",
    "spilled_bytes",
    "summary_bytes",
    "pages_refaulted",
    "refault_bytes",
    "kept_tokens",
    "latent_tokens",
)
_CROP_TRIMMED = "A cache made without trim_windows crops to any length"
_CROP_LOSSY = (
    "The policy has evicted tokens that a shorter cache would hold. Keep a copy.deepcopy() to go "
    "back to, or call activate_past_recording() to keep the latest pass croppable"
)


class PagedCache(_hooks.HookedCache):
    """A KV cache that stays inside its budgets, for `generate` and for plain forward passes.

    Args:
        model: a causal language model on the CPU or one GPU. The cache serves this object only.
        ram, disk, disk_size, device, device_mem, threads: for a pager of the cache's own; see
            `kvpager.Pager`. A model on a GPU gets a pager on that GPU.
        daemon, daemon_password, daemon_deadline: likewise, to share prefixes through a kvpagerd.
        policy: what the cache may lose, such as "auto:ratio=5". "exact" only moves pages.
        tokenizer: for a policy that needs token classes. Default: loaded by the model's name.
        pager: a pager to share with other caches, instead of one of its own.
        chunk_tokens: how many columns of a prompt `generate` computes in one pass. Default: 512,
            or all that fit under a policy that prunes.
        trim_windows: free the tokens that have left a sliding window. `crop` then reaches back
            no further than the latest forward pass.
        reuse: publish what is computed, and skip the cached part of a prompt. Default: if there
            is a `disk`, a `daemon` or a shared `pager`.
        tenant, salt: caches reuse each other's prefixes only if both of these are equal.
        hint: "likely" or "never", if you know whether the text will come again.

    Raises:
        UnsupportedError: the model cannot be served correctly. The message says why.
        DeviceMissingError: the pager's GPU, its driver or the CUDA plug-in is missing.
        StoreBusyError: another process is using the prefix cache in the disk folder.
    """

    # A wrapper, such as prompt tuning's, puts tokens of its own before the prompt.
    _wrapper_adds_tokens = False

    def __init__(
        self,
        model: torch.nn.Module,
        ram: Size | None = None,
        disk: Folder | None = None,
        policy: str = "exact",
        *,
        pager: Pager | None = None,
        disk_size: Size | None = None,
        daemon: Daemon | None = None,
        daemon_password: str | None = None,
        daemon_deadline: float | None = None,
        device: torch.device | str | None = None,
        device_mem: Size | None = None,
        threads: int | None = None,
        chunk_tokens: int | None = None,
        trim_windows: bool = False,
        tokenizer: Any = None,
        reuse: bool | None = None,
        tenant: bytes | str = "",
        salt: bytes | str = "",
        hint: str | None = None,
    ) -> None:
        c_bytes("tenant", tenant), c_bytes("salt", salt), c_hint(hint)
        daemon = None if daemon is False else daemon
        if reuse is None:
            reuse = disk is not None or daemon is not None or pager is not None
        traits = policy_traits(policy)
        check_tokenizer(tokenizer)
        settings = ram, disk, disk_size, device, device_mem, threads
        if pager is not None and any(x is not None for x in settings):
            raise InvalidArgumentError(
                "give ram, disk, disk_size, device, device_mem and threads to the shared pager"
            )
        attachment = daemon, daemon_password, daemon_deadline
        if pager is not None and any(x is not None for x in attachment):
            raise InvalidArgumentError("give the daemon and its settings to the shared pager")
        if chunk_tokens is not None and (not isinstance(chunk_tokens, int) or chunk_tokens < 1):
            raise InvalidArgumentError("chunk_tokens must be a whole number above zero")
        adapter = getattr(model, "active_peft_config", None)
        self._wrapper_adds_tokens = getattr(adapter, "is_prompt_learning", False)
        model = _unwrap(model)
        description = describe(model, traits, tokenizer)
        device = _pager_device(description.geometry.device, device)
        store = description.open(
            pager
            or Pager(
                ram,
                disk,
                disk_size=disk_size,
                daemon=daemon,
                daemon_password=daemon_password,
                daemon_deadline=daemon_deadline,
                device=device,
                device_mem=device_mem,
                threads=threads,
            ),
            policy,
            trim_windows=trim_windows,
            owns_pager=pager is None,
        )
        self._attach(model, store, chunk_tokens)
        if reuse:
            self._open_store()
            store.reuse = Reuse(model, self.pager, tenant, salt, hint)

    def _open_store(self) -> None:
        try:
            self.pager._store.open()
        except StoreBusyError:
            self.close()
            raise
        except PagerError:
            pass  # As with too small a disk_size. Its first use says so, and goes on in memory.

    @classmethod
    def _around(
        cls, model: PreTrainedModel, store: Store, chunk_tokens: int | None
    ) -> "PagedCache":
        cache = object.__new__(cls)
        cache._attach(model, store, chunk_tokens)
        return cache

    def _attach(self, model: PreTrainedModel, store: Store, chunk_tokens: int | None) -> None:
        super().__init__(layers=make_layers(model, store))
        self._model, self._store, self._chunk_tokens = model, store, chunk_tokens

    @property
    def pager(self) -> Pager:
        return self._store.batch.pager

    @property
    def batch_size(self) -> int:
        return len(self._store.history) or -1

    @property
    def kv_heads(self) -> tuple[int, ...]:
        """How many each attention layer has."""
        return tuple(shape.nr_kv_heads for shape in self._store.geometry.layers)

    @property
    def hint(self) -> str | None:
        """What replacement is told of the text that the cache holds, and of later ones."""
        return self._store.reuse.hint if self._store.reuse else None

    @hint.setter
    def hint(self, hint: str | None) -> None:
        c_hint(hint)
        with self._store.use():
            if self._store.reuse:
                self._store.reuse.set_hint(self._store, hint)

    @property
    def reuse_obstacle(self) -> str | None:
        """What kept the latest prompt from being matched or published, if anything did."""
        return self._store.reuse.obstacle if self._store.reuse else "reuse is off"

    @torch.no_grad()
    def prefill(
        self,
        input_ids: torch.Tensor | Sequence[int] | Sequence[Sequence[int]],
        attention_mask: torch.Tensor | None = None,
    ) -> Any:
        """Makes the cache hold this prompt, computing only what is not cached, and publishes it.

        Go on with `model(next_ids, cache=cache)`, or with `generate` on this or a longer prompt.

        Args:
            input_ids: the whole prompt, [batch, tokens] or [tokens].
            attention_mask: 0 for pads, as for `generate`.

        Returns:
            The model's output for the last column: `logits[:, -1]` chooses the next token.
        """
        if self._wrapper_adds_tokens:
            raise refusal(self._model, "prefill() would leave out the adapter's virtual tokens")
        ids = _as_matrix("input_ids", input_ids, self._store.geometry.device)
        inputs = {"input_ids": ids, cache_argument(self._model): self, "use_cache": True}
        takes = inspect.signature(self._model.forward).parameters
        if attention_mask is not None:
            mask = _as_matrix("attention_mask", attention_mask, ids.device)
            inputs["attention_mask"] = mask
            if "position_ids" in takes and mask.shape == ids.shape:
                inputs["position_ids"] = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)
        if "logits_to_keep" in takes:
            inputs["logits_to_keep"] = 1
        return _hooks.compute_prompt(self, inputs | {"return_dict": True})

    def flush(self) -> None:
        """Returns when all that has been published will survive a crash or a power cut."""
        with self._store.hold():
            self.pager.flush()

    def invalidate(self) -> None:
        """Durably drops every prefix of this model, tenant and salt. The cache keeps its rows."""
        with self._store.use():
            if not self._store.reuse:
                raise InvalidArgumentError("this cache was made without reuse")
            self._store.reuse.invalidate(self._store.rope.longrope is not None)

    def stats(self) -> dict[str, Any]:
        """The pager's `stats()`, and this cache's part in them under keys that begin `cache_`."""
        batch = self._store.batch
        with self._store.hold():
            own = batch.total("nr_tokens", "nr_streams", *_ROW_STATS)
            own["tokens"], own["streams"] = own.pop("nr_tokens"), own.pop("nr_streams")
            own["rows"], own["projection_bytes"] = len(batch.seqs), batch.projection_bytes()
            own["tokens_reused"] = self._store.reuse.nr_reused if self._store.reuse else 0
            return batch.pager.stats() | {f"cache_{name}": value for name, value in own.items()}

    def kept(self, layer: int, head: int, row: int = 0, *, states: bool = False) -> KeptTokens:
        """The tokens that one KV head holds. With `states`, their keys and values too."""
        with self._store.use():
            return read_kept(self._store, layer, head, row, states)

    def activate_past_recording(self, **_: Any) -> None:
        """From now on a pass is compressed just before the next, so `crop` can take it back."""
        with self._store.use():
            self._store.speculative = True

    def reset(self) -> None:
        """Empties the cache. It may then take a batch of any size."""
        with self._store.use():
            self._store.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` removes the last n columns."""
        count = int(tokens_to_remove)
        if count > 0:
            raise InvalidArgumentError(f"crop takes a negative count, such as crop({-count})")
        with self._store.use():
            try:
                self._store.truncate(max(0, self._store.committed_length() + count))
            except TokensGoneError as error:
                advice = _CROP_LOSSY if self._store.batch.is_lossy else _CROP_TRIMMED
                error.args = (f"{error}. {advice}",)
                raise

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        with self._store.use():
            if self._store.committed_length():
                rows = torch.arange(self.batch_size, device=HOST)
                indices = indices.cpu() if isinstance(indices, torch.Tensor) else indices
                self._store.select(rows[indices].flatten().tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        with self._store.use():
            if self._store.committed_length():
                self._store.select([row for row in range(self.batch_size) for _ in range(repeats)])

    @property
    def closed(self) -> bool:
        return self._store.batch.closed

    def close(self) -> None:
        """Frees the cache's pages, once a call that is running on it has ended."""
        self._store.batch.close()

    def __enter__(self) -> "PagedCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        """Forks the cache: the two share the model, the pager and, until written, the pages."""
        with self._store.use():
            fork = self._around(self._model, self._store.fork(), self._chunk_tokens)
        fork._wrapper_adds_tokens = self._wrapper_adds_tokens
        return fork

    def __copy__(self) -> "PagedCache":
        return self.__deepcopy__({})

    def __reduce__(self) -> str:
        raise TypeError("a PagedCache cannot be pickled; copy.deepcopy() forks it")

    def __repr__(self) -> str:
        rows, columns = self._store.history.stored.shape
        state = "closed" if self.closed else f"rows={rows}, columns={columns}"
        return f"PagedCache({type(self._model).__name__}, {state})"


def _as_matrix(name: str, values: Any, device: torch.device) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(values, device=device)
    except (TypeError, ValueError, RuntimeError):
        tensor = None
    if tensor is None or tensor.ndim not in (1, 2) or not tensor.numel():
        raise InvalidArgumentError(f"{name} must be [batch, tokens] or [tokens], and not empty")
    if name == "input_ids" and tensor.is_floating_point():
        raise InvalidArgumentError("input_ids must be whole numbers")
    return tensor.reshape(-1, tensor.shape[-1]).long()


def _pager_device(
    model_device: torch.device, asked: torch.device | str | None
) -> torch.device | str | None:
    if model_device == HOST:
        return asked
    if asked is not None and parse_device(asked) not in ("cuda", str(model_device)):
        raise InvalidArgumentError(
            f"the model is on {model_device}, so its pager cannot be on {device_name(asked)}"
        )
    return model_device


def _unwrap(model: object) -> PreTrainedModel:
    """The transformers model inside a wrapper, such as torch.compile's or an adapter's."""
    if isinstance(model, torch.nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise InvalidArgumentError(f"PagedCache needs a transformers model, not {type(model).__name__}")
