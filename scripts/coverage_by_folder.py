"""Print gcovr's JSON summary by folder, and fail if the total is under a percentage."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary", type=Path)
    parser.add_argument("least_percent", type=float)
    args = parser.parse_args()
    lines: Counter[str] = Counter()
    covered: Counter[str] = Counter()
    for file in json.loads(args.summary.read_text())["files"]:
        folder = str(Path(file["filename"]).parent)
        lines[folder] += file["line_total"]
        covered[folder] += file["line_covered"]
    rows = [(folder, covered[folder], count) for folder, count in sorted(lines.items())]
    for name, hit, count in [*rows, ("total", covered.total(), lines.total())]:
        print(f"{name:<22}{hit:>7} of {count:>6}{100 * hit / max(count, 1):>7.1f}%")
    if not lines or 100 * covered.total() < args.least_percent * lines.total():
        print(f"coverage: under {args.least_percent:g}% of the lines have run", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
