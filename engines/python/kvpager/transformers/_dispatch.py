"""Routes transformers' mask and attention functions to the forward pass that is paged.

The route is chosen by a context variable and not by the model's configuration, so other
threads and ordinary caches get what they always got, and nothing needs switching back.
"""

import abc
import functools
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Function = Callable[..., Any]


class ForwardPass(abc.ABC):
    """Stands in for transformers' functions during one forward pass."""

    @abc.abstractmethod
    def build_mask(self, **arguments: Any) -> object:
        """Takes the arguments of a mask interface."""

    @abc.abstractmethod
    def attention_function(self, eager: Function) -> Function:
        """Replaces the attention of a layer whose own reference implementation is `eager`."""


_current: ContextVar[ForwardPass | None] = ContextVar("kvpager_forward_pass", default=None)


def current() -> ForwardPass | None:
    # Context variables would break the graph of a compiled model that has an ordinary cache.
    return None if torch.compiler.is_compiling() else _current.get()


def run(forward_pass: ForwardPass, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in a context of its own, which no interrupt can leave behind."""
    context = copy_context()
    context.run(_current.set, forward_pass)
    return context.run(function, *args, **kwargs)


def wrap_once(original: Function, handler: Function) -> Function:
    """A function like `original` that calls `handler(original, ...)`, unless it is one already."""
    if getattr(original, "_kvpager_handler", None) is handler:
        return original

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    wrapper._kvpager_handler = handler  # type: ignore[attr-defined]
    return wrapper


def _build_mask(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    forward_pass = current()
    return original(*args, **kwargs) if forward_pass is None else forward_pass.build_mask(**kwargs)


def _get_interface(original: Function, /, attn_implementation: str, default: Function) -> Any:
    forward_pass = current()
    if forward_pass is None:
        return original(attn_implementation, default)
    return forward_pass.attention_function(default)


def install() -> None:
    attention: Any = ALL_ATTENTION_FUNCTIONS
    attention.get_interface = wrap_once(attention.get_interface, _get_interface)
    for name, builder in list(ALL_MASK_ATTENTION_FUNCTIONS.items()):
        ALL_MASK_ATTENTION_FUNCTIONS.register(name, wrap_once(builder, _build_mask))
