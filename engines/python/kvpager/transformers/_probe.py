"""Learns a model's geometry by watching a short forward pass, and refuses what would go wrong.

Configurations name the same thing in many ways and leave much out. What a model passes to its
cache, its mask builder and its attention function is the truth.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from .. import _abi
from .._batch import LayerShape
from .._torch import HOST, check_tensor
from ..errors import UnsupportedError, first_line
from . import _dispatch
from ._layer import make_layers
from ._placeholders import PagedMask, PagedStates, check_placeholders

_NR_TOKENS = 3
_SERVED_TENSORS = {"s_aux", "position_ids", "cache_position"}


@dataclass(frozen=True)
class Geometry:
    dtype: torch.dtype
    device: torch.device
    # One entry per attention call, in the order of the calls.
    layers: tuple[LayerShape, ...]
    # The layer_idx under which the model cached what each call reads.
    sources: tuple[int, ...]
    # Where DynamicCache starts to drop tokens that the model's masks leave visible, if it does.
    unmasked_window: int | None
    # Whether pads before a row's first token can change its keys and values.
    counts_columns: bool

    @property
    def token_elements(self) -> int:
        """In the keys and values of one token."""
        own = (shape for shape in self.layers if not shape.shares_back)
        return sum(shape.nr_kv_heads * (shape.key_dim + shape.value_dim) for shape in own)

    @property
    def token_bytes(self) -> int:
        return self.token_elements * self.dtype.itemsize


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which the model's forward takes its cache."""
    parameters = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values"):
        if name in parameters:
            return name
    raise UnsupportedError("its forward pass takes no KV cache")


class Watcher(_dispatch.ForwardPass):
    """Stands in for an empty cache. It notes what each layer caches, and attends to nothing."""

    def __init__(self) -> None:
        self.updated: dict[int, tuple[PagedStates, PagedStates]] = {}

    def length(self, layer_idx: int) -> int:
        return self.updated[layer_idx][0].new.shape[2] if layer_idx in self.updated else 0

    def committed_length(self) -> int:
        return 0

    def update(
        self, layer_idx: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[PagedStates, PagedStates]:
        if layer_idx in self.updated:
            raise UnsupportedError(f"it caches layer {layer_idx} twice in one pass")
        self.updated[layer_idx] = PagedStates(layer_idx, keys), PagedStates(layer_idx, values)
        return self.updated[layer_idx]

    def build_mask(self, **arguments: Any) -> object:
        padding = arguments.get("attention_mask")
        return padding if isinstance(padding, PagedMask) else PagedMask(**arguments)

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        return _attend_to_nothing


def _attend_to_nothing(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: PagedStates,
    value: PagedStates,
    *_: Any,
    **__: Any,
) -> tuple[torch.Tensor, None]:
    nr_rows, nr_heads, nr_columns, _dim = query.shape
    return query.new_zeros(nr_rows, nr_columns, nr_heads, value.new.shape[3]), None


def watch(model: PreTrainedModel, watcher: Watcher, **inputs: torch.Tensor) -> None:
    """Runs a forward pass that leaves no trace but in `watcher`."""
    cache = {cache_argument(model): Cache(layers=make_layers(model, watcher))}
    device = model.device
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[] if device == HOST else [device], enabled=model.training),
        torch.autocast(device.type, enabled=False),
    ):
        _dispatch.run(watcher, model.forward, **inputs, **cache, use_cache=True)


