"""A llama.cpp context with the C adapter, through ctypes."""

import contextlib
import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_uint32, c_void_p

import llama_cpp as llama
import numpy as np

from kvpager._abi import Bytes, c_bytes

SPARE = 2

lib = ctypes.CDLL(os.path.join(os.environ["KVP_TEST_BUILD"], "lib", "libkvpager-llama.so"))
lib.kvp_llama_last_error.restype = c_char_p


class Options(ctypes.Structure):
    _fields_ = (
        ("params", POINTER(llama.llama_context_params)),
        *((name, Bytes) for name in ("weights", "adapter", "tenant", "salt")),
        ("spare_seq", c_int32),
        ("block_tokens", c_uint32),
    )


def check(result):
    if result:
        raise OSError(-result, lib.kvp_llama_last_error().decode())


def digest(path):
    result = ctypes.create_string_buffer(32)
    check(lib.kvp_llama_digest(os.fsencode(path), result))
    return result.raw


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 250, count).tolist()


def _array(ids):
    return (c_int32 * len(ids))(*ids)


class Engine(contextlib.ExitStack):
    def __init__(self, path, **settings):
        super().__init__()
        self.path, self.cache = path, c_void_p()
        self.model = llama.llama_model_load_from_file(
            os.fsencode(path), llama.llama_model_default_params()
        )
        self.callback(llama.llama_model_free, self.model)
        self.params = llama.llama_context_default_params()
        defaults = {"n_ctx": 1024, "n_ubatch": 16, "n_seq_max": SPARE + 1, "kv_unified": True}
        for name, value in (defaults | {"n_threads": 1, "n_threads_batch": 1} | settings).items():
            assert hasattr(self.params, name)
            setattr(self.params, name, value)
        self.context = llama.llama_init_from_model(self.model, self.params)
        self.callback(llama.llama_free, self.context)
        self.memory = llama.llama_get_memory(self.context)

    def set_adapter(self, path, scale):
        adapter = llama.llama_adapter_lora_init(self.model, os.fsencode(path))
        adapters = (llama.llama_adapter_lora_p_ctypes * 1)(adapter)
        scales = (ctypes.c_float * 1)(scale)
        assert not llama.llama_set_adapters_lora(self.context, adapters, 1, scales)

    def open(self, pager, spare=SPARE, block_tokens=32, **names):
        names = {"weights": digest(self.path)} | names
        fields = {name: c_bytes(name, value) for name, value in names.items()}
        options = Options(
            ctypes.pointer(self.params), spare_seq=spare, block_tokens=block_tokens, **fields
        )
        # Python's pager opens its store with a namespace.
        self.enter_context(pager.namespace("none"))
        context = c_void_p(self.context)
        check(lib.kvp_llama_open(pager._handle, context, byref(options), byref(self.cache)))
        self.callback(lib.kvp_llama_close, self.cache)
        self.block_tokens = lib.kvp_llama_block_tokens(self.cache)
        return self

    def length(self, seq=0):
        return llama.llama_memory_seq_pos_max(self.memory, seq) + 1

    def restore(self, prompt, seq=0):
        count = c_uint32()
        check(lib.kvp_llama_restore(self.cache, seq, _array(prompt), len(prompt), byref(count)))
        assert count.value == self.length(seq)
        return count.value

    def decode(self, ids, seq=0, note=True):
        """The last one's logits."""
        batch, start = llama.llama_batch_init(len(ids), 0, 1), self.length(seq)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.logits[i] = token, start + i, i + 1 == len(ids)
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, seq
        assert llama.llama_decode(self.context, batch) == 0
        llama.llama_batch_free(batch)
        if note and self.cache:
            lib.kvp_llama_note(self.cache, seq, _array(ids), len(ids))
        size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        return np.array(llama.llama_get_logits_ith(self.context, -1)[:size])

    def store(self, seq=0):
        count = c_uint32()
        check(lib.kvp_llama_store(self.cache, seq, byref(count)))
        return count.value

    def serve(self, prompt, seq=0):
        """As the example does. Returns the count of skipped tokens, and the logits."""
        count = self.restore(prompt, seq)
        if prompt[count:-1]:
            self.decode(prompt[count:-1], seq)
        self.store(seq)
        return count, self.decode(prompt[-1:], seq)
