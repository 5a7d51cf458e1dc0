"""The guards of the cache for llama-cpp-python, with tiny models."""

import contextlib
import logging
import signal
import sys
import types

import llama_cpp
import pytest
from llama_cpp.llama_chat_format import MTMDChatHandler
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import kvpager
from adapter import tokens
from kvpager.llama_cpp import PrefixCache
from models import tiny_adapter

PROMPT = tokens(200)
ANSWER_TOKENS = 12
Q8 = {"flash_attn": True, "type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0}


class Model(llama_cpp.Llama):
    """It counts the tokens that it computes."""

    nr_computed = 0

    def eval(self, tokens):
        self.nr_computed += len(tokens)
        super().eval(tokens)

    def cached(self, pager, **options):
        self.set_cache(PrefixCache(self, pager, **{"block_tokens": 32} | options))
        return self

    def serve(self, prompt, temperature=0):
        """The count of skipped tokens, and the text."""
        self.nr_computed = 0
        result = self(prompt, max_tokens=ANSWER_TOKENS, temperature=temperature)
        nr_skipped = result["usage"]["total_tokens"] - 1 - self.nr_computed
        return nr_skipped, result["choices"][0]["text"]

    def held(self):
        return self.input_ids[: self.n_tokens].tolist()


@pytest.fixture
def model(tiny):
    defaults = {"n_ctx": 1024, "n_ubatch": 16, "n_threads": 1, "n_threads_batch": 1}
    with contextlib.ExitStack() as models:

        def load(kind="plain", path=None, **settings):
            loaded = Model(str(path or tiny(kind)), verbose=False, **defaults | settings)
            return models.enter_context(contextlib.closing(loaded))

        yield load


@pytest.mark.parametrize("settings", [{}, {"flash_attn": True}, Q8], ids=["plain", "flash", "q8"])
def test_blocks_join_into_the_very_state(model, pager, settings):
    first = model(**settings).cached(pager)
    assert first.cache.block_tokens == 32
    assert PROMPT not in first.cache
    _, text = first.serve(PROMPT)
    assert PROMPT in first.cache
    assert first.cache.cache_size > 0
    llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(first.ctx), 0, 192, -1)
    second = model(**settings).cached(pager)
    assert second.cache[PROMPT].llama_state == first.save_state().llama_state
    assert second.serve(PROMPT) == (192, text)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [(PROMPT[:100] + tokens(50, 1), 96), (PROMPT[:64], 63), (PROMPT[:31], 0), (PROMPT[32:], 0)],
    ids=["branch", "whole blocks", "short", "moved"],
)
def test_a_prompt_gets_the_blocks_that_it_starts_with(model, pager, prompt, expected):
    model().cached(pager).serve(PROMPT)
    assert model().cached(pager).serve(prompt) == (expected, model().serve(prompt)[1])


def test_conversations_take_turns_and_store_each_block_once(model, pager):
    served, plain = model().cached(pager), model()
    histories, nr_held = [tokens(70, 1), tokens(70, 2)], [0, 0]
    for turn in range(6):
        prompt = histories[turn % 2] = histories[turn % 2] + tokens(40, turn)
        assert served.serve(prompt) == (nr_held[turn % 2] // 32 * 32, plain.serve(prompt)[1])
        histories[turn % 2], nr_held[turn % 2] = served.held(), served.n_tokens
    assert pager.stats()["blocks_published"] == sum(x // 32 for x in nr_held)


def test_a_hit_leaves_the_random_sampling_as_it_was(model, pager):
    model(seed=1).cached(pager).serve(PROMPT, 1)
    texts = [model(seed=seed).serve(PROMPT, 1)[1] for seed in (1, 2)]
    assert texts[0] != texts[1]
    assert model(seed=2).cached(pager).serve(PROMPT, 1) == (192, texts[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_freq_base": 20000.0},
        {"rope_freq_scale": 0.5},
        {"yarn_beta_slow": 2.0},
        {"kv_overrides": {"llama.attention.layer_norm_rms_epsilon": 0.1}},
        {"flash_attn": True},
        Q8,
    ],
    ids=["rope base", "rope scale", "yarn", "overrides", "flash attention", "types"],
)
def test_other_settings_have_their_own_states(model, pager, settings):
    counts = [model(**x).cached(pager).serve(PROMPT)[0] for x in ({}, settings) * 2]
    assert counts == [0, 0, 192, 192]


@pytest.mark.parametrize("nr_parts", [1, 2])
def test_other_weights_have_their_own_states(model, pager, tiny, nr_parts):
    paths = [tiny(nr_parts=nr_parts), tiny(nr_parts=nr_parts, edited_token=PROMPT[0])]
    assert [model(path=x).cached(pager).serve(PROMPT)[0] for x in paths * 2] == [0, 0, 192, 192]


def test_an_adapter_counts_by_its_content_and_scale(model, pager, tmp_path):
    counts = [model().cached(pager).serve(PROMPT)[0]]
    for seed, scale in (0, 1), (1, 1), (0, 0.5), (0, 1):
        path = str(tiny_adapter(tmp_path / "lora.gguf", seed))
        counts.append(model(lora_path=path, lora_scale=scale).cached(pager).serve(PROMPT)[0])
    assert counts == [0, 0, 0, 0, 192]


@pytest.mark.parametrize("name", ["weights", "tenant", "salt"])
def test_names_set_states_apart(model, pager, name):
    assert [model().cached(pager, **{name: x}).serve(PROMPT)[0] for x in "aba"] == [0, 0, 192]


def test_another_release_starts_cold(model, pager, monkeypatch):
    model().cached(pager).serve(PROMPT)
    monkeypatch.setattr(llama_cpp, "__version__", "0.0.1")
    assert model().cached(pager).serve(PROMPT)[0] == 0


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("recurrent", {}), ("hybrid", {}), ("sliding", {}), ("sliding", {"swa_full": False})],
    ids=["recurrent", "hybrid", "full window", "short window"],
)
def test_what_cannot_be_cut_is_stored_whole(model, pager, kind, settings):
    first = model(kind, **settings).cached(pager)
    assert first.cache.block_tokens == 0
    first.serve(tokens(400))
    turn, served = first.held() + tokens(300, 1), model(kind, **settings).cached(pager)
    # The second prompt goes back further than a window reaches, and the third branches off.
    for prompt, expected in (turn, first.n_tokens), (turn[:90], 0), ([5, *turn], 0):
        assert served.serve(prompt) == (expected, model(kind, **settings).serve(prompt)[1])


