"""Names everything in a model object that shapes its keys and values.

The module tree is described whole: classes and their forward code, tensors, and every attribute
but those known not to matter. Adapters, quantization and edited settings therefore need no rules
of their own, and what cannot be described turns reuse off.
"""

import enum
import functools
import hashlib
import types
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from .._fingerprint import fingerprint
from .._memo import Memo
from ..errors import first_line
from ._user_hooks import Hooks, find_hooks

_PLAIN = {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.Size, range, slice}
_MAX_DEPTH = 24
_ANY_MODULE = {*vars(torch.nn.Module())} | {
    "_compiled_call_impl",
    "_gradient_checkpointing_func",
    "_is_hf_initialized",
    "_kernel_funcs",
    "gradient_checkpointing",
}
# Those that begin with an underscore are left out as well: they are about loading and sharding.
_WHOLE_MODEL = _ANY_MODULE | {
    "generation_config",
    "hf_device_map",
    "hf_quantizer",
    "kernel_config",
    "loss_type",
    "name_or_path",
    "peft_config",
    "prepare_inputs_for_generation",
    "warnings_issued",
}
_ADAPTER_LAYER = _ANY_MODULE | {"kwargs", "_caches"}
_CONFIG = {
    "_attn_implementation_internal",
    "_commit_hash",
    "_experts_implementation_internal",
    "_name_or_path",
    "_output_attentions",
    "architectures",
    "dtype",
    "model_type",
    "output_hidden_states",
    "return_dict",
    "transformers_version",
    "use_cache",
}


class UnsureError(Exception):
    """Why the keys and values may depend on more than the model's identity and the token ids."""


@dataclass(frozen=True)
class Identity:
    weights: bytes
    adapter: bytes


@dataclass(frozen=True)
class Snapshot:
    identity: Identity
    # torch's counts of in-place writes, which also show a change that has been undone.
    versions: tuple[int, ...]
    hooks: Hooks


def take_snapshot(model: PreTrainedModel, memo: Memo) -> Snapshot:
    """Reads every weight. Raises UnsureError."""
    try:
        return _take_snapshot(model, memo)
    except UnsureError:
        raise
    # A model's attributes may be anything, and it must still run without reuse.
    except Exception as error:
        detail = f"{type(error).__name__}: {first_line(error)}"
        raise UnsureError(f"the model could not be read ({detail})") from error


def _take_snapshot(model: PreTrainedModel, memo: Memo) -> Snapshot:
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        raise UnsureError("a forward hook is registered for all modules")
    # Prompt tuning works this way, and adds its tokens after the cache has seen the prompt.
    prepare = vars(model).get("prepare_inputs_for_generation")
    if prepare is not None and getattr(prepare, "__self__", None) is not model:
        raise UnsureError("a wrapper prepares the model's inputs")
    walk = _Walk()
    backend = torch.backends.mkldnn if model.device.type == "cpu" else torch.backends.cuda
    precision = backend.matmul.fp32_precision
    walk.add((transformers.__version__, "ieee" if precision == "none" else precision, model))
    # Apart, so that another adapter does not cost another SHA-256 of the whole model.
    weights = fingerprint(walk.weights, memo)
    adapter = fingerprint(walk.adapter, memo) if walk.adapter else b""
    if weights is None or adapter is None:
        raise UnsureError("the weights changed while they were being read")
    structure = hashlib.sha256(repr(walk.facts).encode()).digest()
    versions = (x._version for x in walk.weights + walk.adapter if not x.is_inference())
    return Snapshot(
        Identity(structure + weights, adapter), tuple(versions), find_hooks(model, walk.modules)
    )


def _name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


