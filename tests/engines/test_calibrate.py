"""The projections that `python -m kvpager calibrate` fits and writes."""

import errno
import hashlib
import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

from kvpager import InvalidArgumentError, UnsupportedError
from kvpager.calibration import cskv, lorc, passages
from kvpager.calibration.factors import balance
from kvpager.calibration.moments import measure
from kvpager.calibration.ranks import allot
from kvpager.calibration.replay import replay
from kvpager.calibration.sites import find_sites
from kvpager.transformers._weights_id import weights_id
from support import (
    TWO_LAYERS,
    assert_close,
    logits,
    random_ids,
    real_text,
    save_model,
    tiny_model,
    tiny_tokenizer,
)

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 2.0,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
    "original_max_position_embeddings": 2048,
}


def quiet(*_):
    pass


def with_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


def restored(factors, rows):
    return (rows - factors.offset) @ factors.down @ factors.up + factors.offset


def cached_rows(model, sites, ids):
    states = {}
    with torch.no_grad():
        replay(model, ids, lambda source, side, new: states.setdefault((source, side), new))
    return {site: site.rows(states[site.source, site.side]) for site in sites}


def text_passages():
    return passages.split(*passages.tokenize(tiny_tokenizer(), real_text()[:2000], 200), 200, None)


@pytest.fixture(scope="module")
def measured():
    model = tiny_model("llama", **TWO_LAYERS)
    return measure(model, find_sites(model), text_passages()[0], 0, quiet)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), tiny_tokenizer(), "llama", **TWO_LAYERS)


