"""Caches that share a pager skip each other's prefixes, and still give the right tokens."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpus import CUDA
from kvpager import InvalidArgumentError, Pager
from kvpager.transformers import PagedCache, _reuse
from reuse import NEW_TOKENS, PAGE, computed_tokens, generate_counting, published, reused
from support import (
    FAMILIES,
    TWO_LAYERS,
    assert_close,
    assert_continues,
    assert_generates_alike,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    tiny_model,
    tiny_tokenizer,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_skips_the_cached_pages(pager, family):
    model, ids = tiny_model(family), random_ids(1, 100)
    assert reused(model, pager, ids) == 0
    assert reused(model, pager, ids) == 96


def test_fully_cached_edited_shorter_and_longer_prompts(pager, model):
    ids = random_ids(1, 200)
    assert reused(model, pager, ids[:, :128], chunk_tokens=50) == 0
    assert reused(model, pager, ids[:, :128]) == 127
    assert reused(model, pager, ids[:, :64]) == 63
    assert reused(model, pager, ids, chunk_tokens=20) == 128
    for column, expected in (70, 64), (31, 0), (0, 0):
        edited = ids.clone()
        edited[0, column] = 1
        assert reused(model, pager, edited) == expected
    assert reused(model, pager, ids) == 192


def test_the_next_turn_skips_the_reply_too(pager, model):
    with PagedCache(model, pager=pager) as cache:
        text, *_ = generate_counting(model, cache, random_ids(1, 20), max_new_tokens=50)
    assert reused(model, pager, torch.cat([text, random_ids(1, 9, seed=1)], 1)) == 64


def test_a_prompt_is_published_while_its_reply_is_still_being_decoded(pager, llama):
    seen = []
    note = lambda ids, scores: seen.append(published(pager)) or scores  # noqa: E731
    generate(llama, random_ids(1, 70), PagedCache(llama, pager=pager), logits_processor=[note])
    assert seen[:2] == [0, 2]


def test_decoding_does_not_read_the_weights_for_their_fingerprint(pager, llama, monkeypatch):
    looks, look = [], _reuse.take_snapshot
    monkeypatch.setattr(_reuse, "take_snapshot", lambda *x: looks.append(1) or look(*x))
    cache, ids = PagedCache(llama, pager=pager), random_ids(1, 40)
    generate(llama, ids, cache, max_new_tokens=100)
    for token in ids.split(1, dim=1):
        logits(llama, token, cache)
    assert len(looks) == 3
    assert published(pager) == 4


def test_a_cache_takes_the_longer_of_its_own_prefix_and_the_shared_one(pager, llama):
    ids, cache = random_ids(1, 300), PagedCache(llama, pager=pager)
    assert generate_counting(llama, cache, ids[:, :50])[1:] == (52, 0)
    assert generate_counting(llama, cache, ids[:, :100])[1:] == (52, 0)
    reused(llama, pager, ids[:, :260])
    assert generate_counting(llama, cache, ids)[1:] == (46, 256)
    fork = copy.deepcopy(cache)
    other = torch.cat([ids[:, :290], random_ids(1, 40, seed=1)], 1)
    generate_counting(llama, fork, other)
    assert reused(llama, pager, other) == 320


def test_rows_of_a_batch_each_skip_their_own_prefix(pager, model):
    lengths, cached = [150, 100, 150, 70, 20], [128, 32, 0, 64, 0]
    ids, mask = left_padded(lengths)
    for row, length, count in zip(ids, lengths, cached, strict=True):
        if count:
            PagedCache(model, pager=pager).prefill(row[-length:][:count])
    with PagedCache(model, pager=pager, chunk_tokens=40) as cache:
        _, nr_computed, nr_reused = generate_counting(model, cache, ids, attention_mask=mask)
    assert nr_reused == sum(cached)
    assert nr_computed == sum(lengths) - sum(cached) + len(lengths) * (NEW_TOKENS - 1)
    # What the padded rows published serves a row on its own.
    assert reused(model, pager, ids[1:2, -100:]) == 96
    assert reused(model, pager, ids[2:3]) == 128


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}]
)
def test_beams_and_samples_match_their_prompt_once(pager, model, options):
    ids, mask = left_padded([100, 70])
    for expected in 0, 96 + 64:
        with PagedCache(model, pager=pager) as cache:
            counts = generate_counting(model, cache, ids, attention_mask=mask, **options)[1:]
        assert counts[1] == expected
    assert counts[0] == (3 + 5) + 6 * NEW_TOKENS


@pytest.mark.parametrize("helper", ["assistant", "lookup"])
def test_assisted_decoding(pager, llama, helper):
    ids = random_ids(1, 25).repeat(1, 4)
    options = {"prompt_lookup_num_tokens": 4}
    if helper == "assistant":
        options = {"assistant_model": tiny_model("llama", **TWO_LAYERS)}
    runs = [
        generate_counting(llama, PagedCache(llama, pager=pager), ids, max_new_tokens=35, **options)
        for _ in range(2)
    ]
    assert (runs[0][2], runs[1][2], runs[0][1] - runs[1][1]) == (0, 96, 96)
    assert reused(llama, pager, runs[0][0]) == 128


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_windows_are_published_before_they_are_trimmed(pager, family):
    model, settings = tiny_model(family), {"trim_windows": True, "chunk_tokens": 40}
    with PagedCache(model, pager=pager, **settings) as cache:
        text, *_ = generate_counting(model, cache, random_ids(1, 130), max_new_tokens=70)
        assert cache.stats()["cache_page_bytes"] < cache.stats()["cache_logical_bytes"]
    assert reused(model, pager, text, **settings) == 192


@pytest.mark.parametrize(
    ("policy", "nr_published"),
    # The last two round a float32 model's tokens as they are appended.
    [("snapkv:budget=64,window=8", 288), ("keep:quant=int4", 0), ("auto:ratio=3", 0)],
)
def test_a_lossy_cache_publishes_and_reuses_only_exact_tokens(pager, llama, policy, nr_published):
    ids, settings = random_ids(1, 300), {"policy": policy, "chunk_tokens": 128}
    with PagedCache(llama, pager=pager, **settings) as cache:
        first = generate(llama, ids, cache, max_new_tokens=24)
        assert cache.stats()["cache_page_bytes"] < cache.stats()["cache_logical_bytes"]
    assert published(pager) == nr_published // PAGE
    assert reused(llama, pager, first.sequences) == nr_published

    with PagedCache(llama, pager=pager, **settings) as cache, computed_tokens(llama) as counts:
        second = generate(llama, ids, cache, max_new_tokens=1)
        assert PAGE <= cache.stats()["cache_tokens_reused"] == 300 - sum(counts)
        assert cache.stats()["cache_page_bytes"] < cache.stats()["cache_logical_bytes"]
    assert_close(second.logits[0], first.logits[0], 1e-3 if nr_published else 0.1)


def test_a_quantizing_cache_publishes_the_prompt_of_a_16_bit_model(pager):
    model, ids = tiny_model("llama", dtype=torch.bfloat16, **TWO_LAYERS), random_ids(1, 300)
    with PagedCache(model, pager=pager, policy="keep:quant=int4") as cache:
        generate(model, ids, cache, max_new_tokens=24)
    caches = PagedCache(model, pager=pager), PagedCache(model)
    for cache in caches:
        cache.prefill(ids)
    assert (published(pager), caches[0].stats()["cache_tokens_reused"]) == (9, 288)
    assert torch.equal(*(cache.kept(1, 0, states=True).keys[:288] for cache in caches))


@pytest.mark.parametrize("policy", ["snapkv:budget=64,window=8", "h2o:budget=64", "fastgen"])
def test_a_lossy_batch_keeps_what_it_would_without_reuse(pager, llama, policy):
    (ids, mask), settings = left_padded([200, 150]), {"tokenizer": tiny_tokenizer()}
    PagedCache(llama, pager=pager).prefill(ids[1, -150:])
    caches = [PagedCache(llama, policy=policy, pager=x, **settings) for x in (pager, None)]
    assert_same_generation(*(generate(llama, ids, x, attention_mask=mask) for x in caches))
    assert caches[0].stats()["cache_kept_tokens"] == caches[1].stats()["cache_kept_tokens"]
    assert "snapkv" not in policy or caches[0].stats()["cache_tokens_reused"] == 128


def test_a_prompt_that_is_compressed_on_its_way_is_published_only_up_to_there(pager, llama):
    ids = random_ids(1, 300)
    with PagedCache(llama, policy="streaming:budget=80", pager=pager, chunk_tokens=64) as cache:
        generate(llama, ids, cache)
    assert reused(llama, pager, ids) == 128


def test_prefill_gives_the_next_logits_and_generate_goes_on_from_it(pager, model):
    ids = random_ids(1, 140)
    for nr_computed in 100, 4:
        with PagedCache(model, pager=pager, chunk_tokens=32) as cache:
            with computed_tokens(model) as counts:
                output = cache.prefill(ids[0, :100].tolist())
            assert (sum(counts), cache.stats()["cache_tokens_reused"]) == (
                nr_computed,
                100 - nr_computed,
            )
            assert_close(output.logits[:, -1], logits(model, ids[:, :100])[:, -1])
            assert_continues(model, copy.deepcopy(cache), ids[:, :110])
            assert generate_counting(model, cache, ids[:, :100])[1] == NEW_TOKENS
            assert generate_counting(model, cache, ids[:, :120])[1] == 19 + NEW_TOKENS


def test_prefill_takes_a_padded_batch_and_needs_no_reuse(model):
    (ids, mask), cache = left_padded([70, 40]), PagedCache(model)
    actual = cache.prefill(ids, mask).logits[:, -1]
    assert_close(actual, generate(model, ids, attention_mask=mask, max_new_tokens=1).logits[0])
    assert generate_counting(model, cache, ids, attention_mask=mask)[1] == 2 * NEW_TOKENS


@pytest.mark.parametrize("ids", [[], [[1, 2], [3]], [0.5], "text", [[[1]]], None])
def test_prefill_names_a_bad_prompt(llama, ids):
    with pytest.raises(InvalidArgumentError, match="input_ids"):
        PagedCache(llama).prefill(ids)


def test_a_plain_pass_publishes_but_computes_all_its_logits(pager, model):
    ids = random_ids(1, 140)
    for _ in range(2):
        with PagedCache(model, pager=pager) as cache:
            assert_continues(model, cache, ids[:, :70])
            assert_continues(model, cache, ids)
    assert pager.stats()["tokens_reused"] == 0
    assert reused(model, pager, ids) == 128


def test_a_prompt_whose_hidden_states_are_wanted_is_computed(pager, llama):
    ids = random_ids(1, 100)
    for _ in range(2):
        output = generate(llama, ids, PagedCache(llama, pager=pager), output_hidden_states=True)
        assert output.hidden_states[0][0].shape[1] == 100
    assert reused(llama, pager, ids) == 96


def test_reuse_is_off_without_anyone_to_share_with_or_on_request(pager, llama):
    ids = random_ids(1, 100)
    for settings, expected in ({}, 0), ({"reuse": True}, 96), ({"pager": pager, "reuse": False}, 0):
        with PagedCache(llama, **settings) as cache:
            generate(llama, ids, cache)
            cache.reset()
            assert generate_counting(llama, cache, ids)[1:] == (102 - expected, expected)
    assert published(pager) == 0


def test_hints(pager, llama):
    ids = random_ids(1, 100)
    assert reused(llama, pager, ids, hint="never") == 0
    assert reused(llama, pager, ids, hint="likely") == 0
    with PagedCache(llama, pager=pager) as cache:
        assert generate_counting(llama, cache, ids)[2] == 96
        cache.hint = "likely"
        with pytest.raises(InvalidArgumentError, match="likely"):
            cache.hint = "soon"
        assert cache.hint == "likely"


def test_an_interrupt_while_rows_catch_up_leaves_the_cache_usable(pager, llama):
    (ids, mask), cache = left_padded([100, 100]), PagedCache(llama, pager=pager)
    PagedCache(llama, pager=pager).prefill(ids[0])

    def interrupt(*_):
        raise KeyboardInterrupt

    with llama.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(llama, ids, cache, attention_mask=mask)
    assert (pager.stats()["sequences"], pager.stats()["tokens_reused"]) == (0, 0)
    assert generate_counting(llama, cache, ids, attention_mask=mask)[2] == 96


def test_threads_share_prefixes_under_a_small_budget(llama):
    prefix = random_ids(1, 100)
    with Pager("3MiB") as pager, ThreadPoolExecutor(3) as pool:

        def serve(seed):
            with PagedCache(llama, pager=pager) as cache:
                ids = torch.cat([prefix, random_ids(1, 250, seed)], 1)
                assert_generates_alike(llama, cache, ids, max_new_tokens=2)

        list(pool.map(serve, range(1, 16)))
        stats = pager.stats()
    assert stats["tokens_reused"] >= 96 * 6
    assert stats["blocks_evicted"] > 0
    assert stats["resident_peak_bytes"] <= stats["budget_bytes"]


def test_a_model_on_a_gpu(gpu):
    model, ids = tiny_model("llama", **TWO_LAYERS).to(CUDA), random_ids(1, 62).to(CUDA)
    with Pager(device_mem="32M") as pager:
        with PagedCache(model, pager=pager) as cache:
            text, *_ = generate_counting(model, cache, ids, max_new_tokens=4)
        assert reused(model, pager, text) == 64
        model.model.layers[0].mlp.up_proj.weight.data[5, 5] += 1
        assert reused(model, pager, text) == 0
