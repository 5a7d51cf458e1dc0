"""Refuses, at the engine's start, what the connector could not serve correctly."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    MLAAttentionSpec,
    UniformTypeKVCacheSpecs,
)

from ..errors import InvalidArgumentError, UnsupportedError


def check_engine(config: VllmConfig) -> None:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy != "recompute":
        raise InvalidArgumentError(
            'kvpager needs "kv_load_failure_policy": "recompute" in --kv-transfer-config: '
            "otherwise a block that is evicted just before its load fails the request"
        )
    if not (algorithm := config.cache_config.prefix_caching_hash_algo).startswith("sha256"):
        raise InvalidArgumentError(
            f"kvpager names blocks by vLLM's hashes, and {algorithm} can be made to collide: "
            "choose sha256 or sha256_cbor for --prefix-caching-hash-algo"
        )
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise UnsupportedError("kvpager does not support context parallelism")
    if parallel.distributed_executor_backend == "external_launcher":
        raise UnsupportedError("kvpager needs one scheduler for all ranks, not external_launcher")
    if (device := config.device_config.device_type) not in ("cpu", "cuda"):
        raise UnsupportedError(f"kvpager moves blocks of the CPU and of CUDA, not of {device}")


def layer_specs(cache: KVCacheConfig) -> dict[str, KVCacheSpec]:
    """By layer. Raises unless a prefix's blocks are all there is to restore, and all are kept."""
    specs: dict[str, KVCacheSpec] = {}
    for group in cache.kv_cache_groups:
        spec = group.kv_cache_spec
        is_mixed = isinstance(spec, UniformTypeKVCacheSpecs)
        specs |= {x: spec.kv_cache_specs[x] if is_mixed else spec for x in group.layer_names}
    for name, spec in specs.items():
        if type(spec) not in (FullAttentionSpec, MLAAttentionSpec) or spec.non_causal:
            raise UnsupportedError(
                f"kvpager needs causal attention that keeps every block, but {name} has a "
                f"{type(spec).__name__}"
            )
    if (nr_groups := len(cache.kv_cache_groups)) != 1:
        raise UnsupportedError(f"kvpager needs one KV cache group, but the model has {nr_groups}")
    return specs
