"""PagedCache under pyramidinfer, against the paper's prefill in dense torch."""

import copy
import itertools
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvpager
from gpus import CUDA
from kvpager.transformers import PagedCache
from kvpager.transformers._prunable import FAMILIES
from support import (
    assert_close,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    record_passes,
    tiny_model,
)

KEEP = 0.3
POLICY = f"pyramidinfer:keep={KEEP}"
NR_TOKENS, NR_PROTECTED = 300, 61
_EXPERTS = {"num_experts_per_tok": 2, "num_key_value_heads": 2}
_NO_WINDOW = {"sliding_window": None}
CHANGES = {
    "qwen2": {"use_sliding_window": False, "layer_types": ["full_attention"] * 4},
    "mistral": _NO_WINDOW,
    "mixtral": _EXPERTS | {"num_local_experts": 2},
    "qwen3_moe": _EXPERTS | {"num_experts": 2, "moe_intermediate_size": 32},
}


def share(layer, nr_layers, least):
    return least + (1 - least) * (1 + math.cos(math.pi * layer / nr_layers)) / 2


@torch.no_grad()
def dense_prefill(model, ids):
    """The logits of one row's protected tokens, and the positions that each layer computed."""
    base, positions, kept = model.model, torch.arange(ids.shape[1]), []
    hidden = base.embed_tokens(ids) * getattr(model.config, "embedding_multiplier", 1)
    nr_protected, attentions = int(0.2 * ids.shape[1]) + 1, []
    for index, layer in enumerate(base.layers):
        kept.append(positions.tolist())
        mask = torch.full((1, 1, len(positions), len(positions)), -torch.inf).triu(1)
        rope = base.rotary_emb(hidden, positions[None])
        with layer.self_attn.register_forward_hook(lambda *x: attentions.append(x[2][1])):
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rope)
        weights = attentions[-1][0].mean(0)[-nr_protected:, :-nr_protected]
        scores = torch.linspace(1, 1.2, nr_protected) @ weights
        scores[:4] = torch.inf
        if (count := int(share(index, len(base.layers), KEEP) * len(scores))) > 64:
            protected = torch.arange(len(scores), len(positions))
            survivors = torch.cat([scores.topk(count).indices.sort().values, protected])
            hidden, positions = hidden[:, survivors], positions[survivors]
    output = model.lm_head(base.norm(hidden[0, -nr_protected:]))
    return output / getattr(model.config, "logits_scaling", 1), kept


def kept_positions(cache, row=0):
    return [cache.kept(layer, -1, row).positions.tolist() for layer in range(len(cache.kv_heads))]


def record_widths(model):
    """A list that gains the columns that each layer's MLP is given."""
    widths = []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    return widths


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefill_equals_the_dense_one(family):
    model, ids = tiny_model(family, **CHANGES.get(family, {})), random_ids(1, NR_TOKENS)
    expected, kept = dense_prefill(model, ids)
    cache, widths = PagedCache(model, policy=POLICY), record_widths(model)
    assert_close(logits(model, ids, cache, logits_to_keep=NR_PROTECTED)[0], expected)
    assert kept_positions(cache) == kept
    assert widths == [len(positions) for positions in kept]
    assert widths[-1] < widths[0]


def test_generate_computes_nested_sets_of_the_recurrences_sizes_in_one_pass():
    model = tiny_model("llama", num_hidden_layers=6)
    cache, widths = PagedCache(model, policy=POLICY), record_widths(model)
    generate(model, random_ids(1, 700), cache, max_new_tokens=1)
    candidates = [700 - 141]
    for layer in range(5):
        count = int(share(layer, 6, KEEP) * candidates[-1])
        candidates.append(count if count > 64 else candidates[-1])
    kept = kept_positions(cache)
    assert widths == list(map(len, kept)) == [count + 141 for count in candidates]
    assert all(set(deeper) <= set(layer) for layer, deeper in itertools.pairwise(kept))