@pytest.fixture
def calibrate(command, folder, tmp_path, monkeypatch):
    """Runs the command in an empty folder but for `text`. Later options win."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(real_text()[:2000])
    usual = "--method", "cskv", "--keep", 0.5, "--text", "text", "--tokens", 200, "--out", "out"
    return lambda *options: command("calibrate", "--model", folder, *usual, *options)


def read(path):
    with safe_open(path, "pt") as file:
        return file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "phi3", "cohere"])
def test_sites_hold_the_weights_that_make_the_cache(family):
    model = with_biases(tiny_model(family, **TWO_LAYERS))
    sites, inputs = find_sites(model), {}
    for site in sites:
        site.projection.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0][0].double()}))
    projections = lorc.fit(sites, 1, quiet)
    for site, rows in cached_rows(model, sites, random_ids(1, 40)[0]).items():
        assert_close(inputs[site.projection] @ site.weight() + site.bias(), rows)
        assert_close(restored(projections[site], rows), rows, 1e-9)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss"])
def test_a_replay_that_changes_nothing_gives_the_models_logits(family):
    model, ids = tiny_model(family, **TWO_LAYERS), random_ids(1, 150)
    assert_close(replay(model, ids[0], lambda source, side, new: new), logits(model, ids)[0])


def test_a_replay_folds_only_what_has_left_the_window():
    model, ids = tiny_model("llama", **TWO_LAYERS), random_ids(1, 70)
    folded = replay(model, ids[0], lambda source, side, new: 0 * new)
    changed = (folded - logits(model, ids)[0]).abs().amax(1) > 1e-3
    assert changed.tolist() == [False] * 64 + [True] * 6


def test_lorc_ranks_never_rise_and_its_error_is_the_next_singular_value():
    sites = find_sites(tiny_model("gpt2", num_hidden_layers=6))
    for keep in 0.1, 0.5, 0.8:
        projections = lorc.fit(sites, keep, quiet)
        ranks = [projections[site].rank for site in sites]
        assert keep * 768 - 16 < sum(ranks) <= keep * 768
        for side in ranks[::2], ranks[1::2]:
            assert side == sorted(side, reverse=True)
        assert ranks[0] + ranks[1] > ranks[-2] + ranks[-1]
        for site, factors in projections.items():
            weight = site.weight()
            error = torch.linalg.matrix_norm(weight - weight @ factors.down @ factors.up, 2)
            singular = [*torch.linalg.svdvals(weight), 0]
            assert float(error) == pytest.approx(float(singular[factors.rank]), abs=1e-9)


@pytest.mark.parametrize("may_rise", [False, True])
@pytest.mark.parametrize("keep", [0.1, 0.27, 0.55, 0.9])
def test_ranks_fill_their_slices(measured, keep, may_rise):
    keys, values = list(measured)[:2]
    worths = {
        replace(site, layer=layer, gain=torch.ones(1024)): lead - 40 * layer - torch.arange(1024.0)
        for layer in range(8)
        for site, lead in [(keys, 0), (values, 200)]
    }
    ranks = list(allot(worths, keep, may_rise).values())
    assert 0.9 * keep <= sum(ranks) / (16 * 1024) <= keep
    for key_rank, value_rank in zip(ranks[::2], ranks[1::2], strict=True):
        nr_slices = -(-max(key_rank, value_rank) // 256)
        assert key_rank % (8 * nr_slices) == 0 or key_rank < 8 * nr_slices
        assert value_rank % (16 * nr_slices) == 0
    assert may_rise or ranks[::2] == sorted(ranks[::2], reverse=True)


def test_cskv_starts_by_discarding_the_least_singular_values(measured):
    for site, moments in measured.items():
        factors = cskv.initialize(site, moments, 12)
        scaled = moments.input_scales[:, None] * site.weight()
        error = (scaled - scaled @ factors.down @ factors.up).square().sum()
        assert_close(error, torch.linalg.svdvals(scaled)[12:].square().sum(), 1e-9)


def test_training_reaches_the_least_loss_of_its_rank(measured):
    for site, moments in measured.items():
        factors = cskv.train(cskv.initialize(site, moments, 12), moments, 100)
        least = float(cskv.spectrum(moments)[12:].sum())
        assert cskv.loss(factors, moments) == pytest.approx(least, rel=0.01)


def test_latents_are_balanced_for_the_quantizer(measured):
    for site, moments in measured.items():
        plain = cskv.initialize(site, moments, 12)
        factors = balance(plain, site.side, moments.covariance, moments.metric)
        assert_close(factors.down @ factors.up, plain.down @ plain.up, 1e-9)
        held = factors.down.T @ moments.covariance @ factors.down
        costs = factors.up @ moments.metric @ factors.up.T
        assert_close(held, held.diag().diag(), 1e-9)
        assert float(held.diag().mean()) == pytest.approx(1)
        expected = held if site.side == "values" else torch.eye(12).double()
        assert_close(costs / costs.diag().mean(), expected, 1e-9)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3n_text"])
def test_training_beats_its_start_on_held_out_text(family):
    model = with_biases(tiny_model(family))
    sites = find_sites(model)
    assert {site.layer for site in sites} == set(range(2 if family == "gemma3n_text" else 4))
    result = cskv.fit(model, sites, 0.5, *text_passages(), nr_steps=5, seed=0, progress=quiet)
    assert 0 < result.trained_loss < 0.9 * result.initial_loss


def test_held_out_passages_come_after_all_others():
    training, held_out = passages.split([-1], list(range(10_000)), 3000, 512)
    assert (training.nr_tokens, held_out.nr_tokens) == (3000, 750)
    assert all(ids[0] == -1 and len(ids) <= 512 for ids in training.ids + held_out.ids)
    assert len(torch.cat(training.ids).unique()) == 1 + 3000 - 250
    assert training.ids[3][1:251].equal(training.ids[3][251:])
    assert training.ids[-1].max() < held_out.ids[0][1:].min()
    with pytest.raises(InvalidArgumentError, match="1 of the 2 tokens"):
        passages.split([], [7], 3000, None)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {}, "keys are no linear function.*use cskv"),
        ("llama", {"rope_parameters": LONGROPE}, "LlamaForCausalLM: its RoPE cannot be taken off"),
        ("gpt_neox", {}, "GPTNeoXForCausalLM: layer 0's keys come from none of k_proj"),
    ],
)
def test_models_out_of_reach_are_refused_with_the_cause(family, changes, cause):
    with pytest.raises(UnsupportedError, match=cause):
        lorc.fit(find_sites(tiny_model(family, **TWO_LAYERS, **changes)), 0.5, quiet)


def test_weights_id_names_the_attention_weights_alone():
    import peft

    model = tiny_model("llama", **TWO_LAYERS)
    attention = model.model.layers[1].self_attn
    with torch.no_grad():
        attention.k_proj.weight[0, 0] = -1e-12
        name = weights_id(model)
        assert weights_id(model.half()) == weights_id(model.bfloat16()) == name
        model.lm_head.weight.neg_()
        assert weights_id(peft.get_peft_model(model, peft.LoraConfig())) == name
        attention.k_proj.weight[0, 1].neg_()
        assert weights_id(model) != name


@pytest.mark.parametrize("method", ["lorc", "cskv"])
def test_the_command_writes_the_format(calibrate, folder, method):
    status, out, err = calibrate("--method", method, "--keep", "75%", "--json")
    result, (metadata, tensors) = json.loads(out), read("out")
    assert status == 0
    assert "4/4" in err
    assert result["kept"] == 0.75
    checksum = hashlib.blake2b(digest_size=32)
    for layer in range(2):
        for side in "keys", "values":
            rank = result["ranks"][side][layer]
            for part, shape in ("down", (32, rank)), ("up", (rank, 32)), ("offset", (32,)):
                tensor = tensors.pop(f"layers.{layer}.{side}.{part}")
                assert (tensor.shape, tensor.dtype) == (shape, torch.float32)
                checksum.update(tensor.numpy().tobytes())
    assert not tensors
    assert metadata == {
        "format": "kvpager-projections",
        "version": "1",
        "method": method,
        "model": str(folder),
        "weights": weights_id(tiny_model("llama", **TWO_LAYERS)),
        "rope": "yes",
        "checksum": checksum.hexdigest(),
    }


def test_no_steps_write_the_initialization(calibrate):
    initial, trained = (json.loads(calibrate("--json", "--steps", n)[1]) for n in (0, 9))
    assert initial["ranks"] == trained["ranks"]
    assert initial["trained_loss"] == pytest.approx(trained["initial_loss"])
    assert trained["trained_loss"] < trained["initial_loss"]


@pytest.mark.parametrize("text", ["Call me Ishmael.", "a a a a"])
def test_a_short_text_works_with_a_warning(calibrate, tmp_path, text):
    (tmp_path / "text").write_text(text)
    status, _, err = calibrate("--keep", 1)
    assert status == 0
    assert "a longer one gives better projections" in err
    tensors = read("out")[1]
    for name in [name for name in tensors if name.endswith("down")]:
        assert_close(tensors[name] @ tensors[name.replace("down", "up")], torch.eye(32))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--keep", 0), "not a fraction"),
        (("--keep", 50), "not a fraction"),
        (("--keep", "nan"), "not a fraction"),
        (("--keep", 0.01), "this model needs 0.0313"),
        (("--text", "absent"), "cannot read absent"),
        (("--text", os.devnull), "is empty"),
        (("--model", "./absent"), "no such folder"),
        (("--model", "./absent", "--out", "absent/out"), "cannot write absent/out"),
        (("--out", "."), "not a regular file"),
        (("--out", "text"), "holds no projections"),
        (("--device", "cuda:63"), "no device cuda:63"),
    ],
)
def test_bad_usage_names_its_cause_and_writes_nothing(calibrate, options, cause):
    status, out, err = calibrate(*options)
    assert (status, out, os.listdir()) == (2, "", ["text"])
    assert cause in err


def test_cskv_needs_a_text(command):
    status, _, err = command("calibrate", "--model=m", "--method=cskv", "--keep=1", "--out=out")
    assert status == 2
    assert "--text" in err


def test_a_failed_write_leaves_the_earlier_file(calibrate, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    calibrate("--method", "lorc")
    before = read("out")[0]
    monkeypatch.setattr(os, "fsync", fail)
    status, _, err = calibrate("--method", "lorc", "--keep", 1)
    assert (status, sorted(os.listdir())) == (1, ["out", "text"])
    assert "No space left" in err
    assert read("out")[0] == before
