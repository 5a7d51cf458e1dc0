"""Wraps a model class's public methods, so that a PagedCache sees whole calls and their inputs.

The class is wrapped and not the object, which therefore copies, pickles and saves as before.
A call without a PagedCache goes straight through. torch's own hooks would not do: they miss
KeyboardInterrupt.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, GenerationMixin, PreTrainedModel

from ..errors import ClosedError, InvalidArgumentError, UnsupportedError
from . import _dispatch
from ._dispatch import Function
from ._prefill import prefill
from ._probe import cache_argument
from ._prompt import Inputs
from ._prunable import decoder_layers, wanted_columns
from ._pruning import PruningStep, call_layer
from ._step import run_step
from ._store import Store
from ._support import check_inputs, refusal

_CACHE_NAMES = ("cache", "past_key_values")
_install_lock = threading.Lock()


@dataclass
class _Prompt:
    """What generate() was given, until its first forward pass is prepared."""

    nr_ids: int
    continues: bool
    chunk_tokens: int | None


class HookedCache(Cache):
    """The part of a PagedCache that the wrappers use."""

    _model: PreTrainedModel
    _store: Store
    _chunk_tokens: int | None
    _generating: int | None = None  # the thread that is inside generate()
    _prompt: _Prompt | None = None


def install(model: PreTrainedModel) -> None:
    with _install_lock:
        _dispatch.install()
        _wrap(type(model), "prepare_inputs_for_generation", _prepare_inputs)
        for module in model, model.base_model:
            _wrap(type(module), "forward", _forward)


def install_pruning(model: PreTrainedModel) -> None:
    """Not around `forward`: gradient checkpointing acts only if its own wrapper is outermost."""
    with _install_lock:
        for layer in decoder_layers(model):
            _wrap(type(layer), "__call__", call_layer)


def _wrap(cls: type, name: str, handler: Function) -> None:
    original = getattr(cls, name, None)
    if original and (wrapper := _dispatch.wrap_once(original, handler)) is not original:
        setattr(cls, name, wrapper)


def _find_cache(*arguments: object) -> HookedCache | None:
    for argument in arguments:
        if isinstance(argument, HookedCache):
            return argument
    return None


@contextlib.contextmanager
def _serving(model: PreTrainedModel, cache: HookedCache) -> Iterator[None]:
    """Checks that the two belong together, and puts the model's name on refusals."""
    if model is not cache._model and model is not cache._model.base_model:
        raise InvalidArgumentError("this PagedCache was made for another model object")
    try:
        yield
    except UnsupportedError as cause:
        raise refusal(model, cause).with_traceback(cause.__traceback__) from None