def test_a_snapshot_of_several_pieces_is_whole_or_a_miss(model, pager):
    first = model("large").cached(pager)
    first.serve(PROMPT[:3])
    assert pager.stats()["blocks_published"] == 3
    turn, served = [*first.held(), 5], model("large").cached(pager)
    assert served.cache[turn].llama_state == first.save_state().llama_state
    pager.set_budget("8M")
    with pytest.raises(KeyError):
        served.cache[turn]


def shift(served):
    """Drops tokens 40 to 71, as an application does that has run out of context."""
    memory, kept = llama_cpp.llama_get_memory(served.ctx), served.held()
    llama_cpp.llama_memory_seq_rm(memory, 0, 40, 72)
    llama_cpp.llama_memory_seq_add(memory, 0, 72, -1, -32)
    del kept[40:72]
    served.input_ids[: len(kept)], served.n_tokens = kept, len(kept)


@pytest.mark.parametrize("kind", ["plain", "sliding"])
@pytest.mark.parametrize("reloads", [False, True], ids=["in place", "cells tidied by a reload"])
def test_nothing_that_builds_on_a_shift_is_stored(model, pager, kind, reloads):
    served = model(kind).cached(pager)
    served.serve(PROMPT)
    before = pager.stats()["blocks_published"]
    shift(served)
    if reloads:
        served.eval([5])
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(served.ctx), 0, 179, -1)
        served.n_tokens = 179
        served.load_state(served.save_state())
    for turn in range(2):
        assert served.serve(served.held() + tokens(40, turn))[0] > 170
    assert pager.stats()["blocks_published"] == before
    served.serve(tokens(100, 3))
    assert pager.stats()["blocks_published"] > before


def test_a_shift_during_a_stream_is_not_stored(model, pager):
    served = model().cached(pager)
    stream = served(PROMPT, max_tokens=ANSWER_TOKENS, temperature=0, stream=True)
    next(stream)
    shift(served)
    list(stream)
    assert pager.stats()["blocks_published"] == 0


def test_the_turn_after_an_abandoned_stream_is_stored(model, pager):
    served = model().cached(pager)
    stream = served(PROMPT, max_tokens=ANSWER_TOKENS, temperature=0, stream=True)
    for _ in range(4):
        next(stream)
    turn = served.held() + tokens(60, 1)
    stream = served(turn, max_tokens=ANSWER_TOKENS, temperature=0, stream=True)
    text = "".join(chunk["choices"][0]["text"] for chunk in stream)
    assert model().cached(pager).serve(turn) == (256, text)


def test_a_daemon_lost_midway_only_costs_the_hits(model, daemon):
    with kvpager.Pager("64M", daemon=daemon.socket) as pager:
        _, text = model().cached(pager).serve(PROMPT)
        served = model().cached(pager)
        assert PROMPT in served.cache
        daemon.stop(signal.SIGKILL)
        assert served.serve(PROMPT) == (0, text)


def test_a_closed_pager_costs_no_completion(model, pager, caplog):
    served = model().cached(pager)
    pager.close()
    with caplog.at_level(logging.WARNING, "kvpager"):
        assert served.serve(PROMPT) == model().serve(PROMPT)
    assert "closed" in caplog.text


def test_what_a_hit_would_change_is_refused(model, pager, tiny, monkeypatch):
    # The library for images is not built, and the handler is never called.
    monkeypatch.setitem(sys.modules, "llama_cpp.mtmd_cpp", types.ModuleType("mtmd_cpp"))
    for settings, cause in [
        ({"logits_all": True}, "logits"),
        ({"draft_model": LlamaPromptLookupDecoding()}, "draft"),
        ({"embedding": True}, "generates"),
        ({"chat_handler": MTMDChatHandler(str(tiny()))}, "images"),
    ]:
        with pytest.raises(kvpager.UnsupportedError, match=cause):
            model(**settings).cached(pager)
    bidirectional = model()
    llama_cpp.llama_set_causal_attn(bidirectional.ctx, False)
    with pytest.raises(kvpager.UnsupportedError, match="causal"):
        bidirectional.cached(pager)
    with pytest.raises(kvpager.InvalidArgumentError, match="block_tokens"):
        model().cached(pager, block_tokens=0)
