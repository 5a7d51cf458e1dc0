"""Caches and pagers may end in any order, on any thread."""

import copy
import gc
import threading

import pytest

import kvpager
from kvpager import Pager
from kvpager.transformers import PagedCache
from support import assert_close, assert_continues, logits, random_ids, swap_files


def test_a_closed_cache_says_so(llama):
    with PagedCache(llama) as cache:
        logits(llama, random_ids(1, 10), cache)
    cache.close()
    for use in cache.stats, cache.reset, lambda: logits(llama, random_ids(1, 1), cache):
        with pytest.raises(kvpager.ClosedError, match="cache"):
            use()


def test_a_pager_may_close_before_its_caches(llama):
    with Pager("8M") as pager:
        closed, dropped = PagedCache(llama, pager=pager), PagedCache(llama, pager=pager)
        logits(llama, random_ids(1, 10), closed)
        logits(llama, random_ids(1, 10), dropped)
    with pytest.raises(kvpager.ClosedError, match="pager"):
        logits(llama, random_ids(1, 1), closed)
    closed.close()
    del dropped
    gc.collect()
    assert closed.closed


def test_a_dropped_cache_gives_its_pages_back_at_once(llama):
    with Pager("8M") as pager:
        cache = PagedCache(llama, pager=pager)
        llama.generate(random_ids(2, 100), cache=cache, max_new_tokens=2)
        assert pager.stats()["sequences"] == 2
        del cache
        assert pager.stats()["sequences"] == 0


def test_a_private_pager_closes_with_the_last_fork(llama, tmp_path):
    cache = PagedCache(llama, ram="8M", disk=tmp_path)
    fork = copy.deepcopy(cache)
    cache.close()
    assert_continues(llama, fork, random_ids(1, 10))
    assert swap_files(tmp_path)
    fork.close()
    assert not swap_files(tmp_path)


@pytest.mark.parametrize("target", ["cache", "pager"])
@pytest.mark.parametrize("from_another_thread", [False, True])
def test_closing_during_a_pass_takes_effect_after_it(llama, tmp_path, target, from_another_thread):
    ids, cache = random_ids(1, 50), PagedCache(llama, ram="8M", disk=tmp_path)
    close = cache.close if target == "cache" else cache.pager.close

    def hook(*_):
        if from_another_thread:
            thread = threading.Thread(target=close)
            thread.start()
            thread.join()
        else:
            close()

    with llama.model.layers[1].register_forward_hook(hook):
        actual = logits(llama, ids, cache)
    assert_close(actual, logits(llama, ids))
    assert cache.closed
    assert not swap_files(tmp_path)


FORK_AND_EXIT = """
import os, sys, threading
import kvpager
from kvpager.transformers import PagedCache
from support import *

model, ids = tiny_model("llama"), random_ids(4, 700)
cache = PagedCache(model, ram=SMALL_RAM, disk=sys.argv[1])
logits(model, ids[:, :690], cache)
if os.fork() == 0:
    try:
        logits(model, ids[:, 690:], cache)
    except kvpager.ForkedError:
        print("child refused", kvpager.Pager("8M").stats()["sequences"])
    cache.close()
    sys.exit()
assert os.wait()[1] == 0
assert_continues(model, cache, ids)
print("parent intact")

# Exit with the cache open, and another thread stuck inside a pass on it.
inside = threading.Event()
model.lm_head.register_forward_hook(lambda *_: inside.set() or threading.Event().wait())
threading.Thread(target=logits, args=(model, ids[:, :1], cache), daemon=True).start()
inside.wait()
idle = kvpager.Pager("8M", sys.argv[1])
"""


def test_a_forked_child_and_an_untidy_exit_do_no_harm(warm_python, tmp_path):
    result = warm_python(FORK_AND_EXIT, tmp_path)
    assert (result.returncode, result.stdout) == (0, "child refused 0\nparent intact\n")
    assert "Traceback" not in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"kvpager.store", "fingerprints"}