def test_decoding_attends_to_the_survivors_and_then_thins_them(llama):
    ids, cache = random_ids(1, NR_TOKENS), PagedCache(llama, policy=POLICY)
    token = cache.prefill(ids).logits.argmax(-1)
    before, whole = kept_positions(cache), PagedCache(llama, policy=POLICY)
    stepwise = logits(llama, token, copy.deepcopy(cache))
    assert_close(generate(llama, ids, whole, max_new_tokens=40).logits[1], stepwise[:, 0])
    after = kept_positions(whole)
    for layer, (old, new) in enumerate(zip(before, after, strict=True)):
        nr_lost = 2 * (16 - int(16 * 0.9 * share(layer, 4, 0.1)))
        assert len(new) == len(old) + 39 - nr_lost
    assert all(set(deeper) <= set(layer) for layer, deeper in itertools.pairwise(after))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logits_to_keep": NR_PROTECTED + 1},
        {"logits_to_keep": torch.tensor([100, 299])},
        {"logits_to_keep": 1, "output_hidden_states": True},
        {"logits_to_keep": 1, "labels": torch.tensor([[5]])},
    ],
    ids=["all", "beyond the protected", "chosen", "hidden states", "labels"],
)
@torch.no_grad()
def test_outputs_that_could_be_pruned_are_computed_in_full(llama, options):
    ids, cache = random_ids(1, NR_TOKENS), PagedCache(llama, policy=POLICY)
    actual, expected = llama(ids, cache=cache, **options), llama(ids, **options)
    assert_close(actual.logits, expected.logits)
    assert_close(actual.hidden_states or (), expected.hidden_states or ())
    assert list(map(len, kept_positions(cache))) == list(map(len, dense_prefill(llama, ids)[1]))


@torch.no_grad()
def test_a_base_model_and_a_head_of_the_users_get_every_hidden_state(llama):
    class Pooling(type(llama)):
        def forward(self, input_ids, cache=None, use_cache=True, logits_to_keep=1):
            return self.model(input_ids, cache=cache).last_hidden_state.mean(1)

    ids, pooling = random_ids(1, NR_TOKENS), Pooling(llama.config).eval()
    states = llama.model(ids, cache=PagedCache(llama, policy=POLICY), logits_to_keep=1)
    assert_close(states.last_hidden_state, llama.model(ids).last_hidden_state)
    cache = PagedCache(pooling, policy=POLICY)
    assert_close(pooling(ids, cache=cache, logits_to_keep=1), pooling(ids))


def test_padded_rows_have_their_own_survivors(llama):
    (ids, mask), cache = left_padded([300, 220, 300, 20]), PagedCache(llama, policy=POLICY)
    together = generate(llama, ids, cache, attention_mask=mask, max_new_tokens=3)
    for row in range(4):
        single = PagedCache(llama, policy=POLICY)
        alone = generate(llama, ids[row][mask[row] == 1][None], single, max_new_tokens=3)
        assert_close(torch.stack(together.logits)[:, row], torch.stack(alone.logits)[:, 0])
        assert kept_positions(cache, row) == kept_positions(single)


def test_wanted_columns_stay_in_place_among_pads(llama):
    ids, mask = random_ids(2, NR_TOKENS), torch.ones(2, NR_TOKENS, dtype=torch.long)
    mask[1, [50, -4, -1]] = 0
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(1) - 1, "logits_to_keep": 6}
    actual = logits(llama, ids, PagedCache(llama, policy=POLICY), **inputs)
    for row, is_token in enumerate(mask.bool()):
        own = actual[row, is_token[-6:]]
        assert_close(own, dense_prefill(llama, ids[row, is_token][None])[0][-len(own) :])


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3}], ids=str
)
def test_beams_and_samples_share_one_pruned_pass(llama, options):
    ids, cache = random_ids(1, NR_TOKENS + 1), PagedCache(llama, policy=POLICY)
    kept, passes = dense_prefill(llama, ids[:, :-1])[1], record_passes(llama)
    generate(llama, ids, cache, max_new_tokens=3, **options)
    assert passes == [(1, NR_TOKENS)] + [(3, 1)] * 3
    for row in range(3):
        assert [positions[:-3] for positions in kept_positions(cache, row)] == kept


def test_a_prompt_with_drafts_is_cut_once_they_are_taken_back(llama):
    ids, cache = random_ids(1, NR_TOKENS), PagedCache(llama, policy=POLICY)
    widths = record_widths(llama)
    generate(llama, ids, cache, max_new_tokens=6, prompt_lookup_num_tokens=4)
    assert len(cache.kept(3, 0)) < NR_TOKENS < widths[3]
    assert cache.get_seq_length() == NR_TOKENS + 5


