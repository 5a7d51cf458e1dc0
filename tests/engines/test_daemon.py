"""Processes share prefixes through a real kvpagerd, and outlive it."""

import json
import shutil
import signal

import pytest

from cluster import Node, redis_cluster
from daemons import PATIENCE_SECONDS
from gpus import CUDA
from kvpager import BlockStatus, DaemonError, InvalidArgumentError, Pager, _fingerprint
from kvpager._memo import Memo
from kvpager.cli import bench_prefix
from kvpager.transformers import PagedCache, _reuse
from reuse import NEW_TOKENS, PAGE, generate_counting, reused
from support import (
    REAL_MODELS,
    SMALL_RAM,
    TWO_LAYERS,
    assert_same_generation,
    generate,
    random_ids,
    real_text,
    save_model,
    tiny_model,
    tiny_tokenizer,
)

IDS = random_ids(1, 100)


def attach(daemon, **settings):
    return Pager(daemon=daemon.socket, **{"daemon_deadline": PATIENCE_SECONDS} | settings)


def reused_through(daemon, model, ids=IDS, **settings):
    with attach(daemon) as pager:
        return reused(model, pager, ids, **settings)


PUBLISH_AND_EXIT = """
import sys, threading
from transformers import AutoModelForCausalLM
from kvpager.transformers import PagedCache
from support import *

socket, name, *real_ids = sys.argv[1:]
settings = {"daemon": socket, "daemon_deadline": 60}
tiny, inside = tiny_model("llama"), threading.Event()
stuck = PagedCache(tiny, **settings)
stuck.prefill(random_ids(1, 900))
tiny.lm_head.register_forward_hook(lambda *_: inside.set() or threading.Event().wait())
threading.Thread(target=logits, args=(tiny, random_ids(1, 1), stuck), daemon=True).start()
inside.wait()

real = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
cache = PagedCache(real, **settings)
generate(real, torch.tensor([[int(token) for token in real_ids]]), cache, max_new_tokens=1)
"""


@pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")
def test_a_prompt_outlives_its_process_its_daemon_and_its_machine(
    llama, real_model, real_tokenizer, warm_python, new_daemon, tmp_path, monkeypatch
):
    real, ids = (
        real_model,
        real_tokenizer(real_text()[:2000], return_tensors="pt").input_ids[:, :80],
    )
    long_ids = random_ids(1, 900)

    def assert_reused(daemon):
        with PagedCache(real, daemon=daemon.socket, daemon_deadline=PATIENCE_SECONDS) as cache:
            assert generate_counting(real, cache, ids)[1:] == (16 + NEW_TOKENS - 1, 64)
            assert cache.stats()["blocks_hit_store"] >= 2
        assert reused_through(daemon, llama, long_ids) == 896

    with redis_cluster(tmp_path) as nodes:
        remote = "--remote", f"redis://127.0.0.1:{nodes[0].port}", "--remote-timeout", "20s"
        first = new_daemon(*remote)
        arguments = first.socket, REAL_MODELS[0], *ids[0, :70].tolist()
        result = warm_python(PUBLISH_AND_EXIT, *arguments)
        assert result.returncode == 0, result.stderr
        with monkeypatch.context() as patch:
            # The fingerprints must come from the daemon.
            patch.setattr(_reuse, "_process_memo", Memo(None))
            patch.delattr(_fingerprint, "_digest")
            assert_reused(first)

        # Without the cluster, so that only its own disk can serve.
        first.stop(signal.SIGKILL)
        assert_reused(new_daemon("--disk", first.disk, "--socket", first.socket))

        assert_reused(new_daemon(*remote))

        # The real model has two blocks, so the fullest node has some of the other's.
        assert sum(node.nr_blocks() for node in nodes) == 2 + 896 // PAGE
        third = new_daemon(*remote)
        max(nodes, key=Node.nr_blocks).kill()
        assert reused_through(third, llama, long_ids) < 896
        assert reused_through(third, llama, long_ids) == 896
        cache = PagedCache(llama, daemon=third.socket, daemon_deadline=PATIENCE_SECONDS)
        with cache, pytest.raises(DaemonError, match="could not be told"):
            cache.invalidate()
        assert reused_through(third, llama, long_ids) == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_daemon_in_mid_generation_changes_no_text(llama, daemon, number, caplog):

    class Saboteur:
        nr_calls = 0

        def put(self, _):
            self.nr_calls += 1
            if self.nr_calls == 10:
                daemon.stop(number) if number == signal.SIGKILL else daemon.send(number)

        def end(self):
            pass

    with attach(daemon, daemon_deadline=0.5) as pager:
        with PagedCache(llama, pager=pager) as cache:
            actual = generate(llama, IDS, cache, max_new_tokens=40, streamer=Saboteur())
            assert_same_generation(actual, generate(llama, IDS, max_new_tokens=40))
            with pytest.raises(DaemonError, match="daemon"):
                cache.flush()
            assert not cache.stats()["daemon_connected"]
        assert reused(llama, pager, actual.sequences) == 4 * PAGE
    assert "daemon" in caplog.text


