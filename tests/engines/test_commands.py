"""python -m kvpager"""

import io
import json
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvpager.cli.swap_folder import default_swap_folder
from support import REAL_MODELS, SMALL_RAM, real_text, save_model

TEMPLATE = "{% for m in messages %}Question: {{ m.content }}\n{% endfor %}Answer:"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODELS[1])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return save_model(tmp_path_factory.mktemp("model"), tokenizer, "llama")


@pytest.fixture
def prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    path = tmp_path / "prompt.txt"
    path.write_text(real_text()[:8000].strip(), encoding="utf-8")
    return path


def expected_ids(folder, tokenizer, text, nr_tokens):
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=nr_tokens)
    return output[0, ids.shape[1] :].tolist()


def test_generate_streams_text_and_says_where_the_cache_lived(
    warm_python, folder, tokenizer, prompt
):
    arguments = ["--model", folder, "--prompt-file", prompt, "--ram", SMALL_RAM]
    result = warm_python("import kvpager.__main__", "generate", *arguments, "--max-new-tokens", 6)
    assert result.returncode == 0, result.stderr
    text, summary = result.stdout.rsplit("\n\n", 1)
    chat = f"Question: {prompt.read_text(encoding='utf-8')}\nAnswer:"
    assert text == tokenizer.decode(expected_ids(folder, tokenizer, chat, 6))
    assert summary.startswith("KV cache: ")
    assert f"on disk in {default_swap_folder()}" in summary


def test_json_from_standard_input_without_the_template(
    command, folder, tokenizer, prompt, tmp_path, monkeypatch
):
    text = prompt.read_text(encoding="utf-8")
    saved = text.replace("\n", "\r\n").encode("utf-16")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(saved)))
    status, out, _ = command(
        *("generate", "--model", folder, "--prompt-file", "-", "--no-chat-template", "--json"),
        *("--ram", SMALL_RAM, "--disk", tmp_path / "swap", "--no-reuse", "--max-new-tokens", 5),
    )
    result = json.loads(out)
    assert status == 0
    assert result["token_ids"] == expected_ids(folder, tokenizer, text, 5)
    assert result["pages_faulted"] > 0
    assert result["resident_peak_bytes"] <= result["budget_bytes"] < result["logical_bytes"]
    assert not list((tmp_path / "swap").iterdir())


def test_generate_says_what_a_lossy_policy_kept(command, folder, prompt):
    arguments = "generate", "--model", folder, "--prompt-file", prompt, "--max-new-tokens", 3
    status, out, _ = command(*arguments, "--policy", "fastgen")
    assert status == 0
    assert "fastgen kept " in out.splitlines()[-1]
    result = json.loads(command(*arguments, "--policy", "snapkv:budget=100", "--json")[1])
    assert 0 < result["cache_kept_tokens"] <= 100 * result["cache_streams"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--ram", "lots"], 2, "lots"),
        (["--ram", "0"], 2, "ram"),
        (["--ram", "1K"], 2, "budget"),
        (["--policy", "psychic"], 2, "exact"),
        (["--max-new-tokens", "-3"], 2, "max-new-tokens"),
        (["--prompt-file", "missing.txt"], 2, "missing.txt"),
        (["--encoding", "klingon"], 2, "klingon"),
        (["--model", "./missing"], 2, "./missing"),
        (["--model", "."], 2, "cannot load"),
        (["--disk", "prompt.txt/swap"], 2, "prompt.txt/swap"),
        (["--ram", SMALL_RAM, "--disk-size", "1M"], 1, "disk"),
    ],
)
def test_errors(command, folder, prompt, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(prompt.parent)
    result = command("generate", "--model", folder, "--prompt-file", prompt, "--json", *arguments)
    assert result[:2] == (status, "")
    assert cause in result[2].splitlines()[-1]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [("bloom", {}, "ALiBi"), ("gpt2", {"max_position_embeddings": 64}, "at most 64")],
)
def test_a_model_that_cannot_take_the_prompt(command, tokenizer, prompt, family, changes, cause):
    folder = save_model(prompt.parent / "model", tokenizer, family, **changes)
    status, out, err = command("generate", "--model", folder, "--prompt-file", prompt)
    assert (status, out) == (2, "")
    assert cause in err


def test_generation_stops_where_learned_positions_end(command, tokenizer, prompt):
    folder = save_model(prompt.parent / "model", tokenizer, "gpt2", max_position_embeddings=16)
    prompt.write_text("Hello")
    status, out, _ = command("generate", "--model", folder, "--prompt-file", prompt, "--json")
    assert (status, json.loads(out)["cache_tokens"]) == (0, 16)


def test_default_swap_avoids_folders_that_cannot_be_made(prompt, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prompt))
    assert str(default_swap_folder()) == "/var/tmp"


def test_bench_reports_the_median_of_its_rounds(command, folder):
    status, out, _ = command("bench", "--quick", "--rounds", 3, "--model", folder, "--json")
    rows = json.loads(out)["rows"]
    assert status == 0
    assert {row["name"].split(",")[0] for row in rows} == {
        "attention f16",
        "attention bf16",
        "model decode f32",
    }
    for row in rows:
        rounds = zip(row["baseline_rounds_ms"], row["ours_rounds_ms"], strict=True)
        assert row["ratio"] == statistics.median(peer / ours for peer, ours in rounds)
        assert row["baseline"]
        assert row["target"] is None
    floors = [row["read_gb_per_s"] for row in rows if row["name"].endswith(", floor")]
    assert min(floors) > 0


def test_bench_checks_the_prefills_that_it_times(command, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    status, out, err = command("bench", "--quick", "--only", "prefill", "--rounds", 1, "--json")
    assert status == 0, err
    errors = {row["name"].split(",")[0]: row["relative_error"] for row in json.loads(out)["rows"]}
    assert errors.keys() == {"prefill f32", "prefill f16", "prefill bf16"}
    assert max(errors.values()) < 0.02


def test_bench_counts_what_recall_reads(command, folder):
    arguments = "--quick", "--only", "recall", "--rounds", 2, "--model", folder, "--json"
    status, out, err = command("bench", *arguments)
    assert status == 0, err
    streamed, resident = json.loads(out)["rows"]
    assert ("streamed" in streamed["baseline"], "RAM" in resident["baseline"]) == (True, True)
    assert streamed["read_bytes_per_token"] > 0
    assert 0 < streamed["read_share"] < 1.1


def test_bench_holds_a_pruned_prefill_against_two_full_ones(command, folder, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    arguments = "bench", "--quick", "--only", "pruning", "--rounds", 1, "--model", folder
    status, out, err = command(*arguments, "--json")
    assert status == 0, err
    rows = json.loads(out)["rows"]
    assert [row["baseline"] for row in rows] == ["PagedCache, exact", "DynamicCache, sdpa"]
    assert all(0 < row["kept_share"] < 1 for row in rows)
    assert command(*arguments, "--pruner", "snapkv")[0] == 2
