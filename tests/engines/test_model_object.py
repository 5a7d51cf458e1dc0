"""A model that has had a PagedCache is still an ordinary model."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, StaticCache

from kvpager import Pager
from kvpager.transformers import PagedCache
from support import (
    SMALL_RAM,
    assert_close,
    assert_generates_alike,
    left_padded,
    logits,
    random_ids,
    tiny_model,
)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_ordinary_caches_work_while_another_thread_is_in_a_paged_pass(attention):
    model, (ids, mask) = tiny_model("mistral", attention), left_padded([60, 35])
    expected = logits(model, ids, attention_mask=mask)
    cache, meanwhile = PagedCache(model), []

    def run_in_another_thread(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                meanwhile.append(pool.submit(logits, model, ids, attention_mask=mask).result())

    with model.model.layers[1].register_forward_hook(run_in_another_thread):
        paged = logits(model, ids, cache, attention_mask=mask)
    assert torch.equal(meanwhile[0], expected)
    assert_close(paged[mask == 1], expected[mask == 1])
    assert model.config._attn_implementation == attention


def test_threads_share_a_model_a_pager_and_a_prefix(llama, tmp_path):
    prefix = random_ids(1, 300)
    with Pager(SMALL_RAM, tmp_path) as pager, ThreadPoolExecutor(4) as pool:
        cache = PagedCache(llama, pager=pager)
        logits(llama, prefix, cache)

        def serve(seed):
            ids = torch.cat([prefix, random_ids(1, 400, seed)], 1)
            assert_generates_alike(llama, copy.deepcopy(cache), ids)

        list(pool.map(serve, range(8)))
        assert pager.stats()["pages_spilled"] > 0


def test_the_model_copies_pickles_and_saves(llama, tmp_path):
    ids, attributes, config = random_ids(1, 30), set(vars(llama)), llama.config.to_dict()
    expected = logits(llama, ids)
    assert_generates_alike(llama, PagedCache(llama), ids)
    assert set(vars(llama)) == attributes
    assert llama.config.to_dict() == config

    pickled = pickle.dumps(llama)
    assert b"kvpager" not in pickled
    llama.save_pretrained(tmp_path)
    for twin in (
        copy.deepcopy(llama),
        pickle.loads(pickled),
        AutoModelForCausalLM.from_pretrained(tmp_path),
    ):
        assert_close(logits(twin, ids), expected)
        assert_close(logits(twin, ids, PagedCache(twin)), expected)


def test_the_model_still_trains(llama):
    ids = random_ids(1, 30)
    logits(llama, ids, PagedCache(llama))
    llama.train()(ids, labels=ids).loss.backward()
    assert llama.model.layers[0].self_attn.k_proj.weight.grad.abs().sum() > 0


def test_the_model_still_compiles_into_one_graph():
    model, ids = tiny_model("llama", "sdpa", num_hidden_layers=1), random_ids(1, 8)
    expected = logits(model, ids, PagedCache(model))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(logits(compiled, ids, StaticCache(model.config, max_cache_len=16)), expected)


def test_a_compiled_model_takes_a_paged_cache(llama):
    compiled, ids = torch.compile(llama, backend="eager"), random_ids(1, 8)
    assert_close(logits(compiled, ids, PagedCache(compiled)), logits(llama, ids))


def test_making_a_cache_leaves_the_random_state_alone():
    model = tiny_model("gpt2").train()
    state = torch.get_rng_state()
    PagedCache(model)
    assert torch.equal(torch.get_rng_state(), state)
