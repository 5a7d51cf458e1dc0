"""SGLang's own host pools, over "device" buffers that are on the CPU."""

import torch
from sglang.srt.mem_cache import device_pool_info as info
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

LAYERS, PAGE_TOKENS, POOL_PAGES = 3, 16, 256
CPU = torch.device("cpu")


def extra_config(zero_copy=True, **settings):
    """As in docs/sglang.md."""
    return {
        "backend_name": "kvpager",
        "module_path": "kvpager.sglang",
        "class_name": "KVPagerStorage",
        "interface_v1": int(zero_copy),
        "kvpager": {"weights": "a digest"} | settings,
    }


def _layers(dtype, *shape):
    tensors = tuple(torch.zeros(PAGE_TOKENS, *shape, dtype=dtype) for _ in range(LAYERS))
    return tensors, torch.tensor([x.data_ptr() for x in tensors], dtype=torch.uint64)


def host_pool(kind="mha", layout="page_first", dtype=torch.bfloat16, heads=2, seed=0):
    """It is full of random bytes."""
    shared = {"host_to_device_ratio": 1, "host_size": 0, "page_size": PAGE_TOKENS, "layout": layout}
    shared |= {"pin_memory": False, "start_layer": 0, "end_layer": LAYERS}
    shared["device_capacity_tokens"] = POOL_PAGES * PAGE_TOKENS
    geometry = {"page_size": PAGE_TOKENS, "dtype": dtype, "device": CPU}
    if kind == "mha":
        width = 128 // heads
        (k, k_table), (v, v_table) = _layers(dtype, heads, width), _layers(dtype, heads, width)
        buffers = info.KVBuffers(
            k=k, v=v, k_data_ptrs=k_table, v_data_ptrs=v_table, layout=info.KVBufferLayout.NHD
        )
        geometry |= {"head_num": heads, "head_dim": width, "v_head_dim": width}
        pool = MHATokenToKVPoolHost(info.MHABufferInfo(buffers=buffers, **geometry), **shared)
    else:
        rows, table = _layers(dtype, 1, 96)
        geometry |= {"kv_lora_rank": 64, "qk_rope_head_dim": 32, "kv_cache_dim": 96}
        geometry |= {"layer_indices": tuple(range(LAYERS)), "device_layer_num": LAYERS}
        described = info.MLABufferInfo(buffers=rows, data_ptrs=table, **geometry)
        pool = MLATokenToKVPoolHost(described, target_layer_num=LAYERS, **shared)
    pool.kv_buffer.view(torch.uint8).random_(generator=torch.Generator().manual_seed(seed))
    return pool


def indices(pages):
    return (torch.tensor(pages)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()


def content(pool, pages):
    """By the pool's own account of which bytes are a page's."""
    flat = (pool.get_data_page(page * PAGE_TOKENS).contiguous() for page in pages)
    return [page.view(torch.uint8).numpy().tobytes() for page in flat]
