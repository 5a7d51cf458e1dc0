"""Two tensor-parallel ranks under `vllm serve`, through a daemon. vLLM's own reuse is off."""

import contextlib
import itertools
import signal

import pytest

from models import BLOCK_TOKENS, random_tokens, write_tiny_model
from servers import MODEL, Daemon, Engine, connector, wait_until

NR_BLOCKS = 24
_seeds = itertools.count()


def new_prompt(nr_blocks=4, nr_more=5):
    return random_tokens(next(_seeds), nr_blocks * BLOCK_TOKENS + nr_more)


@pytest.fixture(scope="module")
def engine(folder):
    """It starts without a daemon."""
    flags = ["--tensor-parallel-size", 2, "--tokenizer", MODEL, "--dtype", "float32"]
    flags += ["--block-size", BLOCK_TOKENS, "--max-model-len", 512, "--max-num-seqs", 4]
    flags += ["--kv-cache-memory-bytes", "16M", "--num-gpu-blocks-override", NR_BLOCKS]
    flags += ["--no-enable-prefix-caching"]
    transfer = connector(daemon=str(folder / "socket"), daemon_deadline=20)
    model = write_tiny_model(folder / "model")
    with Engine(folder / "engine.log", transfer, *flags, model=model).ready() as engine:
        yield engine
        assert "treated as missing" not in engine.log


@pytest.fixture
def start_daemon(engine, folder, tmp_path):
    def is_used():
        prompt = new_prompt(1)
        engine.complete(prompt, 1)
        engine.forget()
        return engine.complete(prompt, 1).nr_cached

    def start():
        flags = "--ram", "128M", "--disk", tmp_path / "kv", "--disk-size", "64M"
        daemon = stack.enter_context(Daemon(folder / "socket", tmp_path / "daemon.log", *flags))
        wait_until(is_used, "the ranks to connect")
        return daemon

    with contextlib.ExitStack() as stack:
        yield start


def fill(engine, prompt):
    completion = engine.complete(prompt)
    assert completion.nr_cached == 0
    engine.forget()
    return completion


def test_each_rank_gets_its_own_heads_back(engine, start_daemon, assert_same):
    daemon, prompt = start_daemon(), new_prompt()
    first = fill(engine, prompt)
    nr_hits = daemon.metric("hits_total")
    again = engine.complete(prompt)
    assert again.nr_cached == 4 * BLOCK_TOKENS
    assert daemon.metric("hits_total") - nr_hits == 2 * 4
    assert_same(again, first)


def test_a_prompt_that_parts_ways_loads_only_what_it_shares(engine, start_daemon, assert_same):
    start_daemon()
    prompt = new_prompt()
    fill(engine, prompt)
    prompt[2 * BLOCK_TOKENS + 7] = 99
    changed = engine.complete(prompt)
    assert changed.nr_cached == 2 * BLOCK_TOKENS
    assert_same(changed, engine.complete(prompt, cache_salt="uncached"))


def test_blocks_outlive_the_daemon(engine, start_daemon, assert_same):
    daemon, prompt = start_daemon(), new_prompt()
    first = fill(engine, prompt)
    daemon.stop()
    daemon = start_daemon()
    again = engine.complete(prompt)
    assert again.nr_cached == 4 * BLOCK_TOKENS
    assert daemon.metric("hits_total", 'tier="disk"') == 2 * 4
    assert_same(again, first)


def test_a_dead_daemon_changes_no_text(engine, start_daemon, assert_same):
    daemon, prompt = start_daemon(), new_prompt()
    first = fill(engine, prompt)
    daemon.kill()
    assert_same(fill(engine, prompt), first)


def test_a_daemon_that_hangs_changes_no_text(engine, start_daemon, assert_same):
    daemon, prompt = start_daemon(), new_prompt()
    first = fill(engine, prompt)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert_same(fill(engine, prompt), first)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    wait_until(lambda: engine.complete(prompt, 1).nr_cached, "the ranks to connect again")


def test_a_block_is_not_reused_while_its_save_waits(engine, start_daemon):
    # These prompts are too short for a lookup, and their answers fill a block.
    daemon, prompt = start_daemon(), new_prompt(0, BLOCK_TOKENS - 1)
    engine.forget()
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        first = engine.complete(prompt, 4)
        engine.complete_all([new_prompt(0, BLOCK_TOKENS - 3) for _ in range(4)], 3)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    engine.forget()
    again = engine.complete(prompt + first.token_ids[:2], 2)
    assert (again.nr_cached, again.token_ids) == (BLOCK_TOKENS, first.token_ids[2:])
    assert again.logprobs == pytest.approx(first.logprobs[2:], abs=2e-3)


def test_preempted_requests_resume_from_the_cache(engine, start_daemon, assert_same):
    # All four are admitted, and grow to half as much again as there is room for.
    prompts, nr_tokens = [new_prompt(4, 25 + x) for x in range(4)], 4 * BLOCK_TOKENS
    alone = [engine.complete(x, nr_tokens) for x in prompts]
    daemon = start_daemon()
    nr_preemptions, nr_hits = engine.metric("num_preemptions_total"), daemon.metric("hits_total")
    for together, reference in zip(engine.complete_all(prompts, nr_tokens), alone, strict=True):
        assert_same(together, reference)
    assert engine.metric("num_preemptions_total") > nr_preemptions
    assert daemon.metric("hits_total") >= nr_hits + 2 * 4

    # What was saved while blocks changed hands is right, and no block is still held.
    engine.forget()
    for prompt, reference in zip(prompts, alone, strict=True):
        again = engine.complete(prompt + reference.token_ids[:-4], 4)
        assert again.nr_cached == 8 * BLOCK_TOKENS
        assert again.token_ids == reference.token_ids[-4:]
        assert again.logprobs == pytest.approx(reference.logprobs[-4:], abs=2e-3)


def test_a_crowd_of_hits_and_misses_is_served(engine, start_daemon, assert_same):
    prompts = [new_prompt(1 + x % 5, x) for x in range(12)]
    alone = [engine.complete(x) for x in prompts]
    daemon = start_daemon()
    engine.complete_all(prompts[::2])
    engine.forget()
    nr_hits = daemon.metric("hits_total")
    for together, reference in zip(engine.complete_all(prompts * 3), alone * 3, strict=True):
        assert_same(together, reference)
    assert daemon.metric("hits_total") > nr_hits
    engine.forget()


def test_logprobs_of_a_cached_prompt_are_computed(engine, start_daemon, assert_same):
    start_daemon()
    prompt = new_prompt()
    first = fill(engine, prompt)
    again = engine.complete(prompt, prompt_logprobs=1)
    assert again.nr_cached == 0
    assert_same(again, first)
