"""Both ways of moving blocks, over each of the layouts that vLLM itself makes."""

from functools import partial

import pytest
import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheTensor, create_kv_cache_views
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvpager import Pager, UnsupportedError
from kvpager.vllm._messages import Job
from kvpager.vllm._pages import HostPages, StagedPages, page_view

NR_BLOCKS, NR_LAYERS = 12, 3
SPEC = FullAttentionSpec(block_size=32, num_kv_heads=2, head_size=16, dtype=torch.bfloat16)
PAGE_BYTES = SPEC.page_size_bytes
KEYS = [b"key %d" % x for x in range(5)]
SOURCES, TARGETS = [7, 1, 2, 11, 0], [3, 9, 4, 10, 5]

staged = partial(StagedPages, nr_threads=1, stage_bytes=2 * NR_LAYERS * PAGE_BYTES)
no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
movers = pytest.mark.parametrize(
    ("mover", "device"),
    [(HostPages, "cpu"), (staged, "cpu"), pytest.param(staged, "cuda", marks=no_gpu)],
    ids=["direct", "staged", "cuda"],
)


def make_cache(layout, device="cpu", kernel_tokens=None):
    """Each layer's tensor as vLLM registers it, and the connector's view of it."""
    layout, size = KVCacheLayout[layout], NR_LAYERS * NR_BLOCKS * PAGE_BYTES
    raw = torch.randint(-128, 128, (size,), dtype=torch.int8, device=device)
    steps = (NR_BLOCKS, 1) if layout.is_layer_compact else (1, NR_LAYERS)
    layer_stride, block_stride = (x * PAGE_BYTES for x in steps)
    if layout is KVCacheLayout.LHBNC:
        block_stride //= SPEC.num_kv_heads
    placement = KVCacheTensor(size, list("abc"), layer_stride, block_stride)
    caches = create_kv_cache_views(raw, SPEC, NR_BLOCKS, layout, placement, kernel_tokens)
    return caches, [page_view("a", x, NR_BLOCKS, PAGE_BYTES) for x in caches]


def by_block(caches):
    return torch.stack([x.view(torch.int16).reshape(NR_BLOCKS, -1) for x in caches], dim=1).cpu()


def job(block_ids):
    return Job(0, "request", None, b"", KEYS, block_ids)


@pytest.fixture
def space():
    with Pager("32M") as pager:
        yield pager.namespace("weights")


@movers
@pytest.mark.parametrize(
    ("layout", "kernel_tokens"),
    [("LBHNC", None), ("LBNHC", None), ("BLHNC", None), ("BLNHC", None), ("LBNHC", 16)],
)
def test_blocks_arrive_whole_and_touch_no_others(space, mover, device, layout, kernel_tokens):
    source, source_pages = make_cache(layout, device, kernel_tokens)
    target, target_pages = make_cache(layout, device, kernel_tokens)
    expected = by_block(target)
    expected[TARGETS] = by_block(source)[SOURCES]
    mover(source_pages).save(space, job(SOURCES))
    assert mover(target_pages).load(space, job(TARGETS)) == len(KEYS)
    assert torch.equal(by_block(target), expected)


@movers
@pytest.mark.parametrize("replacement", [None, b"short", bytes(4 * PAGE_BYTES)], ids=list("-<>"))
def test_a_load_ends_at_a_bad_block_and_a_save_fills_a_gap(space, mover, device, replacement):
    caches, pages = make_cache("LBHNC", device)
    original, pages = by_block(caches), mover(pages)
    pages.save(space, job(SOURCES))
    space.delete(KEYS[3:4])
    if replacement:
        space.put(KEYS[3:4], [replacement])
    assert pages.load(space, job(TARGETS)) == 3
    assert torch.equal(by_block(caches)[TARGETS[:3]], original[SOURCES[:3]])
    failed = by_block(caches)[TARGETS[3]]
    assert not failed.any() or torch.equal(failed, original[TARGETS[3]])

    space.delete(KEYS[3:4])
    pages.save(space, job(SOURCES))
    assert pages.load(space, job(TARGETS)) == len(KEYS)
    assert torch.equal(by_block(caches)[TARGETS], original[SOURCES])


def test_a_layout_that_scatters_a_block_is_refused():
    with pytest.raises(UnsupportedError, match="VLLM_KV_CACHE_LAYOUT"):
        make_cache("LHBNC")
