"""python -m kvpager, with a device."""

import json
import statistics

import pytest
import torch

from kvpager.cli import bench_decode
from support import TWO_LAYERS, real_text, run_python, save_model, tiny_tokenizer

BENCH = "bench", "--device", "cuda", "--quick", "--rounds", 1


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    """The arguments of a short run."""
    folder = save_model(tmp_path_factory.mktemp("model"), tiny_tokenizer(), "llama", **TWO_LAYERS)
    (folder / "prompt.txt").write_text(real_text()[:60], encoding="utf-8")
    files = "--model", folder, "--prompt-file", folder / "prompt.txt", "--disk", folder / "swap"
    return "generate", *files, "--max-new-tokens", 3


def test_generate_moves_the_model_and_gives_the_text_of_the_cpu(command, generate, gpu):
    expected = json.loads(command(*generate, "--json")[1])
    result = json.loads(command(*generate, "--json", "--device-mem", "8M")[1])
    assert result["token_ids"] == expected["token_ids"]
    assert (result["model_device"], result["device"]) == ("cuda:0", "cuda:0")
    assert 0 < result["device_peak_bytes"] <= result["device_budget_bytes"] == 8 << 20


def test_the_default_budget_is_what_the_weights_leave(command, generate, stand_in):
    assert "of 32.0 MiB, with 0 pages offloaded" in command(*generate, "--device", "cuda")[1]


def test_without_cuda_in_torch(command, generate, emulated_plugin, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = command(*generate, "--json", "--device-mem", "8M")
    assert (status, json.loads(out)["model_device"]) == (0, "cpu")
    assert "only the cache is on cuda:0" in err
    status, _, err = command(*BENCH)
    assert status == 1
    assert "torch" in err


def test_errors(command, generate, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPAGER_CUDA_PLUGIN", str(tmp_path / "absent.so"))
    for arguments, status, cause in (
        ((*generate, "--device", "cuda"), 1, "absent.so"),
        ((*generate, "--device", "tpu"), 2, "cuda:N"),
        ((*generate, "--device", "cpu", "--device-mem", "1G"), 2, "CPU"),
        ((*BENCH, "--only", "model"), 2, "--device cpu"),
    ):
        result = command(*arguments)
        assert result[:2] == (status, "")
        assert cause in result[2].splitlines()[-1]


def test_bench_needs_no_transformers_to_say_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPAGER_CUDA_PLUGIN", str(tmp_path / "absent.so"))
    code = "import sys; sys.modules['transformers'] = None; import kvpager.__main__"
    result = run_python("-c", code, *BENCH, "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "absent.so" in result.stderr


def test_bench_compares_with_the_fastest_setup_that_runs(command, gpu):
    status, out, err = command(*BENCH, "--json")
    assert status == 0, err
    (row,) = json.loads(out)["rows"]
    times = row["baseline_setups_ms"]
    assert row["baseline"] == f"torch SDPA, {min(times, key=times.get)}"
    assert len(times | row["baseline_refusals"]) == 12
    rounds = zip(row["baseline_rounds_ms"], row["ours_rounds_ms"], strict=True)
    assert row["ratio"] == statistics.median(peer / ours for peer, ours in rounds)
    assert (row["kernel"], row["target"]) == ("cuda", None)
    assert row["host_syncs"] == row["pages_offloaded"] == 0
    assert 0 < row["relative_error"] < 2e-3


def test_bench_gives_no_time_for_a_wrong_output(command, stand_in, monkeypatch):
    fill = bench_decode.PagedDecode._fill
    monkeypatch.setattr(bench_decode.PagedDecode, "_fill", lambda x, s, k, v: fill(x, s, v, k))
    status, out, err = command(*BENCH, "--json")
    assert (status, out) == (1, "")
    assert "paged attention differs" in err
