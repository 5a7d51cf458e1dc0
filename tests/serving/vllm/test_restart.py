"""SmolLM2 under `vllm serve`, with an embedded pager. One engine fills the store for a second."""

import os

import pytest

from models import BLOCK_TOKENS, random_tokens, write_adapter
from servers import Engine, call, connector

STORY = "The keeper of the lighthouse was called Ignatius Marlowe. " + "The sea was calm. " * 30
SHORT = random_tokens(1, 2 * BLOCK_TOKENS + 5)
EXACT = random_tokens(2, 3 * BLOCK_TOKENS)
LOST = random_tokens(3, 3 * BLOCK_TOKENS + 5)
HALF_LOST = random_tokens(4, 5 * BLOCK_TOKENS + 5)
ADAPTERS = "kept", "retrained", "overwritten"


def start(folder):
    flags = ["--dtype", "float32", "--block-size", BLOCK_TOKENS, "--max-model-len", 512]
    # Prompts take several steps, which end in the middle of blocks.
    flags += ["--max-num-batched-tokens", 80, "--max-num-seqs", 4]
    flags += ["--kv-cache-memory-bytes", "100M", "--enable-lora", "--max-lora-rank", 8]
    flags += ["--max-cpu-loras", 8, "--lora-modules", *(f"{x}={folder / x}" for x in ADAPTERS)]
    transfer = connector(ram="512M", disk=str(folder / "kv"), disk_size="256M")
    return Engine(folder / "engine.log", transfer, *flags).ready()


@pytest.fixture(scope="module")
def before(folder):
    """What the first engine computed, each with nothing cached."""
    for seed, name in enumerate(ADAPTERS):
        write_adapter(folder / name, seed)
    with start(folder) as engine:
        # The engine goes on with the content that it has loaded.
        write_adapter(folder / "overwritten", 10)
        results = {
            "story": engine.complete(STORY + "The keeper of the lighthouse was called"),
            "exact": engine.complete(EXACT),
            "lost": engine.complete(LOST),
            "half lost": engine.complete(HALF_LOST),
            "base": engine.complete(SHORT),
            "salted": engine.complete(SHORT, cache_salt="alice"),
            "answer": engine.complete(random_tokens(5, BLOCK_TOKENS - 2)),
        }
        results |= {x: engine.complete(SHORT, model=x) for x in ADAPTERS}
    assert not any(x.nr_cached for x in results.values())
    write_adapter(folder / "retrained", 11)
    return results


@pytest.fixture(scope="module")
def restarted(folder, before):
    with start(folder) as engine:
        yield engine
        assert "treated as missing" not in engine.log


@pytest.fixture
def engine(restarted):
    restarted.forget()
    return restarted


def test_a_restarted_engine_skips_the_cached_tokens(engine, before, assert_same):
    prompt = engine.tokenize(STORY + "The keeper of the lighthouse was called")
    nr_computed = engine.metric("prompt_tokens_by_source_total", "local_compute")
    again = engine.complete(prompt)
    assert again.nr_cached == 5 * BLOCK_TOKENS < len(prompt) <= 6 * BLOCK_TOKENS
    nr_computed = engine.metric("prompt_tokens_by_source_total", "local_compute") - nr_computed
    assert nr_computed == len(prompt) - again.nr_cached
    assert_same(again, before["story"])
    assert again.text.startswith(" Ignatius Marlowe")


def test_a_prompt_of_whole_blocks_computes_its_last(engine, before, assert_same):
    again = engine.complete(EXACT)
    assert again.nr_cached == len(EXACT) - BLOCK_TOKENS
    assert_same(again, before["exact"])


def test_a_load_continues_what_vllm_has_itself(engine, before, assert_same):
    engine.complete(SHORT[: BLOCK_TOKENS + 1], 1)
    nr_loaded = engine.metric("external_prefix_cache_hits_total")
    again = engine.complete(SHORT)
    assert again.nr_cached == 2 * BLOCK_TOKENS
    assert engine.metric("external_prefix_cache_hits_total") - nr_loaded == BLOCK_TOKENS
    assert_same(again, before["base"])


