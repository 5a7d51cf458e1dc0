"""Reads back what `eval --json` printed."""

import json
from typing import Any

from ..errors import InvalidArgumentError
from .text_file import read_text


def read_report(path: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        report: dict[str, Any] = json.loads(text)
        is_report = {"model", "context", "retrieval_check"} <= report.keys() and all(
            isinstance(row["policy"], str)
            and row["compression"] > 0
            and {"mean", "low", "high"} <= row["kl"].keys() & row["perplexity_change"].keys()
            for row in report["rows"]
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        is_report = False
    if not is_report:
        raise InvalidArgumentError(f"{path} is not a quality report from `eval --json`")
    return report
