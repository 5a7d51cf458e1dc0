"""A connector that keeps vLLM's prefix blocks in a pager. vLLM imports it by name."""

try:
    from .connector import KVPagerConnector
except ModuleNotFoundError as error:
    if error.name not in ("torch", "vllm", "xxhash"):
        raise
    raise ModuleNotFoundError(
        f"kvpager.vllm needs {error.name}: install kvpager's `vllm` extra in vLLM's environment",
        name=error.name,
    ) from None

__all__ = ["KVPagerConnector"]