def test_generated_tokens_are_cached_for_the_next_turn(engine, before):
    answer = before["answer"]
    again = engine.complete(random_tokens(5, BLOCK_TOKENS - 2) + answer.token_ids[:4], 4)
    assert (again.nr_cached, again.token_ids) == (BLOCK_TOKENS, answer.token_ids[4:])


def test_salts_keep_blocks_apart(engine, before, assert_same):
    assert engine.complete(SHORT, cache_salt="bob").nr_cached == 0
    again = engine.complete(SHORT, cache_salt="alice")
    assert again.nr_cached == 2 * BLOCK_TOKENS
    assert_same(again, before["salted"])


def test_an_adapter_finds_its_own_blocks(engine, before, assert_same):
    again = engine.complete(SHORT, model="kept")
    assert again.nr_cached == 2 * BLOCK_TOKENS
    assert_same(again, before["kept"])
    assert again.logprobs != pytest.approx(before["base"].logprobs, abs=0.01)


@pytest.mark.parametrize("name", ["retrained", "overwritten"])
def test_other_content_under_an_adapters_name_misses(engine, before, assert_same, name):
    first = engine.complete(SHORT, model=name)
    assert first.nr_cached == 0
    assert first.logprobs != pytest.approx(before[name].logprobs, abs=0.01)
    engine.forget()
    again = engine.complete(SHORT, model=name)
    assert again.nr_cached == 2 * BLOCK_TOKENS
    assert_same(again, first)


def test_an_adapter_that_is_reloaded_with_other_content_is_cached_no_more(engine, folder):
    name = {"lora_name": "reloaded"}
    for seed, nr_cached in (20, 2 * BLOCK_TOKENS), (21, 0):
        path = str(write_adapter(folder / "reloaded", seed))
        call(engine.port, "/v1/load_lora_adapter", name | {"lora_path": path})
        for expected in 0, nr_cached:
            assert engine.complete(SHORT, 1, model="reloaded").nr_cached == expected
            engine.forget()
        call(engine.port, "/v1/unload_lora_adapter", name)
    assert "the adapter 'reloaded' are not cached" in engine.log


# The last two leave the engine without the first one's blocks.


def test_blocks_that_are_damaged_on_disk_are_computed(engine, before, folder, assert_same):
    # This brings two blocks into RAM, where the damage does not reach them.
    assert engine.complete(HALF_LOST[: 2 * BLOCK_TOKENS + 1], 1).nr_cached == 2 * BLOCK_TOKENS
    engine.forget()
    store = max((x for x in (folder / "kv").rglob("*") if x.is_file()), key=os.path.getsize)
    with store.open("r+b") as file:
        for offset in range(1 << 19, store.stat().st_size, 1 << 19):
            file.seek(offset + 5000)
            file.write(b"\xff" * 64)

    for prompt, name in (LOST, "lost"), (HALF_LOST, "half lost"):
        assert_same(engine.complete(prompt), before[name])
    assert engine.log.count("rescheduled (96 tokens affected)") == 2

    engine.forget()
    for prompt, name in (LOST, "lost"), (HALF_LOST, "half lost"):
        again = engine.complete(prompt)
        assert again.nr_cached == len(prompt) - 5
        assert_same(again, before[name])
    assert engine.log.count("Recovered from KV load failure") == 2


def test_a_reset_hides_the_blocks_of_the_earlier_weights(engine):
    prompt = random_tokens(6, BLOCK_TOKENS + 1)
    for _ in range(2):
        assert engine.complete(prompt, 1).nr_cached == 0
        engine.forget()
        assert engine.complete(prompt, 1).nr_cached == BLOCK_TOKENS
        engine.forget(external=True)
