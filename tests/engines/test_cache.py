"""Plain forward passes, and the cache's own methods."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

import kvpager
from kvpager import InvalidArgumentError, Pager
from kvpager.transformers import PagedCache
from support import (
    SMALL_RAM,
    assert_close,
    assert_continues,
    assert_generates_alike,
    left_padded,
    logits,
    random_ids,
    tiny_model,
)


def test_pieces_give_the_logits_of_the_whole(model):
    ids, cache = random_ids(2, 100), PagedCache(model)
    pieces = [logits(model, piece, cache) for piece in ids.split([31, 1, 1, 40, 27], dim=1)]
    assert_close(torch.cat(pieces, 1), logits(model, ids))


def test_pads_may_lie_anywhere(model):
    ids, cache = random_ids(3, 90), PagedCache(model)
    mask = random_ids(3, 90, seed=1) % 3 > 0
    mask[1, :30], mask[:, 60] = False, False
    stops = [30, 60, 61, 90]
    pieces = [
        logits(model, ids[:, start:stop], cache, attention_mask=mask[:, :stop])
        for start, stop in zip([0, *stops], stops, strict=False)
    ]
    assert_close(torch.cat(pieces, 1)[mask], logits(model, ids, attention_mask=mask)[mask])


def test_the_base_model_and_positional_arguments_work(llama):
    ids, mask = left_padded([20, 9])
    with torch.inference_mode():
        actual = llama.model(ids, mask, None, PagedCache(llama)).last_hidden_state
        assert_close(actual[mask == 1], llama.model(ids, mask).last_hidden_state[mask == 1])


def test_grad_mode_gives_right_logits_and_refuses_backward(llama):
    ids = random_ids(1, 20)
    output = llama(ids, labels=ids, cache=PagedCache(llama))
    assert_close(output.loss, llama(ids, labels=ids).loss)
    with pytest.raises(kvpager.UnsupportedError, match="gradients"):
        output.loss.backward()


def test_autocast(llama):
    ids = random_ids(1, 40)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        paged, dense = logits(llama, ids, PagedCache(llama)), logits(llama, ids)
    exact = logits(llama, ids)
    assert (paged - exact).abs().max() <= 2 * (dense - exact).abs().max()


@pytest.mark.parametrize("count", [0, 1, 37, 100, 500])
def test_crop(model, count):
    ids, cache = random_ids(2, 120), PagedCache(model)
    logits(model, ids[:, :100], cache)
    cache.crop(torch.tensor(-count))
    kept = max(0, 100 - count)
    assert cache.get_seq_length() == kept
    ids[:, kept:] = random_ids(2, 120 - kept, seed=1)
    assert_continues(model, cache, ids)


def test_crop_counts_columns_and_not_tokens(llama):
    (ids, mask), cache = left_padded([50, 10]), PagedCache(llama)
    logits(llama, ids, cache, attention_mask=mask)
    cache.crop(-20)
    assert cache.stats()["cache_tokens"] == 30
    actual = logits(llama, ids[:, 30:], cache, attention_mask=mask)
    assert_close(actual[:, -10:], logits(llama, ids, attention_mask=mask)[:, -10:])


def test_trimmed_windows_save_memory_and_limit_cropping():
    model, ids = tiny_model("mistral"), random_ids(2, 420)
    whole, trimmed = PagedCache(model), PagedCache(model, trim_windows=True)
    for piece in ids[:, :400].split(20, dim=1):
        logits(model, piece, whole)
        logits(model, piece, trimmed)
    assert trimmed.stats()["cache_page_bytes"] < whole.stats()["cache_page_bytes"] / 3
    with pytest.raises(kvpager.TokensGoneError, match="trim_windows"):
        trimmed.crop(-200)
    trimmed.crop(-20)
    assert_continues(model, trimmed, ids)


def test_rows_can_be_repeated_and_selected(llama):
    ids, cache = random_ids(3, 50), PagedCache(llama)
    logits(llama, ids[:, :40], cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0, 1]))
    assert cache.stats()["sequences"] == 3
    assert_continues(llama, cache, ids[[2, 0, 0]])


def test_a_deep_copy_shares_pages_and_goes_its_own_way(llama):
    ids, cache = random_ids(1, 300), PagedCache(llama)
    logits(llama, ids[:, :270], cache)
    frame_bytes = cache.stats()["frame_bytes"]
    fork = copy.deepcopy(cache)
    assert fork.stats()["frame_bytes"] == frame_bytes
    assert_continues(llama, cache, ids)
    cache.close()
    ids[:, 270:] = random_ids(1, 30, seed=1)
    assert_continues(llama, fork, ids)


def test_reset_frees_the_rows(llama):
    cache = PagedCache(llama)
    logits(llama, random_ids(2, 50), cache)
    cache.reset()
    assert cache.get_seq_length() == cache.stats()["logical_bytes"] == 0
    assert_continues(llama, cache, random_ids(3, 20))


def test_different_models_share_one_budget(tmp_path):
    models = [tiny_model("llama"), tiny_model("gemma"), tiny_model("gpt2")]
    with Pager(SMALL_RAM, tmp_path) as pager:
        caches = [PagedCache(model, pager=pager) for model in models]
        prompts = [random_ids(1, 600, seed) for seed in range(3)]
        for _ in range(2):
            for index, (model, cache) in enumerate(zip(models, caches, strict=True)):
                prompts[index] = assert_generates_alike(model, cache, prompts[index])
        stats = pager.stats()
        assert stats["logical_bytes"] == sum(x.stats()["cache_logical_bytes"] for x in caches)
    assert stats["pages_faulted"] > 0
    assert stats["resident_peak_bytes"] <= stats["budget_bytes"]


def test_shrinking_the_budget_moves_the_cache_to_disk(llama, tmp_path):
    ids, cache = random_ids(4, 700), PagedCache(llama, ram="64M", disk=tmp_path)
    logits(llama, ids[:, :690], cache)
    assert cache.stats()["pages_spilled"] == 0
    cache.pager.set_budget(SMALL_RAM)
    assert cache.stats()["resident_bytes"] <= kvpager.parse_size(SMALL_RAM)
    assert_continues(llama, cache, ids)


@pytest.mark.parametrize(
    ("nr_rows", "mask", "cause"),
    [
        (3, None, "2 rows"),
        (2, None, "cached pads"),
        (2, torch.ones(2, 11), "cached pads"),
        (2, torch.ones(2, 1), "10 cached"),
    ],
)
def test_inputs_that_do_not_fit_the_cache_leave_it_alone(llama, nr_rows, mask, cause):
    (ids, padding), cache = left_padded([10, 4]), PagedCache(llama)
    logits(llama, ids, cache, attention_mask=padding)
    with pytest.raises(InvalidArgumentError, match=cause):
        logits(llama, random_ids(nr_rows, 1), cache, attention_mask=mask)
    assert cache.stats()["cache_tokens"] == 14


def test_misuse_is_explained(llama):
    cache, states = PagedCache(llama), torch.zeros(1, 2, 1, 16)
    for cause, misuse in {
        "another model": lambda: logits(tiny_model("llama"), random_ids(1, 4), cache),
        "forward pass": lambda: cache.update(states, states, 0),
        "negative": lambda: cache.crop(5),
        "exact": lambda: PagedCache(llama, policy="psychic"),
        "shared pager": lambda: PagedCache(llama, ram="8M", pager=cache.pager),
        "chunk_tokens": lambda: PagedCache(llama, chunk_tokens=0),
        "transformers model": lambda: PagedCache(llama.config),
        "dense": lambda: cache.layers[0].keys,
    }.items():
        with pytest.raises(ValueError, match=cause):
            misuse()
    with pytest.raises(TypeError, match="deepcopy"):
        pickle.dumps(cache)


def test_lengths_are_reported_as_dynamic_cache_does(llama):
    ids, seen = random_ids(1, 12), []
    caches = PagedCache(llama), DynamicCache(config=llama.config)
    for cache in caches:
        logits(llama, ids[:, :5], cache)
        with llama.model.layers[1].register_forward_hook(
            lambda *_, cache=cache: seen.append([cache.get_seq_length(i) for i in range(4)])
        ):
            logits(llama, ids[:, 5:], cache)
    assert seen == [[12, 12, 5, 5]] * 2


@pytest.mark.parametrize("family", ["gpt_oss", "llama"])
def test_torchs_default_device_does_not_move_what_the_library_reads(family):
    model, (ids, mask) = tiny_model(family), left_padded([50, 30])
    expected = logits(model, ids, attention_mask=mask)
    with torch.device("meta"):
        cache = PagedCache(model, policy="streaming:budget=64")
        actual = logits(model, ids, cache, attention_mask=mask)
        cache.batch_select_indices([1])
        assert cache.kept(1, 0).positions.tolist() == list(range(30))
    assert_close(actual[mask == 1], expected[mask == 1])
