"""A KV cache for Hugging Face transformers that lives in the pager."""

try:
    from ._kept import KeptTokens
    from .cache import PagedCache
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers", "xxhash"):
        raise
    raise ModuleNotFoundError(
        f"kvpager.transformers needs {error.name}: install kvpager's `transformers` extra, "
        "as in pip install '.[transformers]'",
        name=error.name,
    ) from None

__all__ = ["KeptTokens", "PagedCache"]
