"""Shares a budget of latents among sites, in ranks that fill the pager's pages."""

import heapq
import itertools
import logging
import math
from collections.abc import Mapping
from fractions import Fraction

import torch

from .._abi import MAX_HEAD_DIM
from ..errors import InvalidArgumentError
from .sites import Site

_log = logging.getLogger(__name__)

# Storage pads values to these multiples, and int4 keys too.
_UNITS = {"keys": 8, "values": 16}


def budget(sites: list[Site], keep: float) -> int:
    """The latents that one token may have in all. Raises unless each site can have one."""
    nr_elements = sum(site.width for site in sites)
    nr_latents = math.floor(keep * nr_elements + 1e-6)
    if nr_latents < len(sites):
        least = math.ceil(1e4 * len(sites) / nr_elements) / 1e4
        raise InvalidArgumentError(
            f"keeping {keep:g} leaves some layer no latent at all; this model needs {least:g}"
        )
    return nr_latents


def allot(
    worths: Mapping[Site, torch.Tensor], keep: float, may_rise: bool = True
) -> dict[Site, int]:
    """Buys the latents of most worth. Each site's worths are [width], and fall along it.

    Unless ranks `may_rise`, no site keeps a greater share than the layer before it.
    """
    sites = list(worths)
    left = budget(sites, keep)
    ladders = _ladders(sites, left)
    ranks = {site: ladders[site].pop() for site in sites}
    left -= sum(ranks.values())
    offers: list[tuple[float, int]] = []

    def offer(index: int) -> None:
        site = sites[index]
        if ladders[site]:
            worth = float(worths[site][ranks[site] : ladders[site][-1]].mean())
            heapq.heappush(offers, (-worth, index))

    for index in range(len(sites)):
        offer(index)
    while offers:
        index = heapq.heappop(offers)[1]
        site = sites[index]
        rank = ladders[site].pop()
        if rank - ranks[site] <= left:
            left -= rank - ranks[site]
            ranks[site] = rank
            offer(index)
    _fill_slices(ranks, may_rise)
    return ranks


def _fill_slices(ranks: dict[Site, int], may_rise: bool) -> None:
    """A layer's keys and values are cut into as many slices as the greater rank needs."""
    shares = dict.fromkeys(_UNITS, Fraction(1))
    for _layer, group in itertools.groupby(list(ranks), lambda site: site.layer):
        pair = list(group)
        for site in pair:
            ranks[site] = max(min(ranks[site], int(shares[site.side] * site.width)), 1)
        nr_slices = _nr_slices(max(ranks[site] for site in pair))
        for site in pair:
            if (unit := _UNITS[site.side] * nr_slices) < ranks[site] < site.width:
                ranks[site] -= ranks[site] % unit
            if not may_rise:
                shares[site.side] = Fraction(ranks[site], site.width)


def _ladders(sites: list[Site], nr_latents: int) -> dict[Site, list[int]]:
    """The ranks that each site may have, falling. They waste nothing if the budget allows it."""
    units = _UNITS
    while sum(min(units[site.side], site.width) for site in sites) > nr_latents:
        units = {side: max(unit // 2, 1) for side, unit in units.items()}
    if units != _UNITS:
        _log.warning("ranks this low are padded in storage, which saves less than was asked for")
    return {site: _ladder(site.width, units[site.side]) for site in sites}


def _ladder(width: int, unit: int) -> list[int]:
    return [width, *(r for r in range(width - 1, 0, -1) if r % (unit * _nr_slices(r)) == 0)]


def _nr_slices(rank: int) -> int:
    """A rank above the kernels' widest head is stored in equal slices, each padded."""
    return math.ceil(rank / MAX_HEAD_DIM)
