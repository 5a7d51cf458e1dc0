"""PagedCache with a disk, from which `auto` and `quest` read tokens back."""

import copy

import pytest
import torch

import kvpager
from kvpager.evaluation.passages import Cutter, Task
from kvpager.transformers import PagedCache
from support import (
    assert_generates_alike,
    generate,
    logits,
    random_ids,
    real_text,
)


@pytest.mark.parametrize("policy", ["auto:ratio=4,tolerance=0", "quest:budget=2048"])
def test_reading_every_page_back_changes_nothing(llama, tmp_path, policy):
    with PagedCache(llama, ram="1MiB", disk=tmp_path, policy=policy, reuse=False) as cache:
        assert_generates_alike(llama, cache, random_ids(2, 900))
        stats = cache.stats()
    assert stats["cache_spilled_bytes"] > stats["cache_resident_bytes"]
    assert stats["pages_faulted"] > 0 == stats["tokens_evicted"]


def test_every_token_is_held_and_can_be_cropped_to(llama, tmp_path):
    ids = random_ids(1, 1500)
    with PagedCache(llama, disk=tmp_path, policy="auto:ratio=4,tolerance=0.5") as cache:
        generate(llama, ids, cache, max_new_tokens=4)
        stats, kept = cache.stats(), cache.kept(1, 0)
        assert stats["cache_footprint_bytes"] <= stats["cache_dense_16bit_bytes"] / 4
        assert 0 < stats["cache_summary_bytes"] < stats["cache_metadata_bytes"]
        assert stats["cache_archived_tokens"] == stats["cache_tokens"] * stats["cache_streams"]
        assert kept.positions.tolist() == list(range(1503))
        assert kept.skipped.any()
        assert not (kept.skipped & ~kept.archived).any()
        with copy.deepcopy(cache) as fork:
            fork.crop(-800)
            assert logits(llama, ids[:, 703:704], fork).isfinite().all()
            assert len(fork.kept(1, 0)) == 704


def test_a_policy_that_needs_a_disk_says_so(llama):
    for policy in "auto:recall=on", "quest:ratio=5":
        with pytest.raises(kvpager.InvalidArgumentError, match="needs a tier to spill to"):
            logits(llama, random_ids(1, 4), PagedCache(llama, policy=policy))


def test_a_real_model_copies_keys_that_eviction_loses(real_model, real_tokenizer, tmp_path):
    model, task = real_model, Task(context=1000, continuation=1, turns=3, cue=8, answer=8)
    (passage,) = Cutter(real_tokenizer, task, 0).cut([("", real_text())], 1)
    stream, stops = torch.tensor([passage.stream]), passage.stops[task.continuation :]

    def copied(policy):
        with PagedCache(model, disk=tmp_path, policy=policy, reuse=False) as cache:
            logits(model, torch.tensor([passage.prompt]), cache, logits_to_keep=1)
            stats = cache.stats()
            assert stats["cache_footprint_bytes"] <= stats["cache_dense_16bit_bytes"] / 6
            chunks = [logits(model, chunk, cache)[0] for chunk in stream.split(6, dim=1)]
        guesses = torch.cat(chunks).argmax(-1)
        return sum(guesses[stop - 1] == stream[0, stop] for stop in stops) / len(stops)

    assert copied("auto:ratio=6") > 0.9
    assert copied("streaming:ratio=6") < 0.5
