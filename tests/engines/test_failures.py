"""A failure is explained, takes its step back and leaves other caches intact."""

import copy
import errno
import itertools
import logging
import os

import pytest

import kvpager
from kvpager import Pager, _abi
from kvpager.transformers import PagedCache
from support import (
    SMALL_RAM,
    assert_continues,
    assert_generates_alike,
    generate,
    logits,
    random_ids,
    swap_files,
)


def raise_on_call(exception, number=0):
    calls = itertools.count()

    def hook(*_):
        if next(calls) == number:
            raise exception

    return hook


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("where", ["model.embed_tokens", "model.layers.2", "lm_head"])
@pytest.mark.parametrize("nr_cached", [0, 45])
def test_an_interrupted_pass_is_rolled_back(llama, exception, where, nr_cached):
    ids, cache = random_ids(2, 90), PagedCache(llama)
    if nr_cached:
        logits(llama, ids[:, :nr_cached], cache)
    hook = llama.get_submodule(where).register_forward_hook(raise_on_call(exception))
    with hook, pytest.raises(exception):
        logits(llama, random_ids(2, 40, seed=1), cache)
    assert cache.get_seq_length() == nr_cached
    assert cache.stats()["cache_tokens"] == 2 * nr_cached
    assert_continues(llama, cache, ids)


def test_an_interrupt_between_two_rows_commits_is_rolled_back(llama, monkeypatch):
    ids, cache = random_ids(2, 60), PagedCache(llama)
    logits(llama, ids[:, :30], cache)
    commit, interrupt = _abi.lib.kvp_step_commit_deferred, raise_on_call(KeyboardInterrupt, 1)
    monkeypatch.setattr(
        _abi.lib, "kvp_step_commit_deferred", lambda seq: interrupt() or commit(seq)
    )
    with pytest.raises(KeyboardInterrupt):
        logits(llama, random_ids(2, 10, seed=1), cache)
    assert cache.stats()["cache_tokens"] == 60
    assert_continues(llama, cache, ids)


@pytest.mark.parametrize("nr_passes", [2, 7])
def test_an_interrupted_generate_can_be_run_again(llama, nr_passes):
    ids, cache = random_ids(1, 100), PagedCache(llama, chunk_tokens=30)
    hook = llama.model.layers[1].register_forward_hook(raise_on_call(KeyboardInterrupt, nr_passes))
    with hook, pytest.raises(KeyboardInterrupt):
        generate(llama, ids, cache, num_beams=2)
    assert cache.get_seq_length() >= 60
    assert_generates_alike(llama, cache, ids)


def test_the_cache_cannot_be_changed_from_inside_a_pass(llama):
    cache = PagedCache(llama)
    hook = llama.model.layers[1].register_forward_hook(lambda *_: cache.reset())
    with hook, pytest.raises(kvpager.InvalidArgumentError, match="middle of a forward pass"):
        logits(llama, random_ids(1, 10), cache)
    assert_continues(llama, cache, random_ids(1, 10))


@pytest.mark.parametrize(
    ("disk_size", "error", "number", "cause"),
    [
        (None, kvpager.BudgetError, errno.ENOMEM, "budget"),
        ("2MiB", kvpager.DiskFullError, errno.ENOSPC, "disk|swap"),
    ],
)
def test_running_out_of_room(llama, tmp_path, disk_size, error, number, cause):
    pager = Pager(SMALL_RAM, tmp_path if disk_size else None, disk_size=disk_size)
    neighbour, cache = (
        PagedCache(llama, pager=pager),
        PagedCache(llama, pager=pager, chunk_tokens=32),
    )
    short, long = random_ids(1, 50), random_ids(3, 2000, seed=1)
    logits(llama, short[:, :40], neighbour)

    with pytest.raises(error, match=cause) as caught:
        generate(llama, long, cache)
    assert caught.value.errno == number
    length = cache.get_seq_length()
    assert length > 0
    assert cache.stats()["cache_tokens"] == 3 * length
    assert cache.stats()["resident_peak_bytes"] <= kvpager.parse_size(SMALL_RAM)
    assert_continues(llama, neighbour, short)

    cache.batch_select_indices([1])
    assert_continues(llama, cache, long[1:2, : length + 10])


def test_a_budget_too_small_for_what_is_stored_is_refused(llama):
    ids, cache = random_ids(4, 700), PagedCache(llama, ram="64M")
    logits(llama, ids[:, :690], cache)
    with pytest.raises(kvpager.BudgetError):
        cache.pager.set_budget(SMALL_RAM)
    assert cache.stats()["budget_bytes"] == 64 << 20
    assert_continues(llama, cache, ids)


def test_a_damaged_swap_page_fails_only_its_own_cache(llama, tmp_path, caplog):
    pager = Pager(SMALL_RAM, tmp_path)
    cache, ids = PagedCache(llama, pager=pager, reuse=False), random_ids(4, 700)
    logits(llama, ids[:, :690], cache)
    fork = copy.deepcopy(cache)
    # With room to spare, nothing more is written and nothing of the neighbour's is on disk.
    pager.set_budget("64M")
    neighbour = PagedCache(llama, pager=pager, reuse=False)
    logits(llama, ids[:1, :600], neighbour)
    for path in swap_files(tmp_path):
        with open(path, "r+b") as swap:
            swap.write(b"\xa5" * os.path.getsize(path))
            swap.flush()
            os.fsync(swap.fileno())

    for damaged in cache, cache, fork:
        with pytest.raises(kvpager.DamagedPageError, match=r"checksum|damaged"):
            logits(llama, ids[:, 690:], damaged)
        assert damaged.get_seq_length() == 690
        assert damaged.stats()["cache_tokens"] == 4 * 690
    assert pager.stats()["checksum_errors"] > 0
    assert any(x.name == "kvpager" and x.levelno >= logging.WARNING for x in caplog.records)
    assert_continues(llama, neighbour, ids[:1])

    cache.reset()
    assert_continues(llama, cache, ids)
