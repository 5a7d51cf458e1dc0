"""Refuses, at the engine's start, what the connector could not serve correctly."""

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from ..errors import InvalidArgumentError, UnsupportedError

# By name, because releases differ in which they have. Subclasses keep or restore blocks otherwise.
_PLAIN = {"AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec", "FullAttentionManager"}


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
    _check_model(config)


def _check_model(config: VllmConfig) -> None:
    """vLLM turns its own prefix cache off where a hit would be wrong, yet asks a connector."""
    model, has_own_cache = config.model_config, config.cache_config.enable_prefix_caching
    if model.is_diffusion:
        raise UnsupportedError("kvpager does not support diffusion models")
    if not model.is_prefix_caching_supported:
        raise UnsupportedError(
            "kvpager needs a model whose prefixes vLLM can cache: a causal decoder, "
            "without MEAN, CLS or STEP pooling"
        )
    if model.use_mla and config.device_config.device_type == "cpu" and not has_own_cache:
        raise UnsupportedError(
            "kvpager supports latent attention on the CPU only with vLLM's own prefix caching, "
            "which is off"
        )
    # Only a worker has the layers.
    layers = config.compilation_config.static_forward_context.values()
    if any(isinstance(x, PrefillPrefixLMAttention) for x in layers):
        raise UnsupportedError("kvpager needs causal attention, but this model's looks ahead")


def layer_specs(cache: KVCacheConfig) -> dict[str, KVCacheSpec]:
    """By layer. Raises unless a prefix's blocks are all there is to restore, and all are kept."""
    if (nr_groups := len(cache.kv_cache_groups)) != 1:
        raise UnsupportedError(f"kvpager needs one KV cache group, but the model has {nr_groups}")
    (group,) = cache.kv_cache_groups
    # In 0.32 a spec also says which blocks are kept; by 0.35 a group's manager does.
    if hasattr(group, "manager_cls"):
        specs, kinds = dict(group.kv_cache_specs), {group.manager_cls.__name__}
    else:
        alike = dict.fromkeys(group.layer_names, group.kv_cache_spec)
        specs, kinds = dict(getattr(group.kv_cache_spec, "kv_cache_specs", alike)), set()
    kinds |= {type(x).__name__ for x in specs.values()}
    if others := sorted(kinds - _PLAIN):
        raise UnsupportedError(
            f"kvpager needs attention that keeps every block, but the model has a {others[0]}"
        )
    return specs
