"""LoRC: truncated SVD of the key and value weights, with more rank for shallow layers."""

import torch

from ..errors import UnsupportedError
from . import Progress
from .factors import Factors, balance, truncate
from .ranks import allot
from .sites import Site

# docs/calibrate.md has the measurements behind these three.
# What keys give to values: the lesser of these shares, of what is kept and of what is not.
_GIFT = 0.4, 0.8
# The first layer's rank less the last one's, as a share of the lesser of those two.
_SPREAD = 0.5
# Values stay whole in the layers whose weight is within this times `keep` of the first layer's.
_WHOLE = 0.4
# Of a matrix that is singular.
_MAX_CONDITION = 1e8


def _check_linear(sites: list[Site]) -> None:
    for site in sites:
        if not site.is_linear:
            raise UnsupportedError(
                f"layer {site.layer}'s {site.side} are no linear function of its input (they pass "
                "through a norm or the like), so LoRC's SVD does not describe them; use cskv"
            )


def fit(sites: list[Site], keep: float, progress: Progress) -> dict[Site, Factors]:
    _check_linear(sites)
    ranks = allot(_worths(sites, keep, _depth_weights(sites, progress)), keep, may_rise=False)
    projections = {}
    for done, site in enumerate(sites, 1):
        weight = site.weight()
        factors = truncate(weight, ranks[site], site.bias())
        identity = torch.eye(site.width, dtype=weight.dtype)
        projections[site] = balance(factors, site.side, weight.T @ weight, identity)
        progress("factoring", done, len(sites))
    return projections


def _depth_weights(sites: list[Site], progress: Progress) -> dict[int, float]:
    """Each layer's log condition numbers summed to the last layer, centred, with a range of 1."""
    logs = dict.fromkeys((site.layer for site in sites), 0.0)
    for done, site in enumerate(sites, 1):
        singular = torch.linalg.svdvals(site.weight())
        condition = (singular[0] / singular[-1]).nan_to_num(1).clamp(max=_MAX_CONDITION)
        logs[site.layer] += float(condition.log())
        progress("condition numbers", done, len(sites))
    sums = torch.tensor(list(logs.values()), dtype=torch.float64).flip(0).cumsum(0).flip(0)
    weights = (sums - sums.mean()) / (float(sums[0] - sums[-1]) or 1)
    return dict(zip(logs, weights.tolist(), strict=True))


def _worths(sites: list[Site], keep: float, weights: dict[int, float]) -> dict[Site, torch.Tensor]:
    """A latent is worth its distance below the rank that its site should have."""
    gift = min(_GIFT[0] * keep, _GIFT[1] * (1 - keep))
    spread = _SPREAD * min(keep, 1 - keep)
    threshold = max(weights.values()) - _WHOLE * keep
    worths = {}
    for site in sites:
        share = keep + (gift if site.side == "values" else -gift) + spread * weights[site.layer]
        if site.side == "values" and weights[site.layer] > threshold:
            share += 1
        worths[site] = share - torch.arange(site.width, dtype=torch.float64) / site.width
    return worths
