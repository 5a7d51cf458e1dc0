"""Quality against memory, from a report of `eval`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from ..errors import InvalidArgumentError
from ..evaluation.report import Row
from ..evaluation.specs import AUTO, PROJECTIONS, REFERENCE, Spec

_MARKERS = "osD^vP"
# Perplexity's axis is linear up to this change, and logarithmic beyond.
_LINEAR_CHANGE = 0.02


def _series(rows: list[Row]) -> dict[str, list[Row]]:
    """Rows that differ only in size form a line. An evictor's has its best quant= at each size."""
    points: dict[str, dict[str, Row]] = {}
    for row in sorted(rows, key=lambda row: -row["kl"]["mean"]):
        spec = Spec.parse(row["policy"])
        sized = spec.without("quant") if spec.has("ratio", "budget") else spec
        line = sized.without("ratio", "budget", "quant", "nbits", "keep", PROJECTIONS)
        points.setdefault(str(line), {})[str(sized)] = row
    return {
        name: sorted(points[name].values(), key=lambda row: row["compression"])
        for name in sorted(points, key=lambda name: (name != AUTO, name))
    }


def _draw(axes: Axes, series: dict[str, list[Row]], figure_of: Callable[[Row], Any]) -> None:
    colours = colormaps["tab10"]
    for index, (name, rows) in enumerate(series.items()):
        figures = [figure_of(row) for row in rows]
        bars = [
            [0 if x[end] is None else abs(x[end] - x["mean"]) for x in figures]
            for end in ("low", "high")
        ]
        is_auto = name == AUTO
        is_evictor = Spec.parse(rows[0]["policy"]).has("ratio", "budget")
        axes.errorbar(
            [row["compression"] for row in rows],
            [x["mean"] for x in figures],
            bars,
            label=name,
            color="black" if is_auto else colours(index % colours.N),
            marker=_MARKERS[index % len(_MARKERS)],
            markersize=4,
            linestyle="-" if is_evictor else ":",
            linewidth=2.2 if is_auto else 1,
            elinewidth=0.6,
            zorder=3 if is_auto else 2,
        )
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("smaller than a dense 16-bit cache")
    axes.grid(alpha=0.25)


def draw_quality(report: Mapping[str, Any]) -> Figure:
    series = _series([row for row in report["rows"] if row["policy"] != REFERENCE])
    if not series:
        raise InvalidArgumentError("the report has nothing to draw but the full cache")
    check = report["retrieval_check"]
    nr_panels = 3 if check else 2
    figure = Figure(figsize=(4.4 * nr_panels, 5.6), layout="constrained")
    kl, perplexity, *rest = figure.subplots(1, nr_panels)

    _draw(kl, series, lambda row: row["kl"])
    kl.set_title("KL divergence from the full cache, nats")
    if any(row["kl"]["mean"] > 0 for rows in series.values() for row in rows):
        kl.set_yscale("log", nonpositive="mask")
    _draw(perplexity, series, lambda row: row["perplexity_change"])
    perplexity.set_title("change in perplexity")
    perplexity.set_yscale("symlog", linthresh=_LINEAR_CHANGE, linscale=0.5)
    perplexity.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for retrieval in rest:
        _draw(retrieval, series, lambda row: row["retrieval"]["accuracy"])
        retrieval.axhline(check["full_cache"], color="grey", linestyle="--", linewidth=1)
        validity = "" if check["valid"] else "; does not count"
        retrieval.set_title(f"retrieval (dashed: full cache{validity})")
        retrieval.set_ylim(-0.03, 1.03)
        retrieval.yaxis.set_major_formatter(PercentFormatter(1))

    nr_columns = min(len(series), math.floor(1.7 * nr_panels))
    figure.legend(
        *kl.get_legend_handles_labels(), loc="outside lower center", ncols=nr_columns, frameon=False
    )
    figure.suptitle(
        f"{report['model']}, prompts of {report['context']} tokens; best quant= measured"
    )
    return figure
