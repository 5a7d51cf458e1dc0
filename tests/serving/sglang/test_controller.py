"""The controller that SGLang's engine builds attaches the backend, backs up and prefetches."""

import contextlib
import signal
import threading
from unittest import mock

import pytest
import torch
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_context, get_parallel

from daemons import PATIENCE_SECONDS
from pools import LAYERS, PAGE_TOKENS, content, extra_config, host_pool, indices

# More than one of the controller's batches.
NR_PAGES = 150
TOKENS = list(range(NR_PAGES * PAGE_TOKENS))


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    ranks = dict.fromkeys(("tp_rank", "pp_rank", "attn_dcp_rank"), 0)
    sizes = dict.fromkeys(("tp_size", "pp_size", "attn_dcp_size"), 1)
    with get_context().override_server_args(), get_parallel().override(**ranks, **sizes):
        yield


@contextlib.contextmanager
def attached(extra, seed):
    # The only stand-in: the GPU's pool, which the controller asks for its shape.
    device = mock.Mock(device="cpu", layer_num=LAYERS, dtype=torch.bfloat16)
    device.layer_router.wrapped_view.return_value = None
    device.layer_router.sub_pools.return_value = []
    controller = HybridCacheController(
        mock.Mock(get_kvcache=lambda: device),
        HostPoolGroup([PoolEntry(PoolName.KV, host_pool(seed=seed), device, lambda layer: layer)]),
        PAGE_TOKENS,
        tp_group=None,
        load_cache_event=threading.Event(),
        io_backend="direct",
        storage_backend="dynamic",
        model_name="model",
        storage_backend_extra_config=extra,
    )
    try:
        yield controller
    finally:
        controller.detach_storage_backend()


def back_up(controller):
    keys = get_storage_hash_str(TOKENS, page_size=PAGE_TOKENS)
    controller.write_storage(indices(range(NR_PAGES)), TOKENS, keys, prefix_keys=[])
    return controller.ack_backup_queue.get(timeout=PATIENCE_SECONDS).completed_tokens


def prefetch(controller, tokens):
    """Does the scheduler's part. Returns the pages that arrived."""
    controller.prefetch(CacheRequestHandle("request", 0), tokens, prefix_keys=[])
    operation = controller.prefetch_hit_queue.get(timeout=PATIENCE_SECONDS)
    if not operation.storage_hit_count:
        return []
    operation.host_indices = indices(range(100, 100 + len(operation.hash_value)))
    controller.prefetch_buffer.put(operation)
    nr_tokens = 0
    while not (ack := controller.ack_prefetch_queue.get(timeout=PATIENCE_SECONDS)).completed_req:
        nr_tokens = ack.completed_tokens or nr_tokens
    return content(controller.storage_host_pool, range(100, 100 + nr_tokens // PAGE_TOKENS))


@pytest.mark.parametrize("zero_copy", [True, False], ids=["zero-copy", "flat"])
def test_a_restarted_controller_prefetches_what_was_backed_up(tmp_path, zero_copy):
    extra = extra_config(zero_copy, ram="64M", disk=str(tmp_path), disk_size="64M")
    with attached(extra, 0) as first:
        assert prefetch(first, TOKENS) == []
        assert back_up(first) == len(TOKENS)
    pages = content(first.storage_host_pool, range(NR_PAGES))
    with attached(extra, 1) as second:
        assert prefetch(second, TOKENS) == pages
        assert prefetch(second, TOKENS[: 20 * PAGE_TOKENS + 3] + TOKENS) == pages[:20]


def test_its_threads_outlive_the_daemon(daemon):
    with attached(extra_config(daemon=str(daemon.socket)), 0) as controller:
        assert back_up(controller) == len(TOKENS)
        assert len(prefetch(controller, TOKENS)) == NR_PAGES
        daemon.stop(signal.SIGKILL)
        for _ in range(2):
            assert (prefetch(controller, TOKENS), back_up(controller)) == ([], 0)
