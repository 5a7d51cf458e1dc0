"""CSKV: factors from an activation-aware SVD, trained layer by layer to reconstruct the cache.

With R = I - down @ up, the mean weighted squared error of a site's rows is
trace(R.T @ covariance @ R @ metric). Each step therefore sees the whole text.
"""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from . import Progress
from .factors import Factors, balance, truncate
from .moments import Moments, measure
from .passages import Passages
from .ranks import allot
from .replay import NR_SINKS, replay
from .sites import Site

# Training ends once a step takes less than this share off the loss.
_LEAST_GAIN = 1e-5


@dataclass(frozen=True)
class Result:
    projections: dict[Site, Factors]
    # On the held-out text, as shares of the loss of keeping nothing but the offsets.
    initial_loss: float
    trained_loss: float


def fit(
    model: PreTrainedModel,
    sites: list[Site],
    keep: float,
    training: Passages,
    held_out: Passages,
    *,
    nr_steps: int,
    seed: int,
    progress: Progress,
) -> Result:
    moments = measure(model, sites, training, seed, progress)
    ranks = allot({site: spectrum(moments[site]) for site in sites}, keep)
    initial, trained = {}, {}
    for done, site in enumerate(sites, 1):
        own = moments[site]
        initial[site] = initialize(site, own, ranks[site])
        factors = train(initial[site], own, nr_steps)
        trained[site] = balance(factors, site.side, own.covariance, own.metric)
        progress("training", done, len(sites))
    return Result(trained, *_losses(model, moments, [initial, trained], held_out, progress))


def spectrum(moments: Moments) -> torch.Tensor:
    """What each further latent takes off the least loss that a rank allows."""
    root = torch.linalg.cholesky(moments.metric)
    values: torch.Tensor = torch.linalg.eigvalsh(root.T @ moments.covariance @ root)
    return values.flip(0)


def initialize(site: Site, moments: Moments, rank: int) -> Factors:
    return truncate(moments.input_scales[:, None] * site.weight(), rank, moments.mean)


def loss(factors: Factors, moments: Moments) -> float:
    residual = torch.eye(len(factors.down)) - factors.down @ factors.up
    return float(((moments.covariance @ residual) * (residual @ moments.metric)).sum())


def train(factors: Factors, moments: Moments, nr_steps: int) -> Factors:
    """Descends the gradient of each factor in turn, scaled by the inverse of its Hessian.

    The loss is quadratic in either factor, so such a step needs no learning rate and never
    raises it.
    """
    if factors.rank == len(factors.down):
        return factors
    down, up, identity = factors.down, factors.up, torch.eye(len(factors.down))
    last = loss(factors, moments)
    for _ in range(nr_steps):
        # The gradient is -2 covariance @ R @ weighted.T, and its first factor cancels.
        weighted = up @ moments.metric
        down = down + torch.linalg.solve(weighted @ up.T, weighted @ (identity - down @ up).T).T
        # The gradient is -2 spread @ R @ metric, and its last factor cancels.
        spread = down.T @ moments.covariance
        up = up + torch.linalg.solve(spread @ down, spread @ (identity - down @ up))
        factors = Factors(down, up, factors.offset)
        before, last = last, loss(factors, moments)
        if before - last <= _LEAST_GAIN * before:
            break
    return factors


@torch.no_grad()
def _losses(
    model: PreTrainedModel,
    moments: dict[Site, Moments],
    candidates: list[dict[Site, Factors]],
    passages: Passages,
    progress: Progress,
) -> list[float]:
    """Of each candidate, from the passages' own rows."""
    sites = {(site.source, site.side): site for site in moments}
    sums = torch.zeros(1 + len(candidates), dtype=torch.float64)

    def fold(source: int, side: str, states: torch.Tensor) -> torch.Tensor:
        site = sites[source, side]
        rows = site.rows(states)[NR_SINKS:] - moments[site].mean
        errors = torch.stack([rows, *(rows - rows @ x[site].down @ x[site].up for x in candidates)])
        sums.add_((errors @ moments[site].metric * errors).sum((1, 2)))
        return states

    for done, ids in enumerate(passages.ids, 1):
        replay(model, ids, fold)
        progress("checking on held-out text", done, len(passages.ids))
    return (sums[1:] / sums[0]).nan_to_num(0, 0).tolist()
