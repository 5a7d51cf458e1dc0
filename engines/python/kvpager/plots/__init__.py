"""The pictures of `python -m kvpager plot`. They need matplotlib, from the `plot` extra."""
