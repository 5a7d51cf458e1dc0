"""python -m kvpager eval and plot"""

import json
import math
import random
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvpager import Pager
from kvpager.evaluation import report, specs
from kvpager.evaluation.engine import Engine
from kvpager.evaluation.intervals import estimate
from kvpager.evaluation.outcome import Outcome, Tally
from kvpager.evaluation.passages import Cutter, Task
from kvpager.evaluation.peers.presses import measure_masked
from kvpager.evaluation.replay import replay
from kvpager.transformers import PagedCache
from support import (
    assert_close,
    logits,
    random_ids,
    real_text,
    save_model,
    tiny_model,
    tiny_tokenizer,
)

TASK = Task(context=600, continuation=6, turns=2, cue=3, answer=2)
SNAPKV = "snapkv:budget=64"


def cut(count, task=TASK):
    return Cutter(tiny_tokenizer(), task, seed=0).cut([("text.txt", real_text().strip())], count)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), tiny_tokenizer(), "llama")
    (folder / "text.txt").write_text(real_text().strip(), encoding="utf-8")
    return folder


@pytest.fixture
def run_eval(command, folder):
    task = [f"--{name}={value}" for name, value in vars(TASK).items()]
    inputs = "--model", folder, "--text", folder / "text.txt", "--passages", 2
    return lambda *arguments: command("eval", *inputs, *task, *arguments)


def rows_of(result):
    status, out, err = result
    assert status == 0, err
    return {row["policy"]: row for row in json.loads(out)["rows"]}


def test_two_texts_of_one_name_are_reported_apart(run_eval, folder, tmp_path):
    other = tmp_path / "text.txt"
    other.write_text(real_text()[::-1], encoding="utf-8")
    rows = rows_of(
        run_eval("--text", other, "--policy=exact", "--turns=0", "--context=32", "--json")
    )
    assert list(rows["exact"]["by_text"]) == [str(folder / "text.txt"), str(other)]


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
@torch.no_grad()
def test_a_replayed_prefill_equals_a_real_one(family):
    names = ["streaming", "h2o", "tova", "ada-snapkv", "scissorhands", "cascade"]
    policies = [f"{name}:budget=96" for name in names] + ["fastgen:recovery=0.5", "exact"]
    model, ids = tiny_model(family), random_ids(1, 501)
    engine = Engine(model, tiny_tokenizer(), policies, Pager())
    with engine.store() as batch:
        with engine.store() as store:
            recording = engine.record(store, ids[0, :-1].tolist())
        for policy in policies:
            with engine.store(policy) as store:
                replay(recording, store)
                engine.compress(store)
                batch.take(store)
        actual = engine.decode(batch, ids[:, -1:].expand(len(policies), 1))
    for policy, row in zip(policies, actual, strict=True):
        cache = PagedCache(model, policy=policy, tokenizer=tiny_tokenizer())
        logits(model, ids[:, :-1], cache)
        assert_close(row, logits(model, ids[:, -1:], cache)[0, 0])


@torch.no_grad()
def test_a_pruning_policy_gets_a_pruned_pass_of_its_own(llama):
    policy, ids = "pyramidinfer:keep=0.3", random_ids(1, 301)
    engine, cache = Engine(llama, None, [policy], Pager()), PagedCache(llama, policy=policy)
    with engine.store() as exact, engine.store(policy) as store:
        engine.fill(store, engine.record(exact, ids[0, :-1].tolist()))
        engine.compress(store)
        actual = engine.decode(store, ids[:, -1:])
    cache.prefill(ids[:, :-1])
    assert_close(actual, logits(llama, ids[:, -1:], cache)[:, 0])


@pytest.mark.parametrize(
    ("text", "path", "name"),
    [
        (" CSKV: Quant=INT4, Projections = My File ", "My File", "My File,quant=int4"),
        ('cskv:projections= "a, B=c:d" ,quant=int4', "a, B=c:d", '"a, B=c:d",quant=int4'),
        ('cskv:projections="plain"', "plain", "plain"),
        ('cskv:projections=" edge"', " edge", '" edge"'),
    ],
)
def test_a_spec_keeps_its_path(text, path, name):
    spec = specs.Spec.parse(text)
    assert (spec.parameters["projections"], str(spec)) == (path, f"cskv:projections={name}")
    assert specs.Spec.parse(str(spec)) == spec


