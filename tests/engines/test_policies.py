"""PagedCache under lossy policies."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvpager
from kvpager import _abi
from kvpager.transformers import PagedCache
from kvpager.transformers._token_classes import token_classes
from support import (
    assert_attends_to_kept,
    assert_close,
    assert_generates_alike,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    real_text,
    record_passes,
    tiny_model,
    tiny_tokenizer,
)

BUDGET = 96
# Of a scorer, or of a file: see test_latent.
NEED_A_NAME = {"custom", "cskv", "lorc"}
EVICTORS = [
    name
    for name in kvpager.policy_names()
    if name not in NEED_A_NAME and kvpager.PolicyTraits.TAKES_BUDGET in kvpager.policy_traits(name)
]
OTHERS = ["auto:ratio=3", "keep:quant=int4", "kivi", "zipcache", "fastgen:recovery=0.5"]
OTHERS += ["pyramidinfer:keep=0.3,quant=int8"]
PRESETS = [f"{name}:budget={BUDGET}" for name in EVICTORS] + OTHERS
SNAPKV = f"snapkv:budget={BUDGET}"


def make_cache(model, policy, **options):
    return PagedCache(model, policy=policy, tokenizer=tiny_tokenizer(), **options)


def heads(cache):
    return [(layer, head) for layer, count in enumerate(cache.kv_heads) for head in range(count)]


def kept_positions(cache, row=0):
    return [cache.kept(*head, row).positions.tolist() for head in heads(cache)]


def assert_within_budget(cache):
    stats = cache.stats()
    assert 0 < stats["cache_kept_tokens"] <= BUDGET * stats["cache_streams"]


def test_the_presets_here_are_all_that_there_are():
    names = {policy.partition(":")[0] for policy in PRESETS}
    assert names == set(kvpager.policy_names()) - NEED_A_NAME - {
        "exact",
        "quest",
    }  # see test_recall


@pytest.mark.parametrize("policy", PRESETS)
def test_a_preset_saves_memory_through_two_turns(llama, policy):
    cache, ids = make_cache(llama, policy, chunk_tokens=200), random_ids(1, 600)
    passes = record_passes(llama)
    for _ in range(2):
        ids = generate(llama, ids, cache, max_new_tokens=12).sequences
        stats = cache.stats()
        assert stats["cache_tokens"] == ids.shape[1] - 1
        assert stats["cache_footprint_bytes"] < stats["cache_logical_bytes"]
        assert stats["cache_kept_tokens"] == sum(map(len, kept_positions(cache)))
        if "budget" in policy:
            assert_within_budget(cache)
        ids = torch.cat([ids, random_ids(1, 50, seed=1)], dim=1)
    assert sum(columns for _, columns in passes) == cache.get_seq_length()


@pytest.mark.parametrize("name", EVICTORS)
def test_a_budget_that_is_never_reached_loses_nothing(llama, name):
    assert_generates_alike(llama, make_cache(llama, f"{name}:budget=4000"), random_ids(2, 70))


@pytest.mark.parametrize("policy", [SNAPKV, f"streaming:budget={BUDGET}", "keep:quant=int4"])
def test_a_pass_attends_to_what_kept_reads_back(policy):
    # With one KV head, a dense cache can hold each layer's survivors.
    model = tiny_model("llama", num_key_value_heads=1)
    ids, cache = random_ids(1, 301), make_cache(model, policy)
    logits(model, ids[:, :300], cache)
    assert {tier for head in heads(cache) for tier in cache.kept(*head).tiers} == {"ram"}
    assert_attends_to_kept(model, cache, ids[:, 300:], 0.05 if "quant" in policy else 1e-3)


def test_kept_gives_precisions_and_tiers(llama, tmp_path):
    cache = make_cache(llama, "keep:kquant=int8,vquant=int4", ram="1MiB", disk=tmp_path)
    generate(llama, random_ids(4, 1200), cache, max_new_tokens=1)
    kept = cache.kept(0, 1, row=-1)
    assert kept.positions.tolist() == list(range(1200))
    assert (kept.key_bits.median(), kept.value_bits.median(), kept.key_bits[-1]) == (8, 4, 16)
    assert kept.keys is None
    assert {x for row in range(4) for h in heads(cache) for x in cache.kept(*h, row).tiers} == {
        "ram",
        "disk",
    }
    for arguments in (4, 0), (0, 2), (0, 0, 4), ("0", 0):
        with pytest.raises(kvpager.InvalidArgumentError, match="must be from 0 to"):
            cache.kept(*arguments)


@pytest.mark.parametrize("policy", [SNAPKV, f"h2o:budget={BUDGET}"])
def test_a_prompt_in_chunks_is_compressed_as_a_whole(llama, policy):
    ids = random_ids(1, 300)
    whole, chunked = make_cache(llama, policy), make_cache(llama, policy, chunk_tokens=70)
    assert_same_generation(generate(llama, ids, chunked), generate(llama, ids, whole))
    assert kept_positions(chunked) == kept_positions(whole)


def test_padded_rows_equal_rows_run_alone(llama):
    (ids, mask), cache = left_padded([300, 170, 20]), make_cache(llama, SNAPKV, chunk_tokens=64)
    together = generate(llama, ids, cache, attention_mask=mask)
    for row in range(3):
        single = make_cache(llama, SNAPKV)
        alone = generate(llama, ids[row][mask[row] == 1][None], single)
        assert_close(torch.stack(together.logits)[:, row], torch.stack(alone.logits)[:, 0])
        assert kept_positions(cache, row) == kept_positions(single)


@pytest.mark.parametrize("policy", [SNAPKV, "auto:ratio=3"])
def test_a_fork_goes_its_own_way(llama, policy):
    ids, cache, twin = random_ids(1, 660), make_cache(llama, policy), make_cache(llama, policy)
    for each in cache, twin:
        logits(llama, ids[:, :600], each)
    with copy.deepcopy(cache) as fork:
        logits(llama, random_ids(1, 200, seed=1), fork)
    assert torch.equal(logits(llama, ids[:, 600:], cache), logits(llama, ids[:, 600:], twin))


def test_beams_keep_the_budget(llama):
    cache = make_cache(llama, SNAPKV, chunk_tokens=128)
    generate(llama, random_ids(2, 300), cache, num_beams=3, max_new_tokens=40)
    assert cache.stats()["cache_rows"] == 6
    assert_within_budget(cache)


@pytest.mark.parametrize("name", ["streaming", "h2o"])
@pytest.mark.parametrize("drafts", ["assistant_model", "prompt_lookup_num_tokens"])
def test_rejected_drafts_are_taken_back(llama, name, drafts):
    source = tiny_model("qwen3") if drafts == "assistant_model" else 4
    ids, cache = random_ids(1, 300), make_cache(llama, f"{name}:budget={BUDGET}")
    passes = record_passes(llama)
    output = generate(llama, ids, cache, max_new_tokens=20, **{drafts: source})
    assert sum(columns for _, columns in passes) > cache.get_seq_length() == 319
    assert output.sequences.shape[1] == 320
    assert_within_budget(cache)
    logits(llama, random_ids(1, 50), cache)
    assert_within_budget(cache)


def test_an_interrupt_between_two_rows_commits_loses_nothing(llama, monkeypatch):
    ids, cache = random_ids(2, 300), make_cache(llama, SNAPKV)
    logits(llama, ids[:, :200], cache)
    before, commit, seqs = kept_positions(cache), _abi.lib.kvp_step_commit_deferred, []

    def commit_once(seq):
        seqs.append(seq)
        if len(seqs) == 2:
            raise KeyboardInterrupt
        return commit(seq)

    monkeypatch.setattr(_abi.lib, "kvp_step_commit_deferred", commit_once)
    with pytest.raises(KeyboardInterrupt):
        logits(llama, ids[:, 200:], cache)
    assert (cache.get_seq_length(), kept_positions(cache)) == (200, before)


def test_a_failed_compression_does_not_fail_the_pass(llama, monkeypatch):
    ids, cache = random_ids(1, 201), make_cache(llama, SNAPKV)
    with monkeypatch.context() as patch:
        patch.setattr(_abi.lib, "kvp_seq_compress", lambda seq: -12)
        assert_close(logits(llama, ids[:, :200], cache), logits(llama, ids[:, :200]))
    logits(llama, ids[:, 200:], cache)
    assert_within_budget(cache)


def test_an_interrupted_prompt_is_not_waited_for(llama):
    cache, passes = make_cache(llama, SNAPKV, chunk_tokens=100), record_passes(llama)
    hook = llama.lm_head.register_forward_hook(lambda *_: None if len(passes) < 3 else 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        generate(llama, random_ids(1, 600), cache)
    assert cache.get_seq_length() == 200
    assert_within_budget(cache)


def test_evicted_tokens_cannot_be_cropped_to_but_are_recomputed(llama):
    ids, cache = random_ids(2, 300), make_cache(llama, SNAPKV)
    first = generate(llama, ids, cache)
    with pytest.raises(kvpager.TokensGoneError, match="policy has evicted"):
        cache.crop(-100)
    assert cache.stats()["cache_tokens"] == 2 * 307
    assert_same_generation(generate(llama, ids, cache), first)


def test_auto_fits_a_long_prompt_into_a_small_budget(llama):
    cache = make_cache(llama, "auto", ram="1MiB", chunk_tokens=4000)
    generate(llama, random_ids(2, 3000), cache)
    stats = cache.stats()
    assert stats["resident_peak_bytes"] <= 1 << 20 < stats["cache_dense_16bit_bytes"] / 2


def test_a_chunk_that_does_not_fit_is_halved(llama, monkeypatch):
    begin = _abi.lib.kvp_step_begin
    monkeypatch.setattr(
        _abi.lib, "kvp_step_begin", lambda seq, n, ids: -12 if n > 40 else begin(seq, n, ids)
    )
    cache, passes = make_cache(llama, "auto", chunk_tokens=128), record_passes(llama)
    generate(llama, random_ids(1, 200), cache, max_new_tokens=1)
    assert [columns for _, columns in passes] == [32] * 6 + [8]


def test_token_classes_need_a_tokenizer(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    for model in llama, AutoModelForCausalLM.from_pretrained(tmp_path):
        with pytest.raises(kvpager.InvalidArgumentError, match="tokenizer=tokenizer"):
            PagedCache(model, policy="fastgen")
    with pytest.raises(kvpager.InvalidArgumentError, match="must be a transformers tokenizer"):
        PagedCache(llama, policy="fastgen", tokenizer="gpt2")


def test_a_scorer_that_is_not_registered_is_refused_at_once(llama):
    with pytest.raises(kvpager.InvalidArgumentError, match="scorer"):
        PagedCache(llama, policy="custom:scorer=oracle")


@functools.cache
def text_and_ending(model, tokenizer):
    """A text, and the full cache's log-probabilities for its end."""
    ids = tokenizer(real_text(), return_tensors="pt", verbose=False).input_ids[:, :800]
    return ids, logits(model, ids, logits_to_keep=32).log_softmax(-1)


def test_a_real_tokenizer_is_found_by_name_and_classified(real_model, real_tokenizer):
    classes = token_classes(real_model, None)
    ids = real_tokenizer("<|im_start|>Well, 3 words...").input_ids
    assert [classes[token] for token in ids] == [1, 0, 2, 0, 0, 0, 2]


@pytest.mark.parametrize(
    ("policy", "ratio", "kl"), [("keep:quant=int8", 1.5, 2e-3), ("auto:ratio=4", 4, 0.05)]
)
def test_a_real_model_stays_close_to_the_full_cache(real_model, real_tokenizer, policy, ratio, kl):
    model, (ids, expected) = real_model, text_and_ending(real_model, real_tokenizer)
    with PagedCache(model, policy=policy) as cache:
        logits(model, ids[:, :-32], cache, logits_to_keep=1)
        stats = cache.stats()
        actual = logits(model, ids[:, -32:], cache).log_softmax(-1)
    assert stats["cache_footprint_bytes"] * ratio <= stats["cache_dense_16bit_bytes"]
    assert 0 < (expected.exp() * (expected - actual)).sum(-1).mean() < kl
