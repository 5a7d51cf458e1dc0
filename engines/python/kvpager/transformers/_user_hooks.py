"""Tells forward hooks that only look from those that change what a model computes.

Nothing about a hook says which it is, so it is watched: a check of ours runs on either side.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

# Its hooks collect hidden states, and stay once those have been asked for.
_HARMLESS_MODULE = "transformers.utils.output_capturing"


@dataclass(frozen=True)
class Hooks:
    """The numbers of a model's hooks, and the modules that have any before or after them."""

    numbers: tuple[int, ...]
    before: tuple[torch.nn.Module, ...] = field(compare=False)
    after: tuple[torch.nn.Module, ...] = field(compare=False)


def find_hooks(model: PreTrainedModel, modules: Sequence[torch.nn.Module]) -> Hooks:
    numbers: list[int] = []
    before: list[torch.nn.Module] = []
    after: list[torch.nn.Module] = []
    for module in modules:
        # Those after the whole model come too late to matter.
        late = {} if module is model else module._forward_hooks
        for hooks, hooked in (module._forward_pre_hooks, before), (late, after):
            if hooks and (foreign := [x for x, hook in tuple(hooks.items()) if _is_foreign(hook)]):
                numbers += foreign
                # Those before it run outside its pass, whose inputs the cache sees itself.
                if module is not model:
                    hooked.append(module)
    return Hooks(tuple(numbers), tuple(before), tuple(after))


def _is_foreign(hook: object) -> bool:
    return getattr(hook, "__module__", None) not in (__name__, _HARMLESS_MODULE)


class Watch:
    """Notes whether the hooks change any input or output in this thread."""

    def __init__(self, hooks: Hooks) -> None:
        self.saw_change = False
        self._hooks = hooks
        self._thread = threading.get_ident()
        self._seen: list[list[object]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            registers: list[Any] = [x.register_forward_pre_hook for x in self._hooks.before]
            registers += [x.register_forward_hook for x in self._hooks.after]
            for register in registers:
                stack.enter_context(register(self._remember, prepend=True, with_kwargs=True))
                stack.enter_context(register(self._compare, with_kwargs=True))
            yield

    def _remember(self, module: torch.nn.Module, *values: object) -> None:
        if threading.get_ident() == self._thread:
            self._seen.append([_copy(leaf) for leaf in tree_leaves(values)])

    def _compare(self, module: torch.nn.Module, *values: object) -> None:
        if threading.get_ident() == self._thread:
            before, after = self._seen.pop(), tree_leaves(values)
            if len(before) != len(after) or not all(map(_same, before, after)):
                self.saw_change = True


def _copy(value: object) -> object:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _same(before: object, after: object) -> bool:
    if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
        alike = before.dtype == after.dtype and before.device == after.device
        return alike and torch.equal(before, after)
    return before is after
