"""generate() with a PagedCache gives the tokens that it gives from scratch."""

import copy

import pytest
import torch
from transformers import GenerationConfig

from kvpager import InvalidArgumentError, UnsupportedError
from kvpager.transformers import PagedCache
from support import (
    WINDOW,
    assert_close,
    assert_generates_alike,
    assert_same_generation,
    generate,
    left_padded,
    logits,
    random_ids,
    record_passes,
    tiny_model,
)


@pytest.mark.filterwarnings("ignore:.*past_key_values.*:FutureWarning")
def test_the_cache_may_be_passed_as_past_key_values(llama):
    ids, cache = random_ids(1, 40), PagedCache(llama)
    assert_same_generation(generate(llama, ids, past_key_values=cache), generate(llama, ids))
    more = llama(ids[:, :2], past_key_values=cache)
    assert more.cache is cache
    assert cache.stats()["cache_tokens"] == 40 + 7 + 2


def test_left_padding_is_not_stored(model):
    ids, mask = left_padded([70, 1, 33])
    cache = PagedCache(model, chunk_tokens=16)
    assert_generates_alike(model, cache, ids, attention_mask=mask)
    assert cache.get_seq_length() == 70 + 7
    assert cache.stats()["cache_tokens"] == 70 + 1 + 33 + 3 * 7


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2", "llama4_text"])
def test_later_turns_may_put_pads_in_the_middle(family):
    model = tiny_model(family)
    cache = PagedCache(model, chunk_tokens=16)
    ids = mask = torch.empty(3, 0, dtype=torch.long)
    for turn, lengths in enumerate([[40, 9, 25], [3, 20, 11], [WINDOW + 9, 2, 30]]):
        new_ids, new_mask = left_padded(lengths, seed=turn)
        ids, mask = torch.cat([ids, new_ids], 1), torch.cat([mask, new_mask], 1)
        ids = assert_generates_alike(model, cache, ids, attention_mask=mask)
        mask = torch.nn.functional.pad(mask, (0, 8), value=1)
    assert cache.stats()["cache_tokens"] == mask[:, :-1].sum()


def test_beam_search(model):
    ids, mask = left_padded([50, 37])
    cache = PagedCache(model)
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 20}
    assert_generates_alike(model, cache, ids, attention_mask=mask, **options)
    assert cache.stats()["sequences"] == 6


def test_parallel_samples_compute_and_store_their_prompt_once(llama):
    ids, cache = random_ids(1, 640), PagedCache(llama)
    options = {"do_sample": True, "num_return_sequences": 4}
    expected = generate(llama, ids, **options)
    passes = record_passes(llama)
    assert_same_generation(generate(llama, ids, cache, **options), expected)
    assert passes == [(1, 512), (1, 127)] + [(4, 1)] * 8
    assert cache.stats()["pages_copied"] > 0


@pytest.mark.parametrize("trim_windows", [False, True])
def test_prompt_lookup_decoding(model, trim_windows):
    ids = random_ids(1, 20).repeat(1, 4)
    cache = PagedCache(model, chunk_tokens=32, trim_windows=trim_windows)
    for _ in range(2):
        actual = generate(model, ids, cache, prompt_lookup_num_tokens=5, max_new_tokens=30)
        assert_same_generation(actual, generate(model, ids, max_new_tokens=30))
        ids = torch.cat([actual.sequences, ids[:, :10]], 1)


def test_assisted_decoding(model):
    ids = random_ids(1, 50)
    for assistant in copy.deepcopy(model), tiny_model("llama", num_hidden_layers=1):
        cache = PagedCache(model, chunk_tokens=32)
        actual = generate(model, ids, cache, assistant_model=assistant, max_new_tokens=20)
        assert_same_generation(actual, generate(model, ids, max_new_tokens=20))


def test_long_prompts_are_chunked_and_cached_ones_are_skipped(llama):
    ids, cache = random_ids(1, 1100), PagedCache(llama)
    passes = record_passes(llama)
    first = generate(llama, ids, cache, max_new_tokens=2).sequences
    assert passes == [(1, 512), (1, 512), (1, 76), (1, 1)]
    passes.clear()
    ids = torch.cat([first, random_ids(1, 600, seed=1)], 1)
    actual = generate(llama, ids, cache, max_new_tokens=2)
    assert passes == [(1, 512), (1, 89), (1, 1)]
    assert_same_generation(actual, generate(llama, ids, max_new_tokens=2))


@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk_size": 40, "max_new_tokens": 1},
        {"generation_config": GenerationConfig(prefill_chunk_size=40, max_new_tokens=1)},
    ],
)
def test_prefill_chunk_size_is_honoured_on_a_filled_cache(llama, options):
    ids, cache = random_ids(1, 100), PagedCache(llama)
    logits(llama, ids[:, :30], cache)
    passes = record_passes(llama)
    actual = llama.generate(ids, cache=cache, **options)
    assert passes == [(1, 40), (1, 30)]
    assert actual.tolist() == llama.generate(ids, max_new_tokens=1).tolist()