def _forward(original: Function, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    cache = _find_cache(*args, *kwargs.values())
    if cache is None:
        return original(model, *args, **kwargs)
    return _paged_forward(original, model, cache, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _paged_forward(
    original: Function,
    model: PreTrainedModel,
    cache: HookedCache,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    forward = functools.partial(original, model, *args, **kwargs)
    # A head calls its base model inside the step that it opened.
    if cache._store.step_columns and _dispatch.current() is not None:
        return forward()
    with _serving(model, cache):
        inputs = dict(zip(_parameter_names(original), args, strict=False)) | kwargs
        check_inputs(model, inputs, cache._store.geometry.device)
        prompt, cache._prompt = cache._prompt, None
        if prompt and not prompt.continues and cache._store.committed_length():
            raise UnsupportedError(
                "its prepare_inputs_for_generation was replaced, so the prompt cannot be compared "
                "with the cache; import kvpager.transformers before wrapping the model"
            )
        store = cache._store
        # A pruned pass cannot be cropped, as one with drafts must be.
        may_prune = store.batch.prunes and not store.speculative
        if may_prune and (nr_wanted := wanted_columns(model, inputs)):
            return run_step(store, forward, inputs, functools.partial(PruningStep, nr_wanted))
        return run_step(store, forward, inputs)


@functools.cache
def _parameter_names(method: Function) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _generate(original: Function, model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    cache = _find_cache(*kwargs.values())
    # A custom decoding method may call generate() again.
    if cache is None or cache._generating == threading.get_ident():
        return original(model, *args, **kwargs)
    given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
    ids = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
    chunk_tokens = _setting(model, given, "prefill_chunk_size")
    if chunk_tokens is not None:
        kwargs["prefill_chunk_size"] = None
    # Whoever passes a cache wants it used, whatever the checkpoint's defaults say.
    for name, value in ("use_cache", True), ("cache_implementation", None):
        if getattr(model.generation_config, name) not in (value, None):
            kwargs.setdefault(name, value)
    prompt = _Prompt(
        nr_ids=0 if ids is None else ids.shape[-1],
        continues=_continues(cache._store, ids, kwargs),
        chunk_tokens=chunk_tokens or cache._chunk_tokens,
    )
    return _as_one_call(cache, prompt, functools.partial(original, model, *args, **kwargs))


def compute_prompt(cache: HookedCache, inputs: Inputs) -> Any:
    """Does what generate() would with a prompt, and returns the last pass's output."""
    model = cache._model

    def compute() -> Any:
        with _serving(model, cache), cache._store.use():
            check_inputs(model, inputs, cache._store.geometry.device)
            rest = prefill(
                model,
                cache._store,
                inputs,
                continues=False,
                nr_wanted=1,
                chunk_tokens=cache._chunk_tokens,
            )
        return model(**rest)

    return _as_one_call(cache, None, compute)


def _as_one_call(cache: HookedCache, prompt: _Prompt | None, function: Function) -> Any:
    if cache._generating == threading.get_ident():
        raise InvalidArgumentError("the cache is in the middle of generate() or prefill()")
    speculative = cache._store.speculative
    try:
        with cache._store.use():
            if cache._generating is not None:
                raise InvalidArgumentError(
                    "another thread is generating with this cache; give each a copy.deepcopy()"
                )
            cache._generating, cache._prompt = threading.get_ident(), prompt
        return function()
    finally:
        if cache._generating == threading.get_ident():
            try:
                with contextlib.suppress(ClosedError), cache._store.use():
                    cache._store.end_generation(speculative)
            finally:
                cache._prompt, cache._generating = None, None


def _setting(model: PreTrainedModel, given: dict[str, Any], name: str) -> Any:
    if name in given:
        return given[name]
    value = getattr(given.get("generation_config"), name, None)
    return getattr(model.generation_config, name) if value is None else value


def _continues(store: Store, ids: torch.Tensor | None, kwargs: dict[str, Any]) -> bool:
    """Whether only new tokens were given, which a mask that is wider than they are says."""
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    source = ids if embeds is None else embeds
    if source is None or mask is None or mask.ndim != 2 or mask.shape[1] == source.shape[1]:
        return False
    if mask.shape[1] != store.committed_length() + source.shape[1]:
        raise InvalidArgumentError(
            f"attention_mask has {mask.shape[1]} columns, but must cover the {source.shape[1]} "
            f"given ones, or those and the {store.committed_length()} cached ones"
        )
    return True


def _prepare_inputs(
    original: Function, model: PreTrainedModel, /, *args: Any, **kwargs: Any
) -> Any:
    cache = _find_cache(*kwargs.values())
    if cache is None or cache._generating is None:
        return original(model, *args, **kwargs)
    prompt, cache._prompt = cache._prompt, None
    if prompt is None:
        inputs = original(model, *args, **kwargs)
        # Phi-3 drops its cache at the switch, and would carry on with a dense one.
        if _find_cache(*inputs.values()) is None:
            rope = cache._store.rope
            raise refusal(model, rope.switch_error() if rope.longrope else "it drops its cache")
        return inputs

    # transformers would skip as many columns as are cached, whatever they hold.
    inputs = original(model, *args, **(kwargs | {"next_sequence_length": None}))
    inputs = {name: value for name, value in inputs.items() if name not in _CACHE_NAMES}
    inputs[cache_argument(model)] = cache
    if inputs.get("use_cache") is False:
        raise InvalidArgumentError("generate() cannot use a PagedCache with use_cache=False")
    # Assisted decoding has put its first draft after the prompt, and needs the logits of that.
    ids = args[0] if args else kwargs["input_ids"]
    nr_drafted = max(0, ids.shape[1] - prompt.nr_ids)
    wants_all = inputs.get("output_hidden_states") or inputs.get("output_router_logits")
    with _serving(model, cache), cache._store.use():
        check_inputs(model, inputs, cache._store.geometry.device)
        return prefill(
            model,
            cache._store,
            inputs,
            continues=prompt.continues,
            nr_wanted=None if wants_all else nr_drafted + 1,
            chunk_tokens=prompt.chunk_tokens,
        )


# Not left to install(): `model.generate(cache=PagedCache(model))` looks the method up before it
# makes the cache, and adapter libraries keep a bound prepare_inputs_for_generation.
_wrap(GenerationMixin, "generate", _generate)
_wrap(GenerationMixin, "prepare_inputs_for_generation", _prepare_inputs)
