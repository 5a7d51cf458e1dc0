"""A prefix cache for llama-cpp-python's `Llama.set_cache`."""

from .cache import PrefixCache

__all__ = ["PrefixCache"]