def test_each_answer_lies_far_back_and_is_not_given_away():
    task = Task(context=600, continuation=6, turns=3, cue=8, answer=8)
    passages = cut(3, task)
    assert passages[:2] == cut(2, task)
    assert len({passage.stops for passage in passages}) == 1
    for passage in passages:
        prompt, stream = bytes(passage.prompt), bytes(passage.stream)
        for start in passage.stops[task.continuation :: task.answer]:
            assert 0 < prompt.index(stream[start - task.cue : start + task.answer]) < 0.7 * 600
            assert stream[start : start + task.answer] not in stream[:start]


def test_a_disk_gives_rows_of_their_own(run_eval, tmp_path):
    policies = [
        f"--policy={name}" for name in ("auto", "auto:recall=off", "quest:budget=64,dense=0")
    ]
    rows = rows_of(run_eval(*policies, "--ratios", 3, "--disk", tmp_path, "--json"))
    assert rows["auto:ratio=3,recall=off"]["read_share"] is None
    assert rows["auto:ratio=3,recall=on"]["read_share"] > 0
    assert 0 < rows["quest:ratio=3,budget=64,dense=0"]["read_share"] < 0.2
    status, _, err = run_eval("--policy", "quest")
    assert (status, "needs --disk" in err) == (2, True)


def test_figures_equal_those_of_plain_decoding(run_eval, folder):
    rows = rows_of(run_eval("--policy", SNAPKV, "--batch", 4, "--json"))
    model = AutoModelForCausalLM.from_pretrained(folder)
    losses, full_losses, divergences = [], [], []
    for passage in cut(2):
        ids, cache = (
            torch.tensor([passage.prompt + passage.stream]),
            PagedCache(model, policy=SNAPKV),
        )
        full = logits(model, ids)[0].log_softmax(-1)
        logits(model, ids[:, : TASK.context], cache)
        for at in range(TASK.context, TASK.context + TASK.continuation):
            ours = logits(model, ids[:, at : at + 1], cache)[0, 0].log_softmax(-1)
            losses.append(-float(ours[ids[0, at + 1]]))
            full_losses.append(-float(full[at, ids[0, at + 1]]))
            divergences.append(float((full[at].exp() * (full[at] - ours)).sum()))
    for name, own in (SNAPKV, losses), ("exact", full_losses):
        assert rows[name]["perplexity"] == pytest.approx(math.exp(statistics.fmean(own)), rel=1e-3)
    assert rows[SNAPKV]["kl"]["mean"] == pytest.approx(statistics.fmean(divergences), rel=1e-3)
    assert rows["exact"]["kl"] == {"mean": 0, "low": 0, "high": 0}
    assert 1 < rows[SNAPKV]["compression"] < TASK.context / 64 / 2
    assert rows[SNAPKV]["prefill_peak_share"] > 2


def test_a_run_resumes_and_redoes_only_what_is_asked(run_eval, tmp_path):
    path = tmp_path / "results"

    def run(*arguments):
        before = path.read_text() if path.exists() else ""
        rows = rows_of(run_eval("--results", path, "--json", "--policy", SNAPKV, *arguments))
        added = path.read_text().removeprefix(before).split("\n")[1:]
        return rows, [json.loads(line)["policy"] for line in added]

    first, _ = run()
    assert run() == (first, [])
    path.write_text(path.read_text()[:-20])
    assert run()[1] == ["exact", specs.FORGETFUL]
    assert set(run("--policy", "auto", "--ratios", "3")[1]) == {"exact", "auto:ratio=3"}
    assert set(run("--redo", "snapkv")[1]) == {"exact", SNAPKV}
    assert run("--passages", 3)[1] == ["exact", SNAPKV, specs.FORGETFUL]


def test_settings_chosen_in_one_run_are_reported_in_another(run_eval, command, tmp_path):
    arguments = "--policy", "tova", "--ratios", "3", "--json"
    tuning = run_eval(*arguments, "--quants", "int8,int4", "--turns", 0)
    (tmp_path / "tuning").write_text(tuning[1])
    tried = [row for name, row in rows_of(tuning).items() if name != "exact"]
    best = min(tried, key=lambda row: row["kl"]["mean"])["policy"]
    result = run_eval(
        *arguments, "--best-quants", tmp_path / "tuning", "--policy", "kivi", "--match-auto"
    )
    rows = rows_of(result)
    assert [name for name in rows if "tova" in name] == [best]
    assert rows["kivi"]["versus_auto"]["bytes_ratio"] >= 1

    (tmp_path / "report").write_text(result[1])
    assert command("plot", "--report", tmp_path / "report", "--out", tmp_path / "q.svg")[0] == 0
    assert "kivi" in (tmp_path / "q.svg").read_text()


