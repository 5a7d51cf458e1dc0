"""Measures what cache policies cost in quality, for `python -m kvpager eval`."""