@pytest.mark.parametrize("policy", ["exact", "snapkv:budget=64,window=2"])
def test_a_hit_in_memory_is_sent_again_to_a_daemon_that_lost_it(llama, daemon, policy):
    with attach(daemon) as pager:
        reused(llama, pager, IDS)
        pager.flush()
        daemon.stop(signal.SIGKILL)
        shutil.rmtree(daemon.disk)
        daemon.start()
        with PagedCache(llama, pager=pager, policy=policy) as cache:
            generate(llama, IDS, cache)
            assert cache.stats()["cache_tokens_reused"] == 96
    assert reused_through(daemon, llama) == 96


def test_caches_that_share_a_folder_and_a_daemon_need_no_store(daemon, tmp_path):
    model, ids = tiny_model("llama", "sdpa", head_dim=64), random_ids(1, 900)
    settings = {"daemon": daemon.socket, "daemon_deadline": PATIENCE_SECONDS}
    caches = [PagedCache(model, SMALL_RAM, tmp_path, **settings) for _ in range(2)]
    for cache, expected in zip(caches, (0, 896), strict=True):
        assert generate_counting(model, cache, ids)[2] == expected
        cache.flush()
        assert cache.stats()["pages_spilled"]
    for cache in caches:
        cache.close()
    assert not list(tmp_path.iterdir())


def test_a_gpu_and_the_cpu_share_through_the_daemon(gpu, daemon):
    model = tiny_model("llama", **TWO_LAYERS)
    assert reused_through(daemon, model, IDS[:, :40]) == 0
    with attach(daemon, device_mem="32M") as pager:
        assert reused(model.to(CUDA), pager, IDS[:, :66].to(CUDA)) == 32
    assert reused_through(daemon, model.cpu()) == 64


def test_an_invalidation_reaches_another_pagers_memory_and_spares_other_tenants(llama, daemon):
    with attach(daemon) as pager:
        assert [reused(llama, pager, IDS, tenant=x) for x in ("", "other")] == [0, 0]
        pager.flush()
        with PagedCache(llama, daemon=daemon.socket, daemon_deadline=PATIENCE_SECONDS) as cache:
            cache.invalidate()
        assert [reused(llama, pager, IDS, tenant=x) for x in ("", "other")] == [0, 96]


def test_blocks_go_to_the_daemon_and_say_when_it_did_not_answer(daemon):
    with attach(daemon) as writer, attach(daemon) as reader:
        assert writer.namespace("weights").put(["a"], [b"value"]).statuses == [BlockStatus.OK]
        space, buffer = reader.namespace("weights"), bytearray(5)
        assert (space.get(["a"], [buffer]).nr_leading, buffer) == (1, b"value")
        assert (writer.stats()["daemon_sent_bytes"], reader.stats()["daemon_connected"]) == (
            5,
            True,
        )
        daemon.stop(signal.SIGKILL)
        assert space.get(["a"], [buffer]).statuses == [BlockStatus.MISS]
        assert space.put(["a"], [b"other"]).statuses == [BlockStatus.UNANSWERED]
        assert space.delete(["a"]).statuses == [BlockStatus.UNANSWERED]
        with pytest.raises(DaemonError):
            space.invalidate()


