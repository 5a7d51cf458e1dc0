"""Paged attention gives what transformers' own gives, while pages go to disk and back."""

import pytest
import torch
from transformers import DynamicCache

from kvpager import Pager
from kvpager.transformers import PagedCache
from support import (
    FAMILIES,
    SMALL_RAM,
    assert_generates_alike,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    real_text,
    tiny_model,
)


def assert_spilled_within_budget(stats):
    assert stats["pages_spilled"] > 0
    assert stats["pages_faulted"] > 0
    assert stats["resident_peak_bytes"] <= stats["budget_bytes"]
    assert stats["pages_quantized"] == stats["tokens_evicted"] == 0


def test_a_real_model_agrees_with_ram_for_an_eighth_of_its_cache(
    real_model, real_tokenizer, tmp_path
):
    model, tokenizer, nr_tokens = real_model, real_tokenizer, 2048
    ids = tokenizer(real_text(), return_tensors="pt", verbose=False).input_ids[:, :nr_tokens]
    assert ids.shape[1] == nr_tokens
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "attention_mask": torch.ones_like(ids)}
    expected = generate(model, ids, **options)
    dense_bytes = sum(x.keys.nbytes + x.values.nbytes for x in expected.cache.layers)

    with PagedCache(model, ram=dense_bytes // 8, disk=tmp_path) as cache:
        actual = generate(model, ids, cache, **options)
        stats = cache.stats()
    assert_same_generation(actual, expected)
    assert_spilled_within_budget(stats)
    assert stats["logical_bytes"] == dense_bytes


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_models_agree_under_spilling(family, tmp_path):
    model = tiny_model(family)
    ids, mask = left_padded([700, 533, 650, 31, 690, 700])
    with PagedCache(model, ram=SMALL_RAM, disk=tmp_path, chunk_tokens=200) as cache:
        assert_generates_alike(model, cache, ids, attention_mask=mask)
        assert_spilled_within_budget(cache.stats())


def decode_logits(model, ids, cache):
    pieces = [ids[:, :-16], *ids[:, -16:].split(1, dim=1)]
    return torch.cat([logits(model, piece, cache) for piece in pieces], dim=1).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "gpt2"]
)
def test_16_bit_models_differ_no_more_than_twice_eager_from_sdpa(family, dtype):
    # SDPA cannot cap logits, so transformers does not offer it for Gemma 2.
    changes = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    model, ids = tiny_model(family, dtype=dtype, **changes), random_ids(2, 160)
    eager = decode_logits(model, ids, DynamicCache(config=model.config))
    model.config._attn_implementation = "sdpa"
    sdpa = decode_logits(model, ids, DynamicCache(config=model.config))
    with PagedCache(model) as cache:
        paged = decode_logits(model, ids, cache)
    assert (paged - eager).abs().max() <= 2 * (sdpa - eager).abs().max()


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "scalar"}, {"io_engine": "threads"}, {"threads": 3}]
)
def test_every_pager_setting_agrees(options, two_threads, tmp_path):
    model = tiny_model("gemma2")
    with Pager(SMALL_RAM, tmp_path, **options) as pager:
        assert_generates_alike(model, PagedCache(model, pager=pager), random_ids(4, 700))
        assert_spilled_within_budget(pager.stats())


def test_the_pagers_own_threads_serve_without_openmp(llama, two_threads, monkeypatch):
    monkeypatch.setattr("kvpager._torch._gomp_parallel", lambda: None)
    assert_generates_alike(llama, PagedCache(llama), random_ids(2, 300))


def test_torchs_threads_are_borrowed(two_threads):
    from kvpager._torch import attend_call

    call = attend_call()
    assert call.executor_context
    assert call.nr_threads == 2