def test_chunks_that_were_asked_for_are_cut_as_one_prompt(llama):
    ids, whole = random_ids(1, NR_TOKENS), PagedCache(llama, policy=POLICY)
    logits(llama, ids, whole)
    chunked, widths = PagedCache(llama, policy=POLICY, chunk_tokens=100), record_widths(llama)
    assert_close(chunked.prefill(ids).logits, logits(llama, ids, logits_to_keep=1))
    assert widths[:12] == [100] * 12
    assert kept_positions(chunked) == kept_positions(whole)


def test_chunks_that_the_budget_forces_are_each_pruned(llama, tmp_path):
    cache, widths = PagedCache(llama, "1MiB", tmp_path, POLICY, reuse=False), record_widths(llama)
    cache.prefill(random_ids(1, 1000))
    passes = list(zip(widths[::4], widths[3::4], strict=True))
    assert sum(first for first, _ in passes) == 1000
    assert sum(last < first for first, last in passes) > 2
    assert cache.stats()["resident_peak_bytes"] <= 1 << 20


def test_a_pruned_prompt_is_never_reused_as_an_exact_one(llama, pager):
    ids, cache = random_ids(1, NR_TOKENS), PagedCache(llama, policy=POLICY, pager=pager)
    generate(llama, ids, cache, max_new_tokens=2)
    assert "pruned" in cache.reuse_obstacle
    assert_same_generation(
        generate(llama, ids, PagedCache(llama, pager=pager)), generate(llama, ids)
    )
    assert pager.stats()["tokens_reused"] == 0


@pytest.mark.parametrize("nr_cached", [0, 200])
def test_an_interrupt_leaves_nothing_behind(llama, nr_cached):
    def interrupt(*_):
        raise KeyboardInterrupt

    ids, expected = random_ids(2, nr_cached + NR_TOKENS), logits(llama, random_ids(1, 99))
    cache, twin = PagedCache(llama, policy=POLICY), PagedCache(llama, policy=POLICY)
    for each in (cache, twin) if nr_cached else ():
        each.prefill(ids[:, :nr_cached])
    with llama.model.layers[3].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        cache.prefill(ids)
    assert cache.get_seq_length() == nr_cached
    assert torch.equal(logits(llama, random_ids(1, 99)), expected)
    assert torch.equal(cache.prefill(ids).logits, twin.prefill(ids).logits)
    assert cache.stats()["cache_kept_tokens"] == twin.stats()["cache_kept_tokens"]


def test_the_model_stays_an_ordinary_one(llama):
    ids, meanwhile = random_ids(1, NR_TOKENS), []
    expected = logits(llama, ids, logits_to_keep=1)

    def run_in_another_thread(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                meanwhile.append(pool.submit(logits, llama, ids, logits_to_keep=1).result())

    cache = PagedCache(llama, policy=POLICY)
    with llama.model.layers[2].register_forward_hook(run_in_another_thread):
        pruned = cache.prefill(ids).logits
    assert torch.equal(meanwhile[0], expected)
    pickled = pickle.dumps(llama)
    assert b"kvpager" not in pickled
    for twin in copy.deepcopy(llama), pickle.loads(pickled):
        assert torch.equal(PagedCache(twin, policy=POLICY).prefill(ids).logits, pruned)

    widths = record_widths(llama)
    llama.activation_checkpointing_enable()
    llama.train()(ids, labels=ids, use_cache=False).loss.backward()
    assert widths == [NR_TOKENS] * 8


@pytest.mark.parametrize(
    ("family", "cause"), [("gpt2", "GPT2LMHeadModel.*Llama, Mistral"), ("mistral", "window")]
)
def test_other_models_are_refused(family, cause):
    with pytest.raises((kvpager.UnsupportedError, kvpager.InvalidArgumentError), match=cause):
        PagedCache(tiny_model(family), policy=POLICY)


def test_a_padded_batch_is_pruned_on_a_device(gpu):
    model, (ids, mask) = tiny_model("llama", num_hidden_layers=3), left_padded([130, 120])
    expected = [dense_prefill(model, x[y == 1][None]) for x, y in zip(ids, mask, strict=True)]
    with PagedCache(model.to(CUDA), policy=POLICY, device_mem="32M") as cache:
        actual = cache.prefill(ids, mask).logits.cpu()
        for row, (output, kept) in enumerate(expected):
            assert_close(actual[row, 0], output[-1])
            assert kept_positions(cache, row) == kept
            assert len(kept[-1]) < len(kept[0])