def test_a_password_chooses_the_tenant(llama, new_daemon, tmp_path):
    config = tmp_path / "kvpagerd.ini"
    config.write_text("".join(f"[tenant {x}]\npassword = {x}-secret\nram = 24M\n" for x in "ab"))
    config.chmod(0o600)
    daemon, counts = new_daemon("--config", config), []
    for password in "a-secret", "b-secret", "a-secret":
        with attach(daemon, daemon_password=password) as pager:
            counts.append(reused(llama, pager, IDS))
    assert counts == [0, 0, 96]
    with pytest.raises(DaemonError, match="password"):
        attach(daemon, daemon_password="wrong")


def test_true_is_the_default_socket(llama, new_daemon, daemon, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(daemon.folder))
    (daemon.folder / "kvpager").mkdir(0o700)
    default = new_daemon("--socket", daemon.folder / "kvpager/kvpagerd.sock")
    with PagedCache(llama, daemon=True, daemon_deadline=PATIENCE_SECONDS) as cache:
        cache.prefill(IDS)
    assert reused_through(default, llama) == 96


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"daemon": ""}, "a socket's path"),
        ({"daemon": 7}, "a socket's path"),
        ({"daemon_password": "x"}, "need a daemon"),
        ({"daemon": False, "daemon_deadline": 1}, "need a daemon"),
        ({"daemon": "absent", "daemon_password": "se\0cret"}, "without a NUL$"),
        ({"daemon": "absent", "daemon_deadline": 0}, "above 0"),
        ({"daemon": "absent", "daemon_deadline": float("nan")}, "above 0"),
        ({"daemon": "absent", "daemon_deadline": "1s"}, "seconds"),
        ({"daemon": "absent", "store_size": "8M"}, "daemon, which has the store"),
    ],
)
def test_bad_settings_are_named(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgumentError, match=message):
        Pager(**settings)


def test_a_shared_pager_has_its_own_daemon(llama, pager, tmp_path):
    with pytest.raises(InvalidArgumentError, match="shared pager"):
        PagedCache(llama, pager=pager, daemon=tmp_path / "absent")


def test_the_commands_use_the_daemon(command, daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    folder = save_model(tmp_path / "model", tiny_tokenizer(), "llama")
    (tmp_path / "prompt.txt").write_text(real_text()[:200], encoding="utf-8")
    base = "generate", "--model", folder, "--prompt-file", tmp_path / "prompt.txt", "--json"
    base = *base, "--max-new-tokens", 2, "--daemon", daemon.socket, "--daemon-deadline", 60
    first, second = (json.loads(command(*base)[1]) for _ in range(2))
    expected = min(first["prompt_tokens"] - 1, (first["prompt_tokens"] + 1) // PAGE * PAGE)
    assert (first["tokens_reused"], second["tokens_reused"]) == (0, expected)
    assert first["token_ids"] == second["token_ids"]
    assert command(*base, "--no-reuse")[0] == 2

    # Its children would each take seconds to import torch.
    monkeypatch.setattr(bench_prefix, "_in_child", bench_prefix._measure)
    arguments = "--only", "prefix", "--quick", "--rounds", 1, "--model", folder, "--json"
    status, out, err = command("bench", *arguments, "--daemon", daemon.socket)
    assert status == 0, err
    hit, miss, flushed = (x for x in json.loads(out)["rows"] if x["name"].startswith("daemon"))
    assert (hit["tokens_reused"], hit["ratio"]) == (95, hit["baseline_ms"] / hit["ours_ms"])
    assert flushed["ours_ms"] > miss["ours_ms"]
    assert not list((tmp_path / "caches/kvpager/swap").iterdir())
