"""Finds the places where a model's cache is projected, and the weights that feed each.

Names only suggest where a layer's keys come from. A short forward pass then compares what that
projection gives with what reaches the cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._batch import LayerShape, Rope
from ..errors import UnsupportedError
from ..transformers import _dispatch
from ..transformers._placeholders import PagedStates
from ..transformers._probe import Geometry, Watcher, measure, watch
from ..transformers._rope import with_rope
from ..transformers._support import check_model

SIDES = ("keys", "values")
_SEPARATE = {"keys": "k_proj", "values": "v_proj"}
# These give all queries, then all keys, then all values.
_FUSED = ("qkv_proj", "c_attn")
_NR_TOKENS = 48
# Relative misfit of a projection. bfloat16 rounds to a third of this.
_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Site:
    """The keys or the values of one layer, with all heads side by side."""

    layer: int
    side: str
    # The layer_idx under which the model caches them.
    source: int
    rope: Rope | None
    projection: torch.nn.Module
    columns: slice
    # [width]. What the model multiplies the projection by: under a norm, on average.
    gain: torch.Tensor
    is_linear: bool

    @property
    def width(self) -> int:
        return len(self.gain)

    def weight(self) -> torch.Tensor:
        """[hidden, width]."""
        weight = self.projection.get_parameter("weight").detach()
        weight = weight if isinstance(self.projection, Conv1D) else weight.T
        return weight[:, self.columns].cpu().double() * self.gain

    def bias(self) -> torch.Tensor:
        bias = self.projection.bias
        if not isinstance(bias, torch.Tensor):
            return torch.zeros_like(self.gain)
        return bias.detach()[self.columns].cpu().double() * self.gain

    def rows(self, states: torch.Tensor) -> torch.Tensor:
        """[token, width] without RoPE, from [1, head, token, dim] at positions from 0."""
        rows = states.detach()[0].cpu().double().transpose(0, 1).clone()
        if self.rope:
            nr_pairs = len(self.rope.frequencies)
            turned = rows[..., : 2 * nr_pairs]
            first, second = (
                (turned[..., ::2], turned[..., 1::2])
                if self.rope.interleaved
                else turned.chunk(2, -1)
            )
            angles = torch.arange(len(rows))[:, None, None] * rows.new_tensor(self.rope.frequencies)
            pairs = torch.complex(first, second) * torch.exp(-1j * angles)
            first[:], second[:] = pairs.real, pairs.imag
        return rows.flatten(1)


def refusal(model: PreTrainedModel, cause: object) -> UnsupportedError:
    return UnsupportedError(f"cannot calibrate {type(model).__name__}: {cause}")


def find_sites(model: PreTrainedModel) -> list[Site]:
    """In the file's order: layers rising, keys before values."""
    _dispatch.install()
    try:
        check_model(model)
        return _find_sites(model, measure(model))
    except UnsupportedError as error:
        raise refusal(model, error) from error


@contextlib.contextmanager
def hooked(sites: list[Site], hook: Callable[..., None]) -> Iterator[None]:
    """Calls `hook(site, input, output)` whenever a site's projection has run."""

    def call(site: Site, _module: object, inputs: tuple[torch.Tensor], output: object) -> None:
        hook(site, inputs[0].detach(), output)

    with contextlib.ExitStack() as hooks:
        for site in sites:
            handle = site.projection.register_forward_hook(functools.partial(call, site))
            hooks.callback(handle.remove)
        yield


class _Survey(Watcher):
    """Notes the module behind each attention call."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[torch.nn.Module] = []

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        attend = super().attention_function(eager)

        def note(module: torch.nn.Module, *args: Any, **options: Any) -> Any:
            self.modules.append(module)
            return attend(module, *args, **options)

        return note


def _find_sites(model: PreTrainedModel, geometry: Geometry) -> list[Site]:
    layers = with_rope(model, geometry)
    config = model.config.get_text_config(decoder=True)
    if not any(shape.rope for shape in layers) and _has_rope(model):
        raise UnsupportedError(
            "its RoPE cannot be taken off its keys, because it is not one fixed turn per position "
            "(as under LongRoPE and dynamic scaling)"
        )
    nr_tokens = min(_NR_TOKENS, getattr(config, "max_position_embeddings", None) or _NR_TOKENS)
    ids = torch.arange(1, nr_tokens + 1)[None] * config.vocab_size // (nr_tokens + 1)
    survey = _Survey()
    watch(model, survey, input_ids=ids[:, :1])
    sites = [
        _named_site(layer, side, geometry.sources[layer], shape, survey.modules[layer])
        for layer, shape in enumerate(layers)
        if not shape.shares_back
        for side in SIDES
    ]
    watcher = Watcher()
    outputs: dict[Site, torch.Tensor] = {}
    with hooked(sites, lambda site, _input, output: outputs.update({site: output})):
        watch(model, watcher, input_ids=ids)
    return [_checked(site, outputs, watcher.updated[site.source]) for site in sites]


def _has_rope(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config(decoder=True)
    return any(getattr(config, name, None) for name in ("rope_parameters", "rotary_dim"))


def _named_site(
    layer: int, side: str, source: int, shape: LayerShape, attention: torch.nn.Module
) -> Site:
    key_width = shape.nr_kv_heads * shape.key_dim
    width = key_width if side == "keys" else shape.nr_kv_heads * shape.value_dim
    fused_start = shape.nr_q_heads * shape.key_dim + (0 if side == "keys" else key_width)
    for name, start in ({_SEPARATE[side]: 0} | dict.fromkeys(_FUSED, fused_start)).items():
        projection = getattr(attention, name, None)
        if projection is None:
            continue
        if type(projection) not in (torch.nn.Linear, Conv1D) or projection.weight.is_meta:
            raise UnsupportedError(
                f"the weights of layer {layer}'s {name} are quantized, adapted or offloaded"
            )
        if not projection.weight.isfinite().all():
            raise UnsupportedError(f"the weights of layer {layer}'s {name} are not finite")
        rope = shape.rope if side == "keys" else None
        columns, gain = slice(start, start + width), torch.ones(width, dtype=torch.float64)
        return Site(layer, side, source, rope, projection, columns, gain, is_linear=True)
    raise UnsupportedError(
        f"layer {layer}'s {side} come from none of {', '.join([_SEPARATE[side], *_FUSED])}"
    )


def _checked(
    site: Site, outputs: Mapping[Site, torch.Tensor], states: tuple[PagedStates, PagedStates]
) -> Site:
    cached = site.rows(states[SIDES.index(site.side)].new)
    if site not in outputs or outputs[site][0, :, site.columns].shape != cached.shape:
        raise UnsupportedError(f"layer {site.layer}'s {site.side} are not those of its projection")
    projected = outputs[site][0, :, site.columns].cpu().double()
    allowed = _TOLERANCE * cached.norm()
    if (projected - cached).norm() <= allowed:
        return site
    gain = ((projected * cached).sum(0) / projected.square().sum(0)).nan_to_num(1)
    return replace(site, gain=gain, is_linear=bool((projected * gain - cached).norm() <= allowed))
