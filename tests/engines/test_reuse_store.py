"""Prefixes outlive their cache and their process, in the disk folder."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpus import CUDA
from kvpager import Pager, StoreBusyError, _fingerprint
from kvpager._memo import Memo
from kvpager.cli import bench_prefix
from kvpager.transformers import PagedCache, _reuse
from reuse import NEW_TOKENS, generate_counting, reused
from support import (
    REAL_MODELS,
    SMALL_RAM,
    TWO_LAYERS,
    assert_generates_alike,
    generate,
    random_ids,
    real_text,
    save_model,
    tiny_model,
    tiny_tokenizer,
)

IDS = random_ids(1, 100)


def reused_from(folder, model, ids=IDS, ram=None, **settings):
    with Pager(ram, folder) as pager:
        return reused(model, pager, ids, **settings)


def test_a_new_pager_reads_the_prefix_from_disk(model, tmp_path):
    assert [reused_from(tmp_path, model) for _ in range(2)] == [0, 96]


def test_a_prompt_may_be_larger_than_ram(tmp_path):
    model, ids = tiny_model("llama", "sdpa", head_dim=64), random_ids(1, 900)
    for expected in 0, 896:
        with PagedCache(model, ram=SMALL_RAM, disk=tmp_path) as cache:
            assert generate_counting(model, cache, ids)[1:] == (902 - expected, expected)
            stats = cache.stats()
        assert stats["resident_peak_bytes"] <= stats["budget_bytes"] < stats["logical_bytes"] / 2


def test_a_gpu_and_the_cpu_read_each_others_prefixes(gpu, tmp_path):
    model = tiny_model("llama", **TWO_LAYERS)
    assert reused_from(tmp_path, model, IDS[:, :40]) == 0
    with Pager(disk=tmp_path, device_mem="32M") as pager:
        assert reused(model.to(CUDA), pager, IDS[:, :66].to(CUDA)) == 32
    assert reused_from(tmp_path, model.cpu()) == 64


def test_a_lossy_cache_stores_its_exact_prompt(llama, tmp_path):
    ids = random_ids(1, 300)
    with PagedCache(llama, disk=tmp_path, policy="snapkv:budget=64,window=8") as cache:
        generate(llama, ids, cache)
    assert reused_from(tmp_path, llama, ids) == 288


def test_tenants_and_salts_share_nothing_in_either_tier(llama, tmp_path):
    owners = {}, {"tenant": "a"}, {"tenant": "b"}, {"salt": "a"}, {"tenant": b"a", "salt": "a"}
    with Pager(disk=tmp_path) as pager:
        assert [reused(llama, pager, IDS, **owner) for owner in owners[:3]] == [0, 0, 0]
    assert [reused_from(tmp_path, llama, **owner) for owner in owners] == [96, 96, 96, 0, 0]


def test_invalidation_lasts_and_spares_other_tenants(llama, tmp_path):
    reused_from(tmp_path, llama, tenant="other")
    with PagedCache(llama, disk=tmp_path) as cache:
        text = generate(llama, IDS, cache).sequences
        cache.invalidate()
        assert_generates_alike(llama, cache, text, max_new_tokens=40)
    assert reused_from(tmp_path, llama) == 0
    assert reused_from(tmp_path, llama) == reused_from(tmp_path, llama, tenant="other") == 96


def test_a_damaged_store_only_shortens_the_match(llama, tmp_path):
    ids = random_ids(1, 300)
    with PagedCache(llama, disk=tmp_path) as cache:
        cache.prefill(ids)
        victim = cache.kept(1, 0, states=True).values[130].numpy().tobytes()
    path = tmp_path / "kvpager.store"
    with path.open("r+b") as store:
        store.seek(store.read(256 << 20).index(victim))
        store.write(b"\xff" * 4)
    assert reused_from(tmp_path, llama, ids) == 128


def test_caches_with_pagers_of_their_own_take_turns_at_one_store(llama, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "store", target_is_directory=True)
    caches = [PagedCache(llama, disk=tmp_path / name) for name in ("store", "link", "store/.")]
    ids = random_ids(1, 400)
    for turn, length in enumerate(range(70, 400, 64)):
        nr_reused = generate_counting(llama, caches[turn % 3], ids[:, :length])[2]
        assert nr_reused == 64 * turn
    caches[2].close()
    assert generate_counting(llama, caches[0], ids)[2] == 384


def test_threads_take_turns_too(llama, tmp_path):
    reused_from(tmp_path, llama)

    def serve(seed):
        with PagedCache(llama, disk=tmp_path) as cache:
            ids = torch.cat([IDS, random_ids(1, 40, seed)], 1)
            assert_generates_alike(llama, cache, ids, max_new_tokens=2)
            return cache.stats()["tokens_reused"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(1, 13))) == [96] * 12


def test_a_store_that_cannot_be_had_leaves_the_cache_in_memory(llama, tmp_path, caplog):
    (tmp_path / "kvpager.store").write_text("someone's notes")
    with Pager(disk=tmp_path) as pager:
        assert [reused(llama, pager, IDS) for _ in range(2)] == [0, 96]
    assert caplog.text.count("in memory only") == 1
    assert (tmp_path / "kvpager.store").read_text() == "someone's notes"


HOLD_THE_STORE = """
import sys, kvpager
space = kvpager.Pager(disk=sys.argv[1]).namespace("weights")
print("holding", flush=True)
sys.stdin.read()
"""


def test_a_second_process_is_told_what_to_do(llama, tmp_path):
    command = [sys.executable, "-c", HOLD_THE_STORE, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"holding\n"
        with pytest.raises(StoreBusyError, match=f"{tmp_path}.*reuse=False"):
            PagedCache(llama, disk=tmp_path)
        assert_generates_alike(llama, PagedCache(llama, disk=tmp_path, reuse=False), IDS)
    assert [reused_from(tmp_path, llama) for _ in range(2)] == [0, 96]


UNTIDY_ENDS = """
import os, signal, sys, threading
from transformers import AutoModelForCausalLM
from kvpager.transformers import PagedCache
from support import *

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
folder, name, *real_ids = sys.argv[1:]
tiny = tiny_model("llama")
if (child := os.fork()) == 0:
    cache = PagedCache(tiny, disk=f"{folder}/killed")
    cache.prefill(random_ids(1, 100))
    cache.flush()
    os.kill(os.getpid(), signal.SIGKILL)