def test_every_preset_is_in_the_default_table(run_eval):
    status, out, err = run_eval("--ratios", "3", "--passages", 1)
    assert status == 0, err
    for preset in specs.presets(has_disk=False):
        assert f"| {preset}" in out
    assert "Retrieval DOES NOT COUNT: it has fewer than 50 cases" in out


@pytest.mark.parametrize(
    ("full", "forgetful", "is_valid"), [(20, 4, True), (19, 0, False), (25, 5, False)]
)
def test_retrieval_counts_only_if_it_tells_caches_apart(full, forgetful, is_valid):
    def outcomes(nr_right):
        return [Outcome([1.0], [0.0], [True, index < nr_right] * 2, 1.0) for index in range(25)]

    summary = report.summarize(
        cut(1) * 25, {"exact": outcomes(full), specs.FORGETFUL: outcomes(forgetful)}
    )
    assert summary["retrieval_check"]["valid"] == is_valid
    assert summary["rows"][0]["retrieval"]["by_turn"] == [full / 25] * 2


def test_intervals_are_paired_and_as_wide_as_students():
    draw = random.Random(0)
    base = [draw.gauss(0, 100) for _ in range(12)]
    changes = [draw.gauss(1, 0.1) for _ in base]
    result = estimate(lambda a, b: a - b, [x + y for x, y in zip(base, changes, strict=True)], base)
    assert result["mean"] == pytest.approx(statistics.fmean(changes))
    width = 2 * 2.201 * statistics.stdev(changes) / math.sqrt(12)
    assert result["high"] - result["low"] == pytest.approx(width, rel=0.1)


@torch.no_grad()
def test_a_press_is_measured_as_attention_over_what_it_kept(llama):
    (passage,), engine = cut(1), Engine(llama, None, [], Pager())
    with engine.store() as store:
        recording = engine.record(store, passage.prompt)
    tally, kept = Tally("press", passage, None), torch.arange(TASK.context) % 3 == 0
    measure_masked(engine, recording, tally, kept.expand(4, 2, -1))

    ids = torch.tensor([passage.prompt + passage.stream])
    mask = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).tril()
    mask[TASK.context :, : TASK.context] = kept
    expected = logits(llama, ids, attention_mask=torch.where(mask, 0, -1e9)[None, None])[0]
    losses = torch.nn.functional.cross_entropy(expected[:-1], ids[0, 1:], reduction="none")
    assert_close(torch.tensor(tally.outcome.losses), losses[TASK.context :][: TASK.continuation])
    assert tally.outcome.decode_share == pytest.approx(1 / 3)


def test_capacity_grows_with_the_ratio(run_eval):
    rows = rows_of(
        run_eval("--capacity", "4M", "--policy", "exact", "--policy", "auto:ratio=3", "--json")
    )
    assert rows["auto:ratio=3"]["sequences"] > 3 * rows["exact"]["sequences"] > 0
    assert 3 <= rows["auto:ratio=3"]["compression"] < 6
    assert all(row["resident_peak_bytes"] <= 4 << 20 for row in rows.values())


def test_the_map_shows_precisions_and_tiers(command, folder, tmp_path):
    status, _, err = command(
        *("plot", "--model", folder, "--text", folder / "text.txt", "--out", tmp_path / "map.svg"),
        *("--policy", "snapkv:budget=200,quant=int4", "--context", 500),
    )
    assert status == 0, err
    picture = (tmp_path / "map.svg").read_text()
    assert all(f"{label}: " in picture for label in ("evicted", "4 bits", "16 bits", "ram"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "psychic"], "snapkv"),
        (["--ratios", "5,nan"], "above 1"),
        (["--quants", "int3"], "int4"),
        (["--peer", "oracle"], "kvpress"),
        (["--peer", "kvpress:press=wine"], "kvzip"),
        (["--peer", "quantized:bits=4"], "nbits"),
        (["--passages", "5000"], "lower --passages"),
        (["--context", "4096"], "lower --context"),
        (["--turns", "100"], "lower --turns"),
        (["--redo", "h2o"], "not among"),
        (["--results", "text.txt"], "not a result"),
        (["--results", "missing/results"], "cannot keep"),
        (["--best-quants", "text.txt"], "not a quality report"),
    ],
)
def test_bad_input(run_eval, folder, monkeypatch, arguments, cause):
    monkeypatch.chdir(folder)
    status, out, err = run_eval("--policy", "exact", *arguments)
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]
