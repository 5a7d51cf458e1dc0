"""Confidence intervals that resample whole passages, since tokens within one are correlated."""

import math
import random
import statistics
from collections.abc import Callable, Sequence

Estimate = dict[str, float | None]

CONFIDENCE = 0.95
_NR_RESAMPLES = 2000


def estimate(statistic: Callable[..., float], *samples: Sequence[float]) -> Estimate:
    """`statistic` of the samples' means, and its interval. Samples are paired, by passage."""
    count = len(samples[0])
    mean = statistic(*map(statistics.fmean, samples))
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    draw, values = random.Random(0), []
    for _ in range(_NR_RESAMPLES):
        picks = draw.choices(range(count), k=count)
        values.append(statistic(*(sum(sample[i] for i in picks) / count for sample in samples)))
    values.sort()
    cut = int(_tail(count) * _NR_RESAMPLES)
    return {"mean": mean, "low": values[cut], "high": values[-1 - cut]}


def _tail(count: int) -> float:
    """The share to cut from each end. Plain percentiles are too narrow for few passages.

    This widens them to match Student's t, whose quantile comes from its expansion in 1/df.
    """
    normal, df = statistics.NormalDist(), count - 1
    z = normal.inv_cdf((1 + CONFIDENCE) / 2)
    t = z + (z**3 + z) / (4 * df) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * df**2)
    return normal.cdf(-t * math.sqrt(count / df))
