"""A pair of low-rank factors, and the basis in which its latents are stored."""

from dataclasses import dataclass

import torch

# Latents that matter less than this share of the greatest are scaled as if they mattered so much.
_LEAST_SHARE = 1e-8
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Factors:
    """A row x is stored as z = (x - offset) @ down, and read as z @ up + offset."""

    down: torch.Tensor  # [width, rank]
    up: torch.Tensor  # [rank, width]
    offset: torch.Tensor  # [width]

    @property
    def rank(self) -> int:
        return len(self.up)


def truncate(weight: torch.Tensor, rank: int, offset: torch.Tensor) -> Factors:
    """The factors that turn `weight`, [hidden, width], into its truncated SVD."""
    # Unlike a thin SVD, this gives a whole basis where the width exceeds the hidden size.
    basis = torch.linalg.eigh(weight.T @ weight).eigenvectors.flip(1)[:, :rank]
    return Factors(basis, basis.T, offset)


def balance(factors: Factors, side: str, covariance: torch.Tensor, metric: torch.Tensor) -> Factors:
    """The same map, with latents that suit the pager's quantizer.

    Rows have `covariance`, and an error e in one costs e @ metric @ e. The latents become
    uncorrelated, in what they hold and in what their errors cost. Rotation then spreads the
    quantizer's noise evenly, which is best if each latent's variance equals its cost. Values are
    given that way. Keys are given with equal costs, since the pager takes the root for them.
    """
    root = torch.linalg.cholesky(factors.up @ metric @ factors.up.T)
    down, up = factors.down @ root, torch.linalg.solve_triangular(root, factors.up, upper=False)
    variances, basis = torch.linalg.eigh(down.T @ covariance @ down)
    variances = variances.clamp(min=max(_LEAST_SHARE * float(variances[-1]), 1e-30))
    scales = variances**-0.25 if side == "values" else torch.ones_like(variances)
    # Unit variance on average is safe in f16.
    scales = scales * (variances * scales**2).mean().rsqrt()
    # Rotation works in blocks that share a token's step, so each needs large and small latents.
    order = (torch.arange(factors.rank) * _GOLDEN_RATIO).frac().argsort()
    basis, scales = basis[:, order], scales[order]
    return Factors(down @ basis * scales, basis.T @ up / scales[:, None], factors.offset)