@functools.lru_cache(maxsize=4096)
def _code_digest(code: types.CodeType) -> str:
    constants = [
        _code_digest(x)
        if isinstance(x, types.CodeType)
        else sorted(map(repr, x))
        if isinstance(x, frozenset)
        else x
        for x in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()


def _forward_code(cls: type) -> list[str]:
    """Through its decorators, but for ours."""
    digests, function = [], getattr(cls, "forward", None)
    while isinstance(function, types.FunctionType):
        if not hasattr(function, "_kvpager_handler"):
            digests.append(_code_digest(function.__code__))
        function = getattr(function, "__wrapped__", None)
    return digests


def _longrope_state(module: torch.nn.Module) -> set[str]:
    """What LongRoPE derives from the configuration and rewrites in every pass."""
    kinds = vars(module).get("rope_type")
    by_prefix = {f"{x}_": y for x, y in kinds.items()} if isinstance(kinds, dict) else {"": kinds}
    return {
        prefix + name
        for prefix, kind in by_prefix.items()
        if kind == "longrope"
        for name in ("inv_freq", "long_inv_freq")
    }


class _Walk:
    """Flattens objects into `facts`, plain values whose repr is the same in every process."""

    def __init__(self) -> None:
        self.facts: list[object] = []
        self.weights: list[torch.Tensor] = []
        self.adapter: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        # Holds the objects too, so that no id is used twice.
        self._seen: dict[int, tuple[int, object]] = {}
        self._in_adapter = False

    def add(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self.facts.append(value)
        elif depth > _MAX_DEPTH:
            raise UnsureError(f"the model holds a {kind.__name__} that is nested too deeply")
        elif isinstance(value, list | tuple):
            self.facts.append([len(value)])
            for item in tuple(value):
                self.add(item, depth + 1)
        elif isinstance(value, dict):
            self._add_items(value, set(), depth)
        elif isinstance(value, set | frozenset):
            self.add(sorted(value, key=repr), depth)
        elif isinstance(value, torch.device):
            self.facts.append(["device"])
        elif isinstance(value, enum.Enum):
            self.facts.append([_name(kind), value.name])
        elif not self._is_repeat(value):
            self._add_object(value, depth + 1)

    def _is_repeat(self, value: object) -> bool:
        if seen := self._seen.get(id(value)):
            self.facts.append(["as", seen[0]])
            return True
        self._seen[id(value)] = len(self._seen), value
        return False

    def _add_items(self, items: dict[Any, Any], ignored: set[str], depth: int) -> None:
        names = sorted(items.keys() - ignored, key=repr)
        self.facts.append({0: len(names)})
        for name in names:
            self.add(name, depth + 1)
            self.add(items.get(name), depth + 1)

    def _add_object(self, value: Any, depth: int) -> None:
        if isinstance(value, torch.nn.Module):
            self._add_module(value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value, depth)
        elif isinstance(value, PreTrainedConfig):
            self.facts.append([_name(type(value)), value.model_type])
            self._add_items(vars(value), _CONFIG, depth)
        elif isinstance(value, type):
            self.facts.append([_name(value), _forward_code(value)])
        elif isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self.facts.append([_name(value), _code_digest(value.__code__)])
            self.add((value.__defaults__, value.__kwdefaults__, cells), depth)
        elif isinstance(value, types.MethodType):
            self.add((value.__func__, value.__self__), depth)
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords), depth)
        elif isinstance(value, types.BuiltinFunctionType):
            self.add((value.__module__, value.__qualname__, value.__self__), depth)
        elif isinstance(value, types.ModuleType):
            self.facts.append([value.__name__])
        elif _is_all_attributes(value):
            self.add((type(value), vars(value)), depth)
        else:
            raise UnsureError(f"the model holds a {_name(type(value))}, whose state is hidden")

    def _add_module(self, module: torch.nn.Module) -> None:
        if module.training:
            raise UnsureError("the model is in training mode; call model.eval()")
        self.modules.append(module)
        self.add(type(module))
        state, adapter_names = vars(module), getattr(type(module), "adapter_layer_names", ())
        if isinstance(module, PreTrainedModel):
            ignored = _WHOLE_MODEL | {name for name in state if name.startswith("_")}
        elif "rope_type" in state:
            ignored = _ANY_MODULE | _longrope_state(module)
        else:
            ignored = _ADAPTER_LAYER if adapter_names else _ANY_MODULE
        self._add_items(state, ignored, 0)
        # Children stay in their order, which in a container is that of their use.
        outer = self._in_adapter
        for members in module._parameters, module._buffers, module._modules:
            for name, member in tuple(members.items()):
                if members is not module._buffers or name not in ignored:
                    self._in_adapter = outer or name in adapter_names
                    self.facts.append(name)
                    self.add(member)
        self._in_adapter = outer
        self.facts.append([])

    def _add_tensor(self, tensor: torch.Tensor, depth: int) -> None:
        self.facts.append([tensor.dtype, tuple(tensor.shape)])
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            # Quantized weights keep their scales, or all their data, in attributes.
            self.add(type(tensor))
            self._add_items(vars(tensor), {"_is_hf_initialized", "_is_param"}, depth)
            if hasattr(tensor, "__tensor_flatten__"):
                return
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise UnsureError(f"the data of its {type(tensor).__name__} weights is hidden")
        if tensor.is_meta:
            raise UnsureError("some weights are offloaded, and cannot be read")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise UnsureError("some weights are sparse or packed, and cannot be read")
        (self.adapter if self._in_adapter else self.weights).append(tensor)


def _is_all_attributes(value: object) -> bool:
    """Whether `vars` shows its whole state, which a base written in C or with slots would hide."""
    if isinstance(value, types.SimpleNamespace):
        return True
    return hasattr(value, "__dict__") and all(
        cls.__basicsize__ <= _Walk.__basicsize__ and not vars(cls).get("__slots__")
        for cls in type(value).__mro__
    )
