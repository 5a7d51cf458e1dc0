"""Moves pages between one rank's host pool and a pager."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache import hicache_storage as hicache
from sglang.version import __version__ as sglang_version

from .._engine_settings import Settings
from ..blocks import BlockStatus, Namespace, Value
from ..errors import InvalidArgumentError, UnsupportedError

# Each rank's.
_DEFAULT_RAM = "1G"
_SOURCE = 'the "kvpager" settings of the storage backend'
# What says how a page's bytes are ordered. Each kind of pool has some of them.
_POOL_TRAITS = (
    "dtype",
    "layout",
    "storage_format_tag",
    "page_size",
    "size_per_token",
    "start_layer",
    "end_layer",
    "layer_num",
    "head_num",
    "head_dim",
    "v_head_dim",
    "head_group_num",
    "kv_lora_rank",
    "qk_rope_head_dim",
)

_logger = logging.getLogger("kvpager")

# A key's buffers.
_Page = list[Value]


class KVPagerStorage(hicache.HiCacheStorage):  # type: ignore[misc]
    """Bad settings fail the start. After it, whatever goes wrong with a page is a miss."""

    def __init__(self, config: hicache.HiCacheStorageConfig, _options: object = None) -> None:
        if config.unified_suffixes or config.unified_pool_plans or config.kv_sharded_store:
            raise UnsupportedError("kvpager takes neither unified keys nor sharded pages")
        self._config = config
        # Ours are under a key of their own, so that a misspelt one is not taken for SGLang's.
        self._settings = Settings.parse((config.extra_config or {}).get("kvpager", {}), _SOURCE)
        if not self._settings.weights:
            raise InvalidArgumentError(
                f"{_SOURCE}: weights is required: a digest of the model's files, "
                "since SGLang has none"
            )
        self._is_zero_copy = bool(config.extra_config.get("interface_v1"))
        self._pager = self._settings.open_pager(
            f"dp{config.dp_rank}-pp{config.pp_rank}-cp{config.attn_cp_rank}-tp{config.tp_rank}",
            _DEFAULT_RAM,
        )
        # Of ranks with equal pages SGLang lets one write, which the others see only in a daemon.
        self.requires_rank_local_backup = not self._pager.has_daemon
        self._space: Namespace | None = None
        self._complaints: set[tuple[str, type]] = set()

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config = self._config
        layout = [
            f"sglang {sglang_version} {type(mem_pool_host).__name__}",
            # The two interfaces order a page's parts differently.
            "zero-copy" if self._is_zero_copy else "flat",
            *(f"{name}={getattr(mem_pool_host, name, None)}" for name in _POOL_TRAITS),
            f"pp={config.pp_rank}/{config.pp_size} cp={config.attn_cp_rank}/{config.attn_cp_size}",
            f"dcp={config.dcp_rank}/{config.dcp_size}",
        ]
        self._space = self._pager.namespace(
            self._settings.weights,
            layout=" ".join(layout),
            tenant=self._settings.tenant,
            # It ends in the cache's real dtype, where the pool has only bytes.
            salt=config.model_name or "",
            rank=0 if config.is_rank_replicated else config.tp_rank,
            nr_ranks=config.tp_size,
        )

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != hicache.PoolName.KV:
            raise UnsupportedError(
                f'kvpager stores keys and values, but this model also has a "{host_pool_name}" pool'
            )

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        try:
            return self._open().probe(keys, chain=True, parent=_parent(extra_info)).nr_leading
        except Exception as error:
            self._complain("look up", error)
            return 0

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._read(keys, lambda: self._in_pool(len(keys), host_indices), extra_info)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._write(keys, lambda: self._in_pool(len(keys), host_indices), extra_info)

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        found = self._read(keys, lambda: self._flat(target_locations), None)
        return [target_locations[i] if is_found else None for i, is_found in enumerate(found)]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        return all(self._write(keys, lambda: self._flat([x.contiguous() for x in values]), None))

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """It does raise: the scheduler calls it, and reports a failure to whoever asked."""
        self._open().invalidate()

    def close(self) -> None:
        self._pager.close()

    def _open(self) -> Namespace:
        if self._space is None:
            raise InvalidArgumentError("no host pool has been registered")
        return self._space

    def _read(self, keys: list[str], locate: Callable[[], list[_Page]], extra: Any) -> list[bool]:
        try:
            pages = locate()
            sizes = self._open().get(keys, pages, chain=True, parent=_parent(extra)).sizes
            # A miss has the size 0.
            return [
                size == sum(x.nbytes for x in page) for size, page in zip(sizes, pages, strict=True)
            ]
        except Exception as error:
            self._complain("read", error)
            return [False] * len(keys)

    def _write(self, keys: list[str], locate: Callable[[], list[_Page]], extra: Any) -> list[bool]:
        try:
            batch = self._open().put(keys, locate(), chain=True, parent=_parent(extra))
            return [status is BlockStatus.OK for status in batch.statuses]
        except Exception as error:
            self._complain("write", error)
            return [False] * len(keys)

    def _flat(self, tensors: Sequence[torch.Tensor]) -> list[_Page]:
        if self._is_zero_copy:
            raise InvalidArgumentError("flat pages cannot be used with interface_v1")
        return [[tensor] for tensor in tensors]

    def _in_pool(self, nr_pages: int, indices: torch.Tensor) -> list[_Page]:
        pool = self.mem_pool_host
        span = hicache.l3_page_span(pool)
        if not self._is_zero_copy:
            raise InvalidArgumentError("pages in the pool need interface_v1")
        if len(indices) != nr_pages * span:
            raise InvalidArgumentError(f"{len(indices)} indices are not {nr_pages} pages of {span}")
        if not nr_pages:
            return []
        # The pool turns any index into an address.
        starts = indices[::span].tolist()
        if any(start % span or not 0 <= start < pool.logical_size for start in starts):
            raise InvalidArgumentError("an index is not that of a page in the host pool")
        parts = [
            memoryview((ctypes.c_char * size).from_address(address))
            for address, size in zip(*pool.get_page_buffer_meta(indices), strict=True)
        ]
        count = len(parts) // nr_pages
        return [parts[at : at + count] for at in range(0, len(parts), count)]

    def _complain(self, action: str, error: Exception) -> None:
        """Once for each kind, since it may recur with every request."""
        if (action, type(error)) not in self._complaints:
            self._complaints.add((action, type(error)))
            _logger.error("could not %s HiCache pages: %r", action, error)


def _parent(extra_info: Any) -> str:
    return str(extra_info.prefix_keys[-1]) if extra_info and extra_info.prefix_keys else ""
