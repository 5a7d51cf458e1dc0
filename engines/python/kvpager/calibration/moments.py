"""Measures all that CSKV's loss needs to know of a text, in memory that does not grow with it."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ..errors import UnsupportedError
from . import Progress
from .passages import Passages
from .replay import NR_SINKS, replay
from .sites import Site, hooked

# The share of a metric that weighs all directions alike, for what the text did not exercise.
_EVEN_SHARE = 0.02
# What the weights alone suggest counts as much as this many tokens for each channel.
_PRIOR_TOKENS = 0.25
# Keep a matrix invertible: relative to its mean diagonal, and where that is zero.
_RIDGE, _TINY = 1e-6, 1e-20


@dataclass(frozen=True)
class Moments:
    """Of one site's rows, without the sinks, which stay exact and are unlike the rest."""

    # [hidden]. The root of the mean magnitude of each channel of the projection's input.
    input_scales: torch.Tensor
    mean: torch.Tensor
    covariance: torch.Tensor
    # An error e in a folded row moves the model's predictions by about e @ metric @ e.
    metric: torch.Tensor


def measure(
    model: PreTrainedModel, sites: list[Site], passages: Passages, seed: int, progress: Progress
) -> dict[Site, Moments]:
    generator = torch.Generator().manual_seed(seed)
    sums = {site: _Sums(site) for site in sites}
    for done, ids in enumerate(passages.ids):
        progress("reading the text", done, len(passages.ids))
        _add_passage(model, sums, ids, generator)
    progress("reading the text", len(passages.ids), len(passages.ids))
    return {site: sums.pop(site).moments(passages.nr_tokens) for site in sites}


class _Sums:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._nr_rows = 0
        self._magnitudes = torch.zeros((), dtype=torch.float64)
        self._rows = torch.zeros(site.width, dtype=torch.float64)
        self._products = torch.zeros(site.width, site.width, dtype=torch.float64)
        self._gradient_products = torch.zeros_like(self._products)

    def add_inputs(self, inputs: torch.Tensor) -> None:
        self._magnitudes = self._magnitudes + inputs[0, NR_SINKS:].float().abs().sum(0).cpu()

    def add_states(self, states: torch.Tensor) -> None:
        rows = self._finite_rows(states)
        self._nr_rows += len(rows)
        self._rows += rows.sum(0)
        self._products.addmm_(rows.T, rows)

    def add_gradients(self, gradients: torch.Tensor) -> None:
        rows = self._finite_rows(gradients)
        self._gradient_products.addmm_(rows.T, rows)

    def _finite_rows(self, states: torch.Tensor) -> torch.Tensor:
        if not states.isfinite().all():
            raise UnsupportedError(
                f"layer {self._site.layer}'s {self._site.side} or their gradients are not finite "
                f"in {str(states.dtype).removeprefix('torch.')}"
            )
        return self._site.rows(states)[NR_SINKS:]

    def moments(self, nr_distinct: int) -> Moments:
        """The fewer tokens there were, the more it leans on what needs none."""
        width, count = self._site.width, self._nr_rows
        doubt = _PRIOR_TOKENS * width / (_PRIOR_TOKENS * width + nr_distinct)
        input_scales, mean = (self._magnitudes.double() / count).sqrt(), self._rows / count
        scaled = input_scales[:, None] * self._site.weight()
        covariance = _blend(self._products / count - mean.outer(mean), scaled.T @ scaled, doubt)
        identity = torch.eye(width, dtype=torch.float64)
        metric = _blend(self._gradient_products / count, identity, max(doubt, _EVEN_SHARE))
        # A text of one repeated token has a covariance of nothing but rounding errors.
        covariance += _RIDGE**2 * mean.square().sum() * identity
        return Moments(input_scales, mean, covariance, metric)


def _blend(measured: torch.Tensor, prior: torch.Tensor, share: float) -> torch.Tensor:
    """Positive definite, with the trace of `measured`."""
    total = measured.trace().clamp(min=0)
    blend = measured.lerp(prior * (total / (prior.trace() + _TINY)), share)
    blend.diagonal().add_(_RIDGE * total / len(blend) + _TINY)
    return blend


@torch.enable_grad()
def _add_passage(
    model: PreTrainedModel, sums: dict[Site, _Sums], ids: torch.Tensor, generator: torch.Generator
) -> None:
    """With next tokens drawn from the model itself, gradients give its Fisher information."""
    sites = {(site.source, site.side): site for site in sums}
    errors: dict[Site, torch.Tensor] = {}

    def fold(source: int, side: str, states: torch.Tensor) -> torch.Tensor:
        site = sites[source, side]
        sums[site].add_states(states)
        errors[site] = torch.zeros_like(states, requires_grad=True)
        return states + errors[site]

    with hooked(list(sums), lambda site, inputs, _output: sums[site].add_inputs(inputs)):
        logits = replay(model, ids, fold).float()
    loss = torch.nn.functional.cross_entropy(logits, _draw(logits, generator), reduction="sum")
    del logits
    for site, gradients in zip(errors, torch.autograd.grad(loss, [*errors.values()]), strict=True):
        sums[site].add_gradients(gradients)


def _draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A token for each row. torch.multinomial would draw a number for each logit."""
    bounds = logits.detach().softmax(-1).cumsum_(-1)
    points = torch.rand(len(bounds), 1, generator=generator).to(bounds.device) * bounds[:, -1:]
    return torch.searchsorted(bounds, points)[:, 0].clamp(max=bounds.shape[1] - 1)