@pytest.mark.parametrize("trim_windows", [False, True])
def test_repeated_edited_shortened_and_new_prompts(model, trim_windows):
    ids, cache = random_ids(1, 150), PagedCache(model, trim_windows=trim_windows)
    edited = ids.clone()
    edited[0, 70] = 1
    for prompt in ids, ids, edited, edited[:, :33], edited[:, :1], random_ids(2, 60, seed=1):
        assert_generates_alike(model, cache, prompt)


def test_an_edit_recomputes_only_what_follows_it(llama):
    ids, cache = random_ids(1, 100), PagedCache(llama)
    generate(llama, ids, cache)
    passes = record_passes(llama)
    generate(llama, ids, cache, max_new_tokens=1)
    ids[0, 70] = 1
    generate(llama, ids, cache, max_new_tokens=1)
    assert passes == [(1, 1), (1, 30)]


def test_one_cached_prefix_serves_a_batch_of_beams(llama):
    prefix, cache = random_ids(1, 64), PagedCache(llama)
    logits(llama, prefix, cache)
    ids = torch.cat([prefix.repeat(2, 1), random_ids(2, 10, seed=1)], 1)
    passes = record_passes(llama)
    assert_generates_alike(llama, cache, ids, num_beams=2)
    assert passes[0] == (2, 9)


def test_tokens_cached_at_other_positions_are_not_reused(model):
    ids, cache = random_ids(1, 50), PagedCache(model)
    logits(model, ids[:, :40], cache, position_ids=torch.arange(7, 47)[None])
    assert_generates_alike(model, cache, ids)


def test_token_types_are_part_of_the_prompt():
    model, ids = tiny_model("gpt2"), random_ids(1, 50)
    cache = PagedCache(model, chunk_tokens=16)
    for kind in 3, 4:
        assert_generates_alike(model, cache, ids, token_type_ids=torch.full_like(ids, kind))


@pytest.mark.parametrize("num_beams", [1, 2])
def test_new_tokens_with_a_full_mask_continue_the_cache(model, num_beams):
    ids, cache = random_ids(2, 90), PagedCache(model, chunk_tokens=16)
    logits(model, ids[:, :40], cache)
    options = {"attention_mask": torch.ones_like(ids), "num_beams": num_beams}
    actual, expected = (
        generate(model, ids[:, 40:], cache, **options),
        generate(model, ids, **options),
    )
    assert actual.sequences.tolist() == expected.sequences[:, 40:].tolist()
    assert_close(actual.logits, expected.logits)


def test_inputs_embeds(model):
    cache = PagedCache(model, chunk_tokens=16)
    for seed, num_beams in (0, 1), (1, 1), (2, 2):
        ids, mask = left_padded([50, 31], seed)
        embeds = model.get_input_embeddings()(ids)
        assert_generates_alike(
            model, cache, inputs_embeds=embeds, attention_mask=mask, num_beams=num_beams
        )


def test_ids_are_not_guessed_to_match_cached_embeddings(llama):
    ids, cache = random_ids(1, 30), PagedCache(llama)
    logits(llama, None, cache, inputs_embeds=llama.get_input_embeddings()(ids[:, :20]))
    with pytest.raises(InvalidArgumentError, match="inputs_embeds"):
        generate(llama, ids, cache)
    assert cache.get_seq_length() == 20


def test_no_prompt_at_all(llama):
    assert_generates_alike(llama, PagedCache(llama))


def test_hidden_states_cover_the_whole_prompt(llama):
    ids, cache = random_ids(1, 50), PagedCache(llama, chunk_tokens=16)
    logits(llama, ids[:, :20], cache)
    actual = generate(llama, ids, cache, output_hidden_states=True)
    assert_close(
        actual.hidden_states, generate(llama, ids, output_hidden_states=True).hidden_states
    )


def test_a_checkpoints_cache_defaults_give_way(llama):
    ids = random_ids(1, 20)
    expected = generate(llama, ids)
    llama.generation_config.update(use_cache=False)
    assert_same_generation(generate(llama, ids, PagedCache(llama)), expected)
    with pytest.raises(InvalidArgumentError, match="use_cache"):
        generate(llama, ids, PagedCache(llama), use_cache=False)


def test_the_first_cache_for_a_class_may_be_made_inside_the_call():
    model, ids = tiny_model("olmo"), random_ids(1, 40)  # a class that no other test uses
    passes = record_passes(model)
    model.generate(ids, cache=PagedCache(model, chunk_tokens=30), max_new_tokens=1)
    assert passes[-2:] == [(1, 30), (1, 10)]


def test_a_prompt_that_escapes_comparison_is_refused(llama):
    prepare = llama.prepare_inputs_for_generation.__wrapped__
    llama.prepare_inputs_for_generation = prepare.__get__(llama)
    cache = PagedCache(llama)
    assert_generates_alike(llama, cache, random_ids(1, 20))
    with pytest.raises(UnsupportedError, match="prepare_inputs_for_generation"):
        generate(llama, random_ids(1, 40, seed=1), cache)
