"""The block interface, on Python's buffers."""

import array
import gc
import random
import select

import numpy as np
import pytest
import torch

import kvpager
from kvpager import BlockStatus, InvalidArgumentError, Pager, chain_keys

OK, MISS = BlockStatus.OK, BlockStatus.MISS


def read(space, key, **options):
    """The value, or None."""
    buffer = bytearray(1 << 20)
    batch = space.get([key], [buffer], **options)
    return bytes(buffer[: batch.sizes[0]]) if batch.statuses == [OK] else None


def test_put_probe_get_and_delete(pager):
    with pager.namespace("weights") as space:
        assert space.put([b"a", "b"], [b"first", b"\0second"]).statuses == [OK, OK]
        probe = space.probe(["a", "missing", "b"])
        assert (probe.statuses, probe.sizes, probe.nr_leading) == ([OK, MISS, OK], [5, 0, 7], 1)
        short = space.get(["b"], [bytearray(3)])
        assert (short.statuses, short.sizes) == ([BlockStatus.TOO_SHORT], [7])
        space.put(["a"], [b"replaced"])
        space.delete(["b"])
        assert (read(space, "a"), read(space, "b")) == (b"replaced", None)
        assert space.probe([]).statuses == []


def test_values_may_be_any_buffers_or_tensors_in_pieces(pager):
    space, keys = pager.namespace("weights"), torch.randn(4, 8).bfloat16()
    space.put(["k"], [[keys, np.arange(5), array.array("b", [1, 2]), memoryview(b"xyz")[1:]]])
    tensor, numbers, rest = torch.empty_like(keys), np.empty(5, dtype=int), bytearray(4)
    assert space.get(["k"], [(tensor, numbers, rest)]).statuses == [OK]
    assert torch.equal(tensor, keys)
    assert (numbers.tolist(), rest) == ([0, 1, 2, 3, 4], b"\1\2yz")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x.probe("key"), "list of keys"),
        (lambda x: x.probe([3]), "bytes or a string"),
        (lambda x: x.probe([b""]), "key"),
        (lambda x: x.probe(["k"], hint="soon"), "likely"),
        (lambda x: x.put(["k"], []), "1 keys but 0"),
        (lambda x: x.put(["k"], ["text"]), "not str"),
        (lambda x: x.put(["k"], [torch.ones(2, 3).T]), "contiguous"),
        (lambda x: x.put(["k"], [np.ones(6)[::2]]), "contiguous"),
        (lambda x: x.get(["k"], [b"fixed"]), "read-only"),
        (lambda x: x.probe(["k"], queue=Pager("8M").block_queue()), "another pager"),
        (lambda x: x._pager.namespace(""), "weights"),
        (lambda x: x._pager.namespace("w", rank=1), "rank"),
        (lambda x: chain_keys([2**31], 1), "32 bits"),
        (lambda x: chain_keys([1], 0), "block_tokens"),
        (lambda x: chain_keys([1], 1, parent=b"short"), "32 bytes"),
    ],
)
def test_bad_arguments_are_named(pager, call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(pager.namespace("weights"))


def test_chain_keys_name_the_whole_prefix_and_its_media(pager):
    ids = list(range(50))
    keys = chain_keys(ids, 16)
    assert [len(key) for key in keys] == [32] * 3
    assert chain_keys(ids[16:], 16, parent=keys[0]) == keys[1:]
    images = [chain_keys(ids, 16, extra=bytes(1000) + end) for end in (b"a", b"b")]
    assert len({*keys, *chain_keys([9, *ids[1:]], 16), *images[0], *images[1]}) == 12
    space = pager.namespace("weights")
    space.put(keys[:2], [b"x", b"y"], chain=True, hint="likely")
    assert space.probe(keys, chain=True).nr_leading == 2


def test_every_part_of_a_namespace_sets_it_apart(tmp_path):
    changes = [{}, {"weights": "v"}, {"nr_ranks": 2}, {"rank": 1, "nr_ranks": 2}]
    changes += [{name: "x"} for name in ("adapter", "layout", "tenant", "salt")]
    for is_stored in False, True:
        with Pager("8M", tmp_path) as pager:
            for change in changes:
                space = pager.namespace(**{"weights": "w"} | change)
                assert read(space, "k") == (space.id.encode() if is_stored else None)
                space.put(["k"], [space.id.encode()])


def test_deleted_and_invalidated_values_stay_gone(tmp_path):
    value = random.Random(0).randbytes(300_000)
    with Pager("8M", tmp_path) as pager:
        kept, ended = pager.namespace("kept"), pager.namespace("ended")
        for space in kept, ended:
            space.put(["a", "b"], [value, value], direct=space is kept)
        pager.flush()
        kept.delete(["b"])
        ended.invalidate()
    with Pager("8M", tmp_path) as pager:
        kept, ended = pager.namespace("kept"), pager.namespace("ended")
        assert [read(kept, "a", direct=True), read(kept, "b"), read(ended, "a")] == [
            value,
            None,
            None,
        ]


def test_a_queue_keeps_its_batches_alive_and_wakes_a_poll(tmp_path):
    with Pager("8M", tmp_path) as pager, pager.block_queue() as queue:
        space, buffers = pager.namespace("weights"), [bytearray(5000) for _ in range(20)]
        assert (queue.reap(None), select.select([queue], [], [], 0)[0]) == ([], [])
        for index, buffer in enumerate(buffers):
            space.put([str(index)], [bytes([index]) * 5000], queue=queue)
            batch = space.get([str(index)], [buffer], queue=queue, context=index)
        with pytest.raises(InvalidArgumentError, match="no results"):
            _ = batch.statuses
        with pytest.raises(BufferError):
            buffer.clear()
        space.close()
        gc.collect()
        done = []
        while queue.nr_pending:
            assert select.select([queue], [], [], 60)[0]
            done += queue.reap()
    assert [x.statuses for x in done] == [[OK]] * 40
    assert {x.context for x in done} == {None, *range(20)}
    assert buffers == [bytes([index]) * 5000 for index in range(20)]


def test_closing_in_any_order(pager):
    space, queue = pager.namespace("weights"), pager.block_queue()
    batch = space.put(["k"], [b"v"], queue=queue)
    queue.close()
    assert batch.statuses == [OK]
    queue = pager.block_queue()
    space.put(["k"], [b"w"], queue=queue)
    pager.close()
    for use in queue.reap, queue.fileno, lambda: space.probe(["k"]), pager.flush:
        with pytest.raises(kvpager.ClosedError, match="pager"):
            use()
    queue.close()
    space.close()


def test_the_store_stays_with_a_pager_that_has_a_namespace_open(tmp_path):
    with Pager("8M", tmp_path) as first, Pager("8M", tmp_path) as second:
        with first.namespace("weights") as space:
            space.put(["k"], [b"v"])
            with pytest.raises(kvpager.StoreBusyError, match="close its namespaces"):
                second.namespace("weights")
        assert read(second.namespace("weights"), "k") == b"v"
