"""The C adapter's guards, against llama.cpp with tiny models."""

import contextlib
import errno
import signal

import llama_cpp as llama
import numpy as np
import pytest

import kvpager
from adapter import SPARE, Engine, digest, tokens
from models import WINDOW, tiny_adapter

PROMPT = tokens(200)
NO_FLASH = {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED}
FLASH = {"flash_attn_type": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED}
Q8 = {"type_k": llama.GGML_TYPE_Q8_0, "type_v": llama.GGML_TYPE_Q8_0}
YARN = {"rope_scaling_type": llama.LLAMA_ROPE_SCALING_TYPE_YARN, "rope_freq_scale": 0.5}


@pytest.fixture
def engine(tiny, pager):
    with contextlib.ExitStack() as engines:

        def start(kind="plain", path=None, **settings):
            return engines.enter_context(Engine(path or tiny(kind), **settings))

        yield start


@contextlib.contextmanager
def fails(number, pattern):
    with pytest.raises(OSError, match=pattern) as caught:
        yield
    assert caught.value.errno == number


def computed(engine, prompt):
    engine.decode(prompt[:-1])
    return engine.decode(prompt[-1:])


def assert_close(logits, expected):
    """Sums differ in their order where batches or cells do. A wrong state is off by over 0.1."""
    np.testing.assert_allclose(logits, expected, atol=0.01)


@pytest.mark.parametrize("settings", [NO_FLASH, FLASH, FLASH | Q8], ids=["plain", "flash", "q8"])
def test_blocks_give_the_very_logits(engine, pager, settings):
    assert engine(**settings).open(pager).serve(PROMPT)[0] == 0
    count, logits = engine(**settings).open(pager).serve(PROMPT)
    assert count == 192
    np.testing.assert_array_equal(logits, computed(engine(**settings), PROMPT))


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [(PROMPT[:100] + tokens(50, 1), 96), (PROMPT[:64], 63), (PROMPT[:31], 0), (PROMPT[32:], 0)],
    ids=["branch", "whole blocks", "short", "moved"],
)
def test_a_prompt_gets_the_blocks_that_it_starts_with(engine, pager, prompt, expected):
    served = engine().open(pager)
    served.serve(PROMPT)
    count, logits = served.serve(prompt)
    assert count == expected
    assert_close(logits, computed(engine(), prompt))


def test_sequences_of_one_context_leave_each_other_alone(engine, pager):
    served, other = engine().open(pager, block_tokens=4), tokens(70, 1)
    served.serve(other, seq=1)
    served.serve(PROMPT)
    assert served.serve(PROMPT)[0] == 196
    assert served.length(SPARE) == 0
    assert_close(served.decode([7], seq=1), computed(engine(), [*other, 7]))


def test_a_full_context_shortens_the_restore(engine, pager):
    engine(n_ctx=256).open(pager).serve(PROMPT)
    served = engine(n_ctx=256).open(pager)
    served.decode(tokens(150, 1), seq=1)
    assert served.restore(PROMPT) == 96


def test_nothing_is_restored_after_a_damaged_block(engine, tiny, tmp_path):
    def serve():
        with kvpager.Pager("64M", tmp_path, store_size="64M") as pager, Engine(tiny()) as served:
            return served.open(pager).serve(PROMPT)

    serve()
    # Block 2 begins by listing its cells: a position, a count of sequences, and the sequence.
    cells = np.array([[position, 1, SPARE] for position in range(64, 96)], np.int32).tobytes()
    with (tmp_path / "kvpager.store").open("r+b") as store:
        store.seek(store.read().index(cells) + 2000)
        store.write(b"\x55" * 8)
    count, logits = serve()
    assert count == 64
    assert_close(logits, computed(engine(), PROMPT))
    assert serve()[0] == 192