class _Probe(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.layers: list[LayerShape] = []
        self.sources: list[int] = []
        self.dtypes: set[torch.dtype] = set()
        self.counts_columns = False

    def length(self, layer_idx: int) -> int:
        # A layer that asks, as for Llama 4's temperature, is told the columns with their pads.
        self.counts_columns |= bool(self.updated)
        return super().length(layer_idx)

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
        check_placeholders(key, value, attention_mask)
        attention_mask.first_columns()
        self.counts_columns |= not attention_mask.is_causal_or_sliding
        if (key, value) != self.updated[key.layer_idx]:
            raise UnsupportedError("it does not attend to the keys and values as it cached them")
        for name, option in options.items():
            if isinstance(option, torch.Tensor) and name not in _SERVED_TENSORS:
                raise UnsupportedError(f"its attention takes `{name}`, which the kernels lack")
        for name, tensor in ("queries", query), ("keys", key.new), ("values", value.new):
            check_tensor(name, tensor, self._device)
            if tensor.ndim != 4 or (tensor.shape[0], tensor.shape[2]) != (1, _NR_TOKENS):
                raise UnsupportedError(f"its {name} are not one vector per token and head")
            if tensor.shape[3] > _abi.MAX_HEAD_DIM:
                raise UnsupportedError(
                    f"its head size is {tensor.shape[3]}, above the limit of {_abi.MAX_HEAD_DIM}"
                )
        source = key.layer_idx
        shape = LayerShape(
            nr_q_heads=query.shape[1],
            nr_kv_heads=key.new.shape[1],
            key_dim=key.new.shape[3],
            value_dim=value.new.shape[3],
            window=attention_mask.window,
            shares_back=len(self.sources) - self.sources.index(source)
            if source in self.sources
            else 0,
        )
        _check_formula(eager, module, shape, options, self._device)
        self.layers.append(shape)
        self.sources.append(source)
        self.dtypes |= {key.new.dtype, value.new.dtype}
        return _attend_to_nothing(module, query, key, value)


def _check_formula(
    eager: _dispatch.Function,
    module: torch.nn.Module,
    shape: LayerShape,
    options: dict[str, Any],
    device: torch.device,
) -> None:
    """Raises unless the layer's own attention computes what the kernels would, given `options`."""
    generator = torch.Generator(HOST).manual_seed(0)
    draw = functools.partial(torch.randn, dtype=torch.float32, device=HOST, generator=generator)
    scale = options.get("scaling") or shape.key_dim**-0.5
    query = draw(1, shape.nr_q_heads, _NR_TOKENS, shape.key_dim) / (scale * shape.key_dim**0.5)
    key = draw(1, shape.nr_kv_heads, _NR_TOKENS, shape.key_dim)
    value = draw(1, shape.nr_kv_heads, _NR_TOKENS, shape.value_dim)
    # The last query's logits lie near 20, where a cap shows; the others' near 0, where a sink does.
    query[..., 0], key[..., 0] = 0, 20 / scale
    query[..., -1, 0] = 1
    mask = query.new_full((1, 1, _NR_TOKENS, _NR_TOKENS), -1e9).triu(1)

    group = shape.nr_q_heads // shape.nr_kv_heads
    logits = scale * query @ key.repeat_interleave(group, 1).mT
    if softcap := options.get("softcap"):
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits + mask
    total = logits.logsumexp(-1, keepdim=True)
    if (sinks := options.get("s_aux")) is not None:
        total = torch.logaddexp(total, sinks.float().cpu().view(1, -1, 1, 1))
    ours = ((logits - total).exp() @ value.repeat_interleave(group, 1)).transpose(1, 2)

    # Some models take their dropout rate from the module; a step refuses dropout when it runs.
    if not (module.training and options.get("dropout")):
        theirs = eager(module, *(x.to(device) for x in (query, key, value, mask)), **options)[
            0
        ].cpu()
        if theirs.shape != ours.shape or not torch.allclose(theirs.float(), ours, atol=2e-2):
            raise UnsupportedError("its attention is not a plain, capped or sink softmax")


def measure(model: PreTrainedModel) -> Geometry:
    probe = _Probe(model.device)
    try:
        watch(model, probe, input_ids=torch.ones(1, _NR_TOKENS, dtype=torch.long, device=HOST))
    except (UnsupportedError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        detail = f"{type(error).__name__}: {first_line(error)}"
        raise UnsupportedError(
            "it does not leave its cached keys, values and mask to transformers' attention "
            f"interface ({detail})"
        ) from error
    if not probe.layers:
        raise UnsupportedError("it does not use transformers' attention interface")
    if set(probe.sources) != set(probe.updated):
        raise UnsupportedError("it caches state that its attention does not read")
    dtype = probe.dtypes.pop() if len(probe.dtypes) == 1 else torch.float32
    return Geometry(
        dtype,
        model.device,
        tuple(probe.layers),
        tuple(probe.sources),
        _unmasked_window(model, probe),
        probe.counts_columns or "position_ids" not in inspect.signature(model.forward).parameters,
    )


def _unmasked_window(model: PreTrainedModel, probe: _Probe) -> int | None:
    dense = DynamicCache(config=model.config).layers
    windows = [
        getattr(dense[source], "sliding_window", None)
        for shape, source in zip(probe.layers, probe.sources, strict=True)
        if not shape.window and source < len(dense)
    ]
    return min(filter(None, windows), default=None)
