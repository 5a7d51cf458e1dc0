"""A storage backend for SGLang's HiCache. SGLang imports it by name."""

from .storage import KVPagerStorage

__all__ = ["KVPagerStorage"]