@pytest.mark.parametrize("spare", [SPARE, 0], ids=["blocks", "snapshots"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_daemon_lost_midway_only_costs_the_hits(tiny, daemon, spare, number):
    with kvpager.Pager("64M", daemon=daemon.socket) as pager, Engine(tiny()) as served:
        _, expected = served.open(pager, spare).serve(PROMPT)
        assert served.serve(PROMPT)[0] >= 192
        daemon.stop(number) if number == signal.SIGKILL else daemon.send(number)
        count, logits = served.serve(PROMPT)
        assert (count, served.store()) == (0, 0)
        assert_close(logits, expected)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"rope_freq_base": 20000.0}),
        ({}, {"rope_freq_scale": 0.5}),
        (YARN, YARN | {"yarn_beta_slow": 2.0}),
        (NO_FLASH, FLASH),
        (FLASH, FLASH | Q8),
        ({}, {"kv_unified": False}),
    ],
    ids=["rope base", "rope scale", "yarn", "flash attention", "types", "unified"],
)
def test_other_settings_have_their_own_states(engine, pager, first, second):
    spare = SPARE if second.get("kv_unified", True) else 0
    counts = [engine(**x).open(pager, spare).serve(PROMPT)[0] for x in (first, second) * 2]
    assert counts[:2] == [0, 0]
    assert min(counts[2:]) >= 192


def test_settings_are_told_apart_even_if_the_params_are_wrong(engine, pager):
    engine().open(pager).serve(PROMPT)
    served = engine(rope_freq_base=20000.0)
    served.params.rope_freq_base = 0
    assert served.open(pager).serve(PROMPT)[0] == 0


@pytest.mark.parametrize("nr_parts", [1, 2])
def test_other_weights_have_their_own_states(engine, pager, tiny, nr_parts):
    paths = [tiny(nr_parts=nr_parts), tiny(nr_parts=nr_parts, edited_token=PROMPT[0])]
    assert (paths[0].read_bytes() == paths[1].read_bytes()) == (nr_parts == 2)
    assert [engine(path=x).open(pager).serve(PROMPT)[0] for x in paths * 2] == [0, 0, 192, 192]


def test_an_adapter_counts_even_if_it_is_not_named(engine, pager, tmp_path):
    adapter, counts = tiny_adapter(tmp_path / "lora.gguf", 0), []
    for scale in 0, 1, 0.5, 1:
        served = engine()
        if scale:
            served.set_adapter(adapter, scale)
        counts.append(served.open(pager).serve(PROMPT)[0])
    assert counts == [0, 0, 0, 192]


@pytest.mark.parametrize("name", ["adapter", "tenant", "salt"])
def test_names_set_states_apart(engine, pager, name):
    assert [engine().open(pager, **{name: x}).serve(PROMPT)[0] for x in "aba"] == [0, 0, 192]


def test_blocks_of_a_sliding_window_fit_it(engine, pager):
    turns = [tokens(length) for length in (200, 330, 100, 460)]
    for prompt, expected in zip(turns, (0, 192, 96, 320), strict=True):
        served = engine("sliding").open(pager, block_tokens=128)
        assert served.block_tokens == 32 <= WINDOW
        count, logits = served.serve(prompt)
        assert count == expected
        assert_close(logits, computed(engine("sliding"), prompt))
    assert engine("sliding").open(pager, block_tokens=40).block_tokens == 32


