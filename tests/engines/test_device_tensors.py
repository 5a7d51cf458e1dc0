"""A model on a GPU: its tensors are used in place, on torch's stream and without waiting."""

import contextlib
import copy

import pytest
import torch
from transformers import DynamicCache

from gpus import CUDA
from kvpager import InvalidArgumentError, Pager, UnsupportedError, _torch
from kvpager.transformers import PagedCache, _step
from support import (
    TWO_LAYERS,
    assert_attends_to_kept,
    assert_close,
    assert_continues,
    assert_generates_alike,
    generate,
    left_padded,
    logits,
    random_ids,
    tiny_model,
    tiny_tokenizer,
)

BUDGET = {"device_mem": "32M"}


def on_gpu(family="llama", **changes):
    # Other implementations ask the driver about the GPU.
    return tiny_model(family, experts_implementation="eager", **TWO_LAYERS | changes).to(CUDA)


def gpu_ids(nr_rows, nr_columns):
    return random_ids(nr_rows, nr_columns).to(CUDA)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_oss", "llama4_text"])
def test_a_padded_batch_generates_alike(gpu, family):
    model = on_gpu(family)
    ids, mask = (x.to(CUDA) for x in left_padded([40, 9]))
    with PagedCache(model, chunk_tokens=24, **BUDGET) as cache:
        assert cache.pager.device == "cuda:0"
        assert_generates_alike(model, cache, ids, attention_mask=mask, max_new_tokens=3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_as_dynamic_cache(gpu, dtype):
    model, ids = on_gpu(), gpu_ids(1, 40)
    exact = logits(model, ids)
    errors = [
        (torch.cat([logits(model, x, cache) for x in ids.split(39, 1)], 1) - exact).abs().max()
        for cache in (PagedCache(model.to(dtype), **BUDGET), DynamicCache())
    ]
    assert errors[0] <= 2 * errors[1]


def test_auto_meets_its_ratio_and_attends_to_what_it_kept(gpu):
    model, ids = on_gpu(attention="sdpa", num_key_value_heads=1, head_dim=64), gpu_ids(1, 301)
    with PagedCache(model, policy="auto:ratio=3,recall=off", **BUDGET) as cache:
        generate(model, ids[:, :300], cache, max_new_tokens=1)
        stats = cache.stats()
        assert 3 * stats["cache_footprint_bytes"] <= stats["cache_dense_16bit_bytes"]
        assert_attends_to_kept(model, cache, ids[:, 300:], 0.05)


def test_auto_recalls_from_ram_what_the_device_gave_up(gpu):
    model, ids = on_gpu(attention="sdpa", num_key_value_heads=1, head_dim=64), gpu_ids(1, 401)
    with PagedCache(model, policy="auto:ratio=2,tolerance=0.00001,quant=none", **BUDGET) as cache:
        generate(model, ids[:, :400], cache, max_new_tokens=1)
        assert_close(logits(model, ids[:, 400:], cache), logits(model, ids)[:, 400:], 0.1)
        stats = cache.stats()
    assert stats["pages_onloaded"] >= stats["pages_refaulted"] > 0 == stats["tokens_evicted"]


def test_generate_leaves_no_compression_unfinished(gpu):
    model = on_gpu()
    with PagedCache(model, policy="keep:quant=int4", **BUDGET) as cache:
        # The last step fills a page, which makes the one before it due.
        generate(model, gpu_ids(1, 158), cache, max_new_tokens=3)
        assert cache.stats()["pages_quantized"] == 4 * cache.stats()["cache_streams"]


def test_beams_and_later_turns(gpu):
    model = on_gpu()
    with PagedCache(model) as cache:
        text = assert_generates_alike(model, cache, gpu_ids(1, 20), num_beams=2, max_new_tokens=3)
        text[0, 10] += 1
        assert_generates_alike(model, cache, text, max_new_tokens=2)


def test_a_prompt_may_be_on_the_host_or_embedded(gpu):
    model = on_gpu()
    embeds = model.get_input_embeddings()(gpu_ids(2, 9)).detach()
    with PagedCache(model, **BUDGET) as cache:
        assert_generates_alike(model, cache, random_ids(1, 9), max_new_tokens=2)
        assert_generates_alike(model, cache, inputs_embeds=embeds, max_new_tokens=2)


def test_forks_crops_and_row_selection(gpu):
    model, ids = on_gpu(), gpu_ids(2, 30)
    with PagedCache(model, **BUDGET) as cache:
        logits(model, ids[:, :28], cache)
        fork = copy.deepcopy(cache)
        fork.crop(torch.tensor(-3, device=CUDA))
        fork.batch_select_indices(torch.tensor([1], device=CUDA))
        assert_continues(model, fork, ids[1:])
        assert_continues(model, cache, ids)
        assert cache.kept(0, 0, states=True).keys.is_cpu


def test_the_stream_may_change_between_passes_and_between_layers(gpu):
    model, ids = on_gpu(), gpu_ids(1, 12)
    with PagedCache(model, **BUDGET) as cache:
        assert_continues(model, cache, ids[:, :10])
        with gpu.other_stream():
            assert_continues(model, cache, ids[:, :11])
        with contextlib.ExitStack() as stack:
            switch = lambda *_: stack.enter_context(gpu.other_stream())  # noqa: E731
            stack.enter_context(model.model.layers[0].register_forward_hook(switch))
            assert_continues(model, cache, ids)


def test_the_stand_in_shows_a_wrong_stream(stand_in, monkeypatch):
    model, stale = on_gpu(), _torch.current_stream(CUDA)
    monkeypatch.setattr(_step, "current_stream", lambda device: stale)
    cache = PagedCache(model, **BUDGET)
    with cache, stand_in.other_stream(), pytest.raises(AssertionError, match="not close"):
        assert_continues(model, cache, gpu_ids(1, 2))


@pytest.mark.parametrize(
    ("family", "policy", "is_padded", "expected"),
    [
        ("llama", "exact", False, []),
        ("llama", "auto", False, []),
        ("gpt_oss", "exact", False, []),
        ("gemma2", "exact", True, ["_history.py"]),
        ("llama4_text", "exact", False, ["_placeholders.py"]),
        ("llama", "fastgen", False, ["_step.py"]),
    ],
)
def test_what_a_decode_step_waits_for(gpu, family, policy, is_padded, expected):
    model = on_gpu(family)
    ids, mask = (x.to(CUDA) for x in left_padded([32, 20 if is_padded else 32]))
    positions = torch.arange(32, device=CUDA)[None]

    def forward(start, stop):
        inputs = {"attention_mask": mask[:, :stop] if is_padded else None}
        logits(model, ids[:, start:stop], cache, position_ids=positions[:, start:stop], **inputs)

    with PagedCache(model, policy=policy, tokenizer=tiny_tokenizer(), **BUDGET) as cache:
        forward(0, 30)
        forward(30, 31)
        syncs, before_layers = cache.stats()["host_syncs"], []
        with gpu.waits() as waits:
            model.model.layers[0].register_forward_pre_hook(lambda *_: before_layers.extend(waits))
            forward(31, 32)
        assert waits == before_layers == expected
        assert policy == "fastgen" or cache.stats()["host_syncs"] == syncs


def test_generate_waits_for_its_prompt_and_not_for_its_tokens(gpu):
    model, ids, counts = on_gpu(), gpu_ids(1, 10), []
    for nr_tokens in 1, 4:
        with PagedCache(model, **BUDGET) as cache, gpu.waits() as waits:
            generate(model, ids, cache, max_new_tokens=nr_tokens)
        counts.append(len(waits))
    assert counts[0] == counts[1] > 0


def test_sinks_are_read_again_after_a_reset(gpu):
    model, ids = on_gpu("gpt_oss"), gpu_ids(1, 4)
    with PagedCache(model, **BUDGET) as cache:
        assert_continues(model, cache, ids)
        model.model.layers[0].self_attn.sinks.data.add_(3)
        cache.reset()
        assert_continues(model, cache, ids)


def test_rope_is_measured_as_on_the_cpu(gpu):
    model, ids = tiny_model("llama", **TWO_LAYERS), random_ids(1, 72)
    results = []
    for device in "cpu", CUDA:
        with PagedCache(model.to(device), policy="streaming:budget=32") as cache:
            results.append([logits(model, x.to(device), cache).cpu() for x in ids.split(70, 1)])
            assert cache.kept(0, 0).shifts.any()
    assert_close(*results)


def test_measuring_rope_stays_inside_a_table_of_positions(gpu):
    model, farthest = on_gpu("gpt2"), []
    model.transformer.wpe.register_forward_pre_hook(lambda _, x: farthest.append(int(x[0].max())))
    PagedCache(model, policy="streaming:budget=32", **BUDGET).close()
    assert max(farthest) == model.config.max_position_embeddings - 1


def test_the_pager_must_be_where_the_model_is(gpu):
    model = on_gpu()
    for options in {"pager": Pager("8M")}, {"device": "cpu"}, {"device": "cuda:1"}:
        with pytest.raises(InvalidArgumentError, match=r"model is on cuda:0.*(CPU|cuda:1)"):
            PagedCache(model, **options)
    with Pager(**BUDGET) as pager:
        assert_continues(model, PagedCache(model, pager=pager), gpu_ids(1, 2))


def test_a_model_must_be_and_stay_on_one_device(gpu):
    model = on_gpu()
    cache = PagedCache(model, **BUDGET)
    with cache, pytest.raises(UnsupportedError, match=r"on the CPU.*made for a model on cuda:0"):
        logits(model.cpu(), random_ids(1, 2), cache)
    cache = PagedCache(model)
    with cache, pytest.raises(UnsupportedError, match=r"cuda:0.*made for a model on the CPU"):
        logits(model.to(CUDA), gpu_ids(1, 2), cache)
    model.model.layers[1].cpu()
    with pytest.raises(UnsupportedError, match="spread over cpu, cuda:0"):
        PagedCache(model)


def test_graph_capture_is_refused(stand_in, monkeypatch):
    model = on_gpu()
    with PagedCache(model, **BUDGET) as cache:
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(UnsupportedError, match="CUDA graph"):
            logits(model, gpu_ids(1, 1), cache)
