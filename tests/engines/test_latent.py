"""PagedCache under cskv and lorc, against a dense cache with the same projections."""

import copy
import errno
import hashlib
import json

import pytest
import safetensors.torch
import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import rotate_half

import kvpager
from gpus import CUDA
from kvpager.transformers import PagedCache
from kvpager.transformers._weights_id import weights_id
from support import (
    TWO_LAYERS,
    assert_attends_to_kept,
    assert_close,
    assert_continues,
    assert_generates_alike,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    real_text,
    tiny_model,
    tiny_tokenizer,
)

# Of two KV heads, concatenated.
WIDTH = 32
SIDES = "keys", "values"
FULL, LOW = [(WIDTH, WIDTH)] * 2, [(20, 9), (13, 16)]
RECENT, SINKS, PAGE_TOKENS = 28, 4, 32


def make_model(family="llama", **changes):
    if family == "qwen2":
        changes |= {"use_sliding_window": False, "layer_types": ["full_attention"] * 2}
    model = tiny_model(family, **TWO_LAYERS | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.bias"):
            torch.nn.init.normal_(parameter)
    return model


def write_projections(path, model, ranks, method="cskv", width=WIDTH, rope="yes"):
    """Random subspaces of these ranks for each layer's keys and values. Returns the tensors."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer, pair in enumerate(ranks):
        for side, rank in zip(SIDES, pair, strict=True):
            basis = torch.linalg.qr(torch.randn(width, rank, generator=generator)).Q
            scales = 0.5 + torch.rand(rank, generator=generator)
            parts = basis * scales, (basis / scales).T, torch.randn(width, generator=generator)
            for name, part in zip(("down", "up", "offset"), parts, strict=True):
                tensors[f"layers.{layer}.{side}.{name}"] = part.contiguous()
    payload = b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
    metadata = {
        "format": "kvpager-projections",
        "version": "1",
        "method": method,
        "model": "a tiny one",
        "weights": weights_id(model),
        "rope": rope,
        "checksum": hashlib.blake2b(payload, digest_size=32).hexdigest(),
    }
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    return tensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Tiny, projected.safetensors"


@pytest.fixture
def policy(path):
    return f'cskv:projections="{path}"'


def project(model, dense, tensors, positions):
    """Replaces these tokens of a DynamicCache by what their latents expand to."""
    cos, sin = model.model.rotary_emb(torch.zeros(1), positions[None])
    for index, layer in enumerate(dense.layers):
        for side in SIDES:
            down, up, offset = (
                tensors[f"layers.{index}.{side}.{x}"] for x in ("down", "up", "offset")
            )
            x = getattr(layer, side)[0, :, positions]
            x = x * cos - rotate_half(x) * sin if side == "keys" else x
            x = (x.transpose(0, 1).flatten(1) - offset) @ down @ up + offset
            x = x.unflatten(1, (2, -1)).transpose(0, 1)
            x = x * cos + rotate_half(x) * sin if side == "keys" else x
            getattr(layer, side)[0, :, positions] = x


@pytest.mark.parametrize(("family", "method"), [("llama", "cskv"), ("qwen2", "lorc")])
def test_full_rank_loses_nothing(path, family, method):
    model, (ids, mask) = make_model(family), left_padded([150, 90])
    write_projections(path, model, FULL, method)
    cache = PagedCache(model, policy=f'{method}:projections="{path}"', chunk_tokens=64)
    assert_generates_alike(model, cache, ids, attention_mask=mask, max_new_tokens=12)
    assert cache.kept(0, 0, row=1).latent.any()


def test_full_rank_loses_nothing_under_learned_positions(path, policy):
    model = make_model("gpt2")
    write_projections(path, model, [(64, 64)] * 2, width=64, rope="no")
    assert_generates_alike(model, PagedCache(model, policy=policy), random_ids(1, 100))


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_lower_rank_equals_a_dense_cache_with_the_same_projections(path, policy, family):
    model, ids = make_model(family), random_ids(1, 200)
    tensors = write_projections(path, model, LOW)
    cache, dense, end = PagedCache(model, policy=policy), DynamicCache(), 0
    was_latent = torch.zeros(200, dtype=torch.bool)
    for step in ids.split([120, 1, 1, 1, 1, 1, 1, 40, 1, 33], dim=1):
        actual = logits(model, step, cache)
        assert_close(actual, logits(model, step, dense))
        end, latent = end + step.shape[1], cache.kept(1, 1).latent
        assert not latent[:SINKS].any()
        assert not latent[-RECENT:].any()
        assert latent[SINKS : -RECENT - PAGE_TOKENS].all()
        if len(positions := (latent & ~was_latent[:end]).nonzero()[:, 0]):
            project(model, dense, tensors, positions)
        was_latent[:end] = latent
    assert (actual - logits(model, ids)[:, -33:]).abs().max() > 0.1
    assert_close(cache.kept(1, 1, states=True).keys, dense.layers[1].keys[0, 1])
    stats = cache.stats()
    assert stats["cache_latent_tokens"] == int(was_latent.sum()) * stats["cache_streams"]
    assert stats["cache_projection_bytes"] >= sum(x.nbytes for x in tensors.values())


def test_latents_quantize(path, policy):
    model, ids = make_model(num_key_value_heads=1, head_dim=128), random_ids(1, 601)
    write_projections(path, model, [(64, 64)] * 2, width=128)
    plain, cache = (PagedCache(model, policy=policy + x) for x in ("", ",quant=int4"))
    for each in plain, cache:
        each.prefill(ids[:, :600])
    assert cache.stats()["cache_page_bytes"] < 0.6 * plain.stats()["cache_page_bytes"]
    kept, expected = cache.kept(0, 0, states=True), plain.kept(0, 0, states=True)
    assert set(kept.key_bits[kept.latent].tolist()) == {4}
    for side in SIDES:
        ours, theirs = getattr(kept, side), getattr(expected, side)
        assert 0 < (ours - theirs).norm() < 0.15 * theirs.norm()
    assert_attends_to_kept(model, cache, ids[:, 600:], 0.05)


def test_latent_pages_spill(path, policy, tmp_path):
    model, ids = make_model(), random_ids(6, 900)
    write_projections(path, model, FULL)
    small = PagedCache(model, "1MiB", tmp_path, policy, chunk_tokens=64, reuse=False)
    large = PagedCache(model, policy=policy, chunk_tokens=64)
    assert_same_generation(*(generate(model, ids, x, max_new_tokens=2) for x in (small, large)))
    heads = [small.kept(layer, 0, row) for layer in range(2) for row in range(6)]
    assert any(x.latent[i] and x.tiers[i] == "disk" for x in heads for i in range(len(x)))
    assert small.stats()["resident_peak_bytes"] <= 1 << 20


def test_forks_crops_and_beams(path, policy):
    model, ids = make_model(), random_ids(1, 200)
    write_projections(path, model, FULL)
    cache = PagedCache(model, policy=policy)
    logits(model, ids[:, :190], cache)
    for length in 189, 128, 77, 3:
        with copy.deepcopy(cache) as fork:
            fork.crop(length - 190)
            other = torch.cat([ids[:, :length], random_ids(1, 90, seed=length)], 1)
            assert_continues(model, fork, other[:, :-1])
            assert_continues(model, fork, other)
    assert_continues(model, cache, ids)
    assert_generates_alike(model, cache, ids[:, :120], num_beams=3)


def test_positions_must_count_the_tokens(path, policy):
    model, (ids, mask) = make_model(), left_padded([40, 30])
    write_projections(path, model, LOW)
    cache = PagedCache(model, policy=policy)
    for inputs in {"attention_mask": mask}, {"position_ids": torch.arange(1, 41)[None]}:
        with pytest.raises(kvpager.InvalidArgumentError, match="position_ids must count"):
            logits(model, ids, cache, **inputs)
    assert cache.get_seq_length() == 0
    logits(model, ids, cache, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))


def test_rope_that_cannot_be_taken_off_is_refused(path, policy):
    model = make_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    write_projections(path, model, LOW)
    with pytest.raises(kvpager.UnsupportedError, match="RoPE cannot be taken off"):
        PagedCache(model, policy=policy)


def test_a_bad_file_is_refused_with_the_cause(path, policy, tmp_path):
    def assert_refused(number, cause, policy=policy):
        with pytest.raises(kvpager.ProjectionsError, match=cause) as caught:
            PagedCache(model, policy=policy)
        assert caught.value.errno == number

    model = make_model()
    assert_refused(errno.ENOENT, "Tiny, projected.*No such file")
    assert_refused(errno.EISDIR, "directory|folder", f"cskv:projections={tmp_path}")
    write_projections(path, model, LOW[:1])
    assert_refused(errno.EINVAL, "layer")
    write_projections(path, model, LOW)
    intact = path.read_bytes()
    path.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    assert_refused(errno.EBADMSG, "damaged")
    path.write_bytes(intact[:-100])
    assert_refused(errno.EBADMSG, "cut short")
    path.write_bytes(intact.replace(b'"version":"1"', b'"version":"9"'))
    assert_refused(errno.ENOTSUP, "version")
    path.write_bytes(intact)
    model.model.layers[1].self_attn.k_proj.weight.data.neg_()
    assert_refused(errno.EINVAL, "weights")


def test_full_rank_loses_nothing_on_a_device(gpu, path, policy):
    model = make_model()
    write_projections(path, model, FULL)
    with PagedCache(model.to(CUDA), policy=policy, device_mem="32M") as cache:
        assert_generates_alike(model, cache, random_ids(1, 100).to(CUDA), max_new_tokens=3)
        assert cache.kept(0, 0).latent.any()


def test_the_commands_take_a_file(command, path, policy, tmp_path):
    model, text, results = make_model(), tmp_path / "text.txt", tmp_path / "results"
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    text.write_text(real_text()[:3000].strip(), encoding="utf-8")
    common = "--model", tmp_path, "--policy", policy
    task = "--context", 150, "--continuation", 2, "--passages", 1, "--turns", 0
    evaluate = "eval", *common, "--text", text, *task, "--results", results, "--json"
    continue_text = "generate", *common, "--prompt-file", text, "--disk", tmp_path / "swap"
    for arguments in evaluate, continue_text:
        status, _, err = command(*arguments)
        assert (status, path.name in err) == (2, True)

    contents, divergences = [], []
    for ranks in FULL, LOW:
        write_projections(path, model, ranks)
        contents.append(path.read_bytes())
    for content in *contents, contents[0]:
        path.write_bytes(content)
        status, out, err = command(*evaluate)
        assert status == 0, err
        divergences.append({x["policy"]: x for x in json.loads(out)["rows"]}[policy]["kl"]["mean"])
    assert divergences[0] == divergences[2] < 1e-4 < divergences[1]
    assert results.read_text().count("cskv") == 2

    assert "are latent" in command(*continue_text, "--max-new-tokens", 1)[1]
    picture = tmp_path / "map.svg"
    assert command("plot", *common, "--text", text, "--context", 150, "--out", picture)[0] == 0
    assert "latent, " in picture.read_text()
