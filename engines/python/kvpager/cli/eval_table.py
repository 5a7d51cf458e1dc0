"""Prints `eval`'s reports as tables, which are also Markdown."""

from collections.abc import Callable, Mapping
from typing import Any

from ..evaluation.intervals import CONFIDENCE, Estimate
from ..evaluation.report import Row
from ..evaluation.specs import FORGETFUL
from .common import format_size

Columns = dict[str, Callable[[Row], str]]


def _interval(estimate: Estimate, style: str) -> str:
    mean = format(estimate["mean"], style)
    if estimate["low"] is None:
        return mean
    return f"{mean} ({estimate['low']:{style}}, {estimate['high']:{style}})"


def _optional(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _table(columns: Columns, rows: list[Row]) -> str:
    lines = [list(columns), *([cell(row) for cell in columns.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def quality_table(report: Mapping[str, Any]) -> str:
    columns: Columns = {
        "policy": lambda row: row["policy"],
        "smaller": lambda row: f"{row['compression']:.2f}x",
        "resident": lambda row: format_size(row["resident_bytes"]),
        "prefill peak": lambda row: _optional(row["prefill_peak_share"], ".0%"),
        "ms/token": lambda row: _optional(row["decode_ms_per_token"], ".2f"),
        "perplexity": lambda row: f"{row['perplexity']:.2f}",
        "change": lambda row: _interval(row["perplexity_change"], "+.1%"),
        "KL": lambda row: _interval(row["kl"], ".4f"),
    }
    if any(row["read_share"] is not None for row in report["rows"]):
        columns["read"] = lambda row: _optional(row["read_share"], ".1%")
    if any(row["versus_auto"] for row in report["rows"]):
        columns["KL / auto's"] = lambda row: (
            _interval(row["versus_auto"]["kl_ratio"], ".2f") if row["versus_auto"] else ""
        )
    notes = [
        f"{report['model']}: {report['passages']} passages of {report['context']} tokens, each "
        f"continued for {report['continuation']}. In brackets: {CONFIDENCE:.0%} intervals.",
        "Sizes are against a dense 16-bit cache. ms/token is CPU time spent in the library.",
    ]
    if check := report["retrieval_check"]:
        columns["retrieval"] = lambda row: _interval(row["retrieval"]["accuracy"], ".0%")
        columns["by turn"] = lambda row: " ".join(
            f"{100 * x:.0f}" for x in row["retrieval"]["by_turn"]
        )
        verdict = "counts" if check["valid"] else "DOES NOT COUNT: " + "; ".join(check["problems"])
        notes.append(
            f"Retrieval {verdict}. Of {check['cases']} cases the full cache gets "
            f"{check['full_cache']:.0%}, and {FORGETFUL} {check['streaming']:.0%}."
        )
    return "\n".join([_table(columns, report["rows"]), "", *notes])


def capacity_table(report: Mapping[str, Any]) -> str:
    columns: Columns = {
        "policy": lambda row: row["policy"],
        "sequences": lambda row: str(row["sequences"]),
        "smaller": lambda row: f"{row['compression']:.2f}x",
        "tokens/s": lambda row: f"{row['tokens_per_second']:.0f}",
        "per CPU second": lambda row: f"{row['tokens_per_cpu_second']:.0f}",
        "peak RAM": lambda row: format_size(row["resident_peak_bytes"]),
    }
    return (
        f"{_table(columns, report['rows'])}\n\n{report['model']} in "
        f"{format_size(report['budget_bytes'])}: prompts of {report['context']} tokens, then "
        f"{report['continuation']} steps on {report['threads']} threads."
    )