print(os.waitstatus_to_exitcode(os.wait()[1]))

real = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
cache = PagedCache(real, disk=f"{folder}/real")
cache.prefill([int(token) for token in real_ids])

stuck, inside = PagedCache(tiny, disk=f"{folder}/stuck"), threading.Event()
stuck.prefill(random_ids(1, 100))
tiny.lm_head.register_forward_hook(lambda *_: inside.set() or threading.Event().wait())
threading.Thread(target=logits, args=(tiny, random_ids(1, 1), stuck), daemon=True).start()
inside.wait()
"""


def test_another_process_reuses_what_one_left_without_closing(
    llama, real_model, real_tokenizer, warm_python, tmp_path, monkeypatch
):
    """Killed after a flush, at an exit with a real model, and stuck in a pass."""
    ids = real_tokenizer(real_text()[:2000], return_tensors="pt").input_ids[:, :80]
    arguments = tmp_path, REAL_MODELS[0], *ids[0, :70].tolist()
    result = warm_python(UNTIDY_ENDS, *arguments)
    assert (result.returncode, result.stdout) == (0, f"{-signal.SIGKILL}\n"), result.stderr

    # The fingerprints must come from the folders.
    monkeypatch.setattr(_reuse, "_process_memo", Memo(None))
    monkeypatch.delattr(_fingerprint, "_digest")
    assert reused_from(tmp_path / "killed", llama) == reused_from(tmp_path / "stuck", llama) == 96
    with PagedCache(real_model, disk=tmp_path / "real") as cache:
        assert generate_counting(real_model, cache, ids)[1:] == (16 + NEW_TOKENS - 1, 64)


def test_the_command_reuses_a_prompt_only_with_a_folder_of_the_users(
    command, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    folder = save_model(tmp_path / "model", tiny_tokenizer(), "llama")
    (tmp_path / "prompt.txt").write_text(real_text()[:200], encoding="utf-8")
    base = "generate", "--model", folder, "--prompt-file", tmp_path / "prompt.txt"
    base, disk = (*base, "--max-new-tokens", 2), ("--disk", tmp_path / "kv")
    options = (), disk, disk, (*disk, "--no-reuse")
    results = [json.loads(command(*base, *x, "--json")[1]) for x in options]
    nr_tokens = results[0]["prompt_tokens"]
    expected = min(nr_tokens - 1, (nr_tokens + 1) // 32 * 32)
    assert [x["tokens_reused"] for x in results] == [0, 0, expected, 0]
    assert all(x["token_ids"] == results[0]["token_ids"] for x in results)
    assert f"{expected} of the prompt's {nr_tokens} were reused" in command(*base, *disk)[1]
    assert not list((tmp_path / "caches/kvpager/swap").iterdir())


def test_the_benchmark_reports_a_hit_and_a_miss(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # Its children would each take seconds to import torch.
    monkeypatch.setattr(bench_prefix, "_in_child", bench_prefix._measure)
    folder = save_model(tmp_path / "model", tiny_tokenizer(), "llama")
    arguments = "--only", "prefix", "--quick", "--rounds", 1, "--model", folder, "--json"
    status, out, err = command("bench", *arguments)
    assert status == 0, err
    hit, miss, flushed = json.loads(out)["rows"]
    assert (hit["tokens_reused"], hit["ratio"]) == (95, hit["baseline_ms"] / hit["ours_ms"])
    assert miss["name"].startswith("prefix miss")
    assert flushed["ours_ms"] > miss["ours_ms"]
    assert not list((tmp_path / "kvpager/swap").iterdir())
