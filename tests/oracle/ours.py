"""Feeds a recorded prefill to the library, and reads back what a policy kept."""

import ctypes
from dataclasses import dataclass

import torch

from kvpager import _abi
from kvpager._abi import check, lib


@dataclass
class Head:
    positions: list[int]
    scores: torch.Tensor
    key_bits: list[int]
    keys: torch.Tensor


def _tensor(rows):
    """A view of [head][token][dim]."""
    return _abi.Tensor(
        data=rows.data_ptr(),
        token_stride=rows.stride(1),
        head_stride=rows.stride(0),
        dtype=_abi.F32,
    )


def _create_sequence(pager, record, frequencies, policy):
    layer = _abi.LayerDesc(
        nr_q_heads=len(record.queries[0]),
        nr_kv_heads=len(record.keys[0]),
        key_dim=record.keys[0].shape[-1],
        rope_frequencies=(ctypes.c_float * len(frequencies))(*frequencies),
        nr_rope_pairs=len(frequencies),
    )
    desc = _abi.ModelDesc(
        dtype=_abi.F32, nr_layers=len(record.keys), layers=ctypes.pointer(layer), nr_layer_descs=1
    )
    model, seq = ctypes.c_void_p(), ctypes.c_void_p()
    check(lib.kvp_model_create(pager, desc, model))
    check(lib.kvp_seq_create(model, _abi.SeqOptions(policy=policy.encode()), seq))
    return seq


def _run_step(seq, record):
    nr_tokens = record.keys[0].shape[1]
    output = torch.empty_like(record.queries[0])
    check(lib.kvp_step_begin(seq, nr_tokens, None))
    for layer, queries in enumerate(record.queries):
        keys, values = _tensor(record.keys[layer]), _tensor(record.values[layer])
        check(lib.kvp_seq_append(seq, layer, nr_tokens, keys, values))
        item = _abi.AttendItem(
            nr_queries=nr_tokens, seq=seq, queries=_tensor(queries), output=_tensor(output)
        )
        check(lib.kvp_attend(_abi.AttendCall(layer=layer), item, 1))
    check(lib.kvp_step_commit_deferred(seq))
    check(lib.kvp_seq_compress(seq))


def _read_head(seq, layer, head, capacity, key_dim):
    tokens = (_abi.KeptToken * capacity)()
    keys = torch.empty(capacity, key_dim)
    count = ctypes.c_uint32()
    check(lib.kvp_seq_read_head(seq, layer, head, capacity, tokens, keys.data_ptr(), None, count))
    held = tokens[: count.value]
    return Head(
        positions=[token.position for token in held],
        scores=torch.tensor([token.score for token in held]),
        key_bits=[token.key_bits for token in held],
        keys=keys[: count.value],
    )


def replay(record, frequencies, policy):
    """What `policy` leaves of the prompt, as [layer][head]."""
    nr_heads, nr_tokens, key_dim = record.keys[0].shape
    pager = ctypes.c_void_p()
    check(lib.kvp_pager_open(_abi.Config(ram_bytes=64 << 20, nr_threads=1), pager))
    try:
        seq = _create_sequence(pager, record, frequencies, policy)
        _run_step(seq, record)
        return [
            [_read_head(seq, layer, head, nr_tokens, key_dim) for head in range(nr_heads)]
            for layer in range(len(record.keys))
        ]
    finally:
        lib.kvp_pager_close(pager)
