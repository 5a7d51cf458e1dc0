"""Fits the low-rank projections that the `cskv` and `lorc` policies read."""

from collections.abc import Callable

# Takes the name of a stage, how many of its parts are done, and how many there are.
Progress = Callable[[str, int, int], None]
