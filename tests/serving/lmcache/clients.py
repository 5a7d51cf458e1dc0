"""LMCache's storage, as its two modes set it up, with kvpagerd as its only lasting tier."""

import json
import multiprocessing
import random

import torch
from lmcache.inprocess.v1.cache_engine import LMCacheEngine
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.v1.distributed import api
from lmcache.v1.distributed.config import parse_args
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of

from daemons import PATIENCE_SECONDS, wait_until

LAYERS, CHUNK_TOKENS, WIDTH = 4, 256, 256
# [K or V][layer][token][channel]
CHUNK_SHAPE = torch.Size([2, LAYERS, CHUNK_TOKENS, WIDTH])
DTYPE, CHUNK_BYTES = torch.bfloat16, 1 << 20
POOL_GIB = 3 / 64


def chunks(count, prompt=0):
    generator = random.Random(prompt)
    return [generator.randbytes(CHUNK_BYTES) for _ in range(count)]


def _fill(memory, chunk):
    memoryview(memory.byte_array).cast("B")[:] = chunk


class Server:
    """What `lmcache server` makes of its flags."""

    def __init__(self, port, password=""):
        adapter = {"type": "resp", "host": "127.0.0.1", "port": port, "password": password}
        flags = ["--l1-size-gb", str(POOL_GIB), "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        config = parse_args([*flags, "--l2-adapter", json.dumps(adapter)])
        # Shared memory would outlive the process.
        config.l1_manager_config.memory_config.shm_name = ""
        self._storage = StorageManager(config)
        self._layout = api.MemoryLayoutDesc([CHUNK_SHAPE], [DTYPE])

    def store(self, data, prompt):
        keys = self._keys(len(data), prompt)
        objects = self._storage.reserve_write(keys, self._layout)
        for key, chunk in zip(keys, data, strict=True):
            _fill(objects[key], chunk)
        self._storage.finish_write(keys, l1_owners_of(objects))

    def load(self, count, prompt):
        keys = self._keys(count, prompt)
        task = api.PrefetchTaskSpec([api.GroupedObjectKeys(keys, 0, self._layout)])
        handle = self._storage.submit_prefetch_task(task)
        assert self._storage.wait_prefetch_status(handle, PATIENCE_SECONDS)
        result = self._storage.query_prefetch_status(handle)
        assert result.l1_hit_count == 0
        if not (found := keys[: result.l2_hit_count]):
            return []
        with self._storage.read_prefetched_results(found, result.l1_owners) as objects:
            data = [bytes(x.byte_array) for x in objects]
        self._storage.finish_read_prefetched(found, l1_owners=result.l1_owners)
        return data

    def has_sent(self, count, prompt):
        """Of a client that has stored nothing else."""
        return sum(self._storage.get_usage_bytes_by_cache_salt().values()) >= count * CHUNK_BYTES

    def _keys(self, count, prompt):
        return [api.ObjectKey(bytes([prompt, i]) * 16, "org/model", 0) for i in range(count)]


class _CpuConnector(MockGPUConnector):
    """In place of the copies from and to a GPU."""

    def batched_from_gpu(self, memory_objs, starts, ends, data):
        for memory, start in zip(memory_objs, starts, strict=True):
            _fill(memory, data[start // CHUNK_TOKENS])

    def batched_to_gpu(self, memory_objs, starts, ends, data):
        data.extend(bytes(memory.byte_array) for memory in memory_objs)


class InProcess:
    """The engine that LMCache puts into a serving engine's process."""

    def __init__(self, port, password=""):
        login = f":{password}@" if password else ""
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK_TOKENS,
            local_cpu=False,
            max_local_cpu_size=POOL_GIB,
            remote_url=f"redis://{login}127.0.0.1:{port}",
            remote_serde="naive",
        )
        shape = (LAYERS, 2, CHUNK_TOKENS, 1, WIDTH)
        metadata = LMCacheMetadata("org/model", 1, 1, 0, 0, DTYPE, shape, role="worker")
        tokens = ChunkedTokenDatabase(config, metadata)
        self._engine = LMCacheEngine(config, metadata, tokens, _CpuConnector(shape), None, None)
        self._engine.post_init()

    def store(self, data, prompt):
        self._engine.store(self._tokens(len(data), prompt), data=data)

    def load(self, count, prompt):
        tokens, data = self._tokens(count, prompt), []
        if nr_found := self._engine.lookup(tokens):
            retrieved = self._engine.retrieve(tokens[:nr_found], data=data)
            assert retrieved.sum() == len(data) * CHUNK_TOKENS
        return data

    def has_sent(self, count, prompt):
        return self._engine.lookup(self._tokens(count, prompt)) == count * CHUNK_TOKENS

    def _tokens(self, count, prompt):
        return list(range(prompt, prompt + count * CHUNK_TOKENS))


_client = None


def _start(kind, port, password):
    global _client
    _client = {"resp": Server, "redis": InProcess}[kind](port, password)


def _store(count, prompt):
    _client.store(chunks(count, prompt), prompt)
    wait_until(lambda: _client.has_sent(count, prompt), "LMCache to store")


def _load(count, prompt):
    data = _client.load(count, prompt)
    assert data == chunks(len(data), prompt), "LMCache has loaded wrong bytes"
    return len(data)


class Client:
    """In a process of its own, which is killed: an in-process engine deadlocks in `close()`."""

    def __init__(self, kind, port, password=""):
        self._process = multiprocessing.get_context("fork").Pool(1)
        self._call(_start, kind, port, password)

    def store(self, count, prompt=0):
        self._call(_store, count, prompt)

    def load(self, count, prompt=0, seconds=PATIENCE_SECONDS):
        """How many of the prompt's chunks came back. Their bytes are checked."""
        return self._call(_load, count, prompt, seconds=seconds)

    def _call(self, function, *arguments, seconds=2 * PATIENCE_SECONDS):
        return self._process.apply_async(function, arguments).get(seconds)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