@pytest.mark.parametrize(
    ("kind", "settings", "spare"),
    [
        ("recurrent", {}, SPARE),
        ("hybrid", {}, SPARE),
        ("sliding", {"swa_full": False}, SPARE),
        ("plain", {"kv_unified": False, "n_ctx": 2048}, 0),
    ],
    ids=["recurrent", "hybrid", "short window", "not unified"],
)
def test_what_cannot_be_cut_is_stored_whole(engine, pager, kind, settings, spare):
    prompts = [tokens(length) for length in (400, 400, 450, 500, 399, 420)]
    for prompt, expected in zip(prompts, (0, 399, 399, 449, 0, 399), strict=True):
        served = engine(kind, **settings).open(pager, spare)
        assert served.block_tokens == 0
        count, logits = served.serve(prompt, seq=len(prompt) % 20 // 10)
        assert count == expected
        assert_close(logits, computed(engine(kind, **settings), prompt))


def test_a_snapshot_of_several_pieces_is_whole_or_a_miss(engine, pager):
    prompt = PROMPT[:5]
    _, expected = engine("large").open(pager).serve(prompt)
    assert pager.stats()["blocks_published"] == 3
    served = engine("large").open(pager)
    count, logits = served.serve(prompt)
    assert count == 4
    np.testing.assert_array_equal(logits, expected)
    pager.set_budget("8M")
    pager.set_budget("64M")
    assert [served.serve(prompt)[0] for _ in range(2)] == [0, 4]


def shift(served):
    llama.llama_memory_seq_rm(served.memory, 0, 8, 40)
    llama.llama_memory_seq_add(served.memory, 0, 40, -1, -32)


def shift_and_refill(served):
    shift(served)
    served.decode(tokens(32, 1))


def cut_and_refill(served):
    llama.llama_memory_seq_rm(served.memory, 0, 100, -1)
    served.decode(tokens(100, 1))


def leave_a_hole(served):
    llama.llama_memory_seq_rm(served.memory, 0, 10, 12)
    served.decode(tokens(64, 1))


def decode_unnoted(served):
    served.decode([5], note=False)
    served.decode(tokens(64, 1))


@pytest.mark.parametrize("spare", [SPARE, 0], ids=["blocks", "snapshots"])
@pytest.mark.parametrize(
    "edit", [shift, shift_and_refill, cut_and_refill, leave_a_hole, decode_unnoted]
)
def test_an_edited_sequence_is_not_stored(engine, pager, edit, spare):
    served = engine().open(pager, spare)
    served.serve(PROMPT[:40])
    served.decode(PROMPT[40:])
    before = pager.stats()["blocks_published"]
    edit(served)
    with fails(errno.ESTALE, "sequence 0"):
        served.store()
    assert pager.stats()["blocks_published"] == before
    served.serve(PROMPT)
    assert served.restore(PROMPT) >= 192


def test_misuse_is_refused_with_its_cause(engine, pager, tmp_path):
    with fails(errno.EINVAL, "needs a context with kv_unified"):
        engine(kv_unified=False).open(pager)
    with fails(errno.EINVAL, "not below n_seq_max"):
        engine(n_seq_max=SPARE).open(pager)
    with fails(errno.EINVAL, "digest of the weights"):
        engine().open(pager, weights=b"")
    with fails(errno.ENOTSUP, "causal"):
        engine(attention_type=llama.LLAMA_ATTENTION_TYPE_NON_CAUSAL).open(pager)
    bidirectional = engine()
    llama.llama_set_causal_attn(bidirectional.context, False)
    with fails(errno.ENOTSUP, "causal"):
        bidirectional.open(pager)
    with fails(errno.ENOENT, "cannot open .*absent"):
        digest(tmp_path / "absent.gguf")
    with fails(errno.EISDIR, "cannot read"):
        digest(tmp_path)
    served = engine()
    served.decode([5], seq=1)
    with fails(errno.EBUSY, "not empty"):
        served.open(pager)
    served = engine().open(pager)
    for seq, cause in (SPARE, "is the spare"), (-1, "n_seq_max"), (SPARE + 1, "n_seq_max"):
        with fails(errno.EINVAL, cause):
            served.restore(PROMPT, seq)
    with fails(errno.EINVAL, "empty"):
        served.restore([])
    served.decode(PROMPT)
    with fails(errno.ESTALE, "restore"):
        served.store()
    served.decode([5], seq=SPARE)
    with fails(errno.EBUSY, "in use"):
        served.restore(PROMPT)
    assert served.length() == len(PROMPT)
