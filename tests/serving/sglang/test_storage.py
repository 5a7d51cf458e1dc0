"""The backend as SGLang's factory makes it, on SGLang's host pools."""

import contextlib
import hashlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
)
from sglang.srt.mem_cache.storage import StorageBackendFactory

import kvpager
from pools import PAGE_TOKENS, POOL_PAGES, content, extra_config, host_pool, indices

KEYS = [hashlib.sha256(bytes([i])).hexdigest() for i in range(128)]
SOURCES, TARGETS = [5, 0, 9, 2], [7, 8, 1, 30]
RANKS = {"tp_rank": 0, "tp_size": 2, "pp_rank": 0, "pp_size": 2, "attn_cp_rank": 0}


class Rank:
    """Uses the backend as the controller does, through either interface."""

    def __init__(self, extra, pool, **fields):
        self.pool, self.zero_copy = pool, extra["interface_v1"]
        defaults = RANKS | {"attn_cp_size": 2, "is_mla_model": False, "model_name": "model"}
        config = HiCacheStorageConfig(
            enable_storage_metrics=False,
            is_page_first_layout=pool.layout == "page_first",
            extra_config=extra,
            **defaults | fields,
        )
        self.backend = StorageBackendFactory.create_backend("dynamic", config, pool)
        try:
            self.backend.register_mem_pool_host(pool)
        except BaseException:
            self.backend.close()
            raise
        self.backend.register_mem_host_pool_v2(pool, PoolName.KV)
        self.backend.on_host_pools_registered()

    def write(self, pages=SOURCES):
        keys = KEYS[: len(pages)]
        if self.zero_copy:
            return all(self.backend.batch_set_v1(keys, indices(pages)))
        return self.backend.batch_set(
            keys, [self.pool.get_data_page(x * PAGE_TOKENS) for x in pages]
        )

    def read(self, pages=TARGETS):
        keys = KEYS[: len(pages)]
        if self.zero_copy:
            return self.backend.batch_get_v1(keys, indices(pages), HiCacheStorageExtraInfo())
        found = self.backend.batch_get(keys, [self.pool.get_dummy_flat_data_page() for _ in keys])
        for page, data in zip(pages, found, strict=True):
            if data is not None:
                self.pool.set_from_flat_data_page(page * PAGE_TOKENS, data)
        return [data is not None for data in found]

    def count(self):
        return self.backend.batch_exists(KEYS)


@pytest.fixture
def rank():
    with contextlib.ExitStack() as ranks:
        seeds = iter(range(100))

        def start(extra, pool=None, **fields):
            started = Rank(extra, host_pool(seed=next(seeds), **pool or {}), **fields)
            ranks.callback(started.backend.close)
            return started

        yield start


@pytest.fixture(params=[True, False], ids=["zero-copy", "flat"])
def zero_copy(request):
    return request.param


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("mha", x) for x in ("layer_first", "page_first", "page_first_direct", "page_head")]
    + [("mla", x) for x in ("layer_first", "page_first", "page_first_direct")],
)
def test_pages_outlive_a_restart_and_land_nowhere_else(rank, tmp_path, zero_copy, kind, layout):
    extra = extra_config(zero_copy, ram="64M", disk=str(tmp_path), disk_size="64M")
    first = rank(extra, {"kind": kind, "layout": layout})
    assert isinstance(first.backend, HiCacheStorage)
    assert (first.count(), first.read()) == (0, [False] * 4)
    assert first.write()
    first.backend.close()

    second = rank(extra, {"kind": kind, "layout": layout})
    expected = content(second.pool, range(POOL_PAGES))
    for target, page in zip(TARGETS, content(first.pool, SOURCES), strict=True):
        expected[target] = page
    assert (second.count(), second.read()) == (4, [True] * 4)
    assert content(second.pool, range(POOL_PAGES)) == expected


def test_a_damaged_page_is_a_miss(rank, tmp_path, zero_copy):
    extra = extra_config(zero_copy, ram="64M", disk=str(tmp_path), disk_size="64M")
    first = rank(extra)
    assert first.write()
    first.backend.close()
    with next(tmp_path.glob("*/kvpager.store")).open("r+b") as store:
        store.seek(store.read().index(content(first.pool, SOURCES)[2][:64]))
        store.write(bytes(8))
    second = rank(extra)
    assert second.read()[:3] == [True, True, False]
    assert content(second.pool, TARGETS[:2]) == content(first.pool, SOURCES[:2])
    assert second.count() == 2


def test_engines_share_a_daemon_and_outlive_it(rank, daemon, zero_copy):
    first, second = (rank(extra_config(zero_copy, daemon=str(daemon.socket))) for _ in "12")
    assert first.write(range(128))
    assert (second.count(), second.read(range(128, 256))) == (128, [True] * 128)
    assert content(second.pool, range(128, 256)) == content(first.pool, range(128))
    daemon.stop(signal.SIGKILL)
    assert (second.count(), second.read(), second.write()) == (0, [False] * 4, False)
    assert rank(extra_config(zero_copy, daemon=str(daemon.socket))).count() == 0


@pytest.mark.parametrize(
    ("settings", "pool", "fields"),
    [
        ({"weights": "another"}, {}, {}),
        ({"tenant": "another"}, {}, {}),
        ({"zero_copy": False}, {}, {}),
        ({}, {"dtype": torch.float16}, {}),
        ({}, {"layout": "page_first_direct"}, {}),
        ({}, {"heads": 4}, {}),
        ({}, {}, {"model_name": "model-dtype_float8_e5m2"}),
        ({}, {}, {"tp_rank": 1}),
        ({}, {}, {"tp_size": 4}),
        ({}, {}, {"pp_rank": 1}),
        ({}, {}, {"attn_cp_rank": 1}),
    ],
    ids=lambda x: next(iter(x), ""),
)
def test_pages_of_one_size_are_kept_apart(rank, daemon, settings, pool, fields):
    assert rank(extra_config(daemon=str(daemon.socket))).write()
    assert rank(extra_config(daemon=str(daemon.socket)), dp_rank=1).count() == 4
    other = rank(extra_config(daemon=str(daemon.socket), **settings), pool, **fields)
    assert (other.count(), other.read()) == (0, [False] * 4)


def test_ranks_with_equal_pages_share_them_only_in_a_daemon(rank, daemon, tmp_path):
    def start(**settings):
        extra = extra_config(**settings)
        return [rank(extra, {"kind": "mla"}, is_mla_model=True, tp_rank=i) for i in (0, 1)]

    writer, reader = start(daemon=str(daemon.socket))
    assert writer.write()
    assert (reader.backend.requires_rank_local_backup, reader.count()) == (False, 4)
    writer, reader = start(ram="64M", disk=str(tmp_path), disk_size="64M")
    assert writer.write()
    assert (reader.backend.requires_rank_local_backup, reader.count()) == (True, 0)


def test_lookups_reads_and_writes_run_at_once(rank):
    served = rank(extra_config(ram="64M"))
    expected = content(served.pool, range(128))

    with ThreadPoolExecutor(1) as threads:
        writer = threads.submit(lambda: all(served.write(range(x)) for x in range(1, 129)))
        is_last = False
        while not is_last:
            is_last = writer.done()
            if count := served.count():
                assert all(served.read(range(128, 128 + count)))
                assert content(served.pool, range(128, 128 + count)) == expected[:count]
    assert (writer.result(), count) == (True, 128)


def test_single_pages_and_clearing(rank):
    backend = rank(extra_config(False, ram="64M")).backend
    page = torch.arange(100.0)
    assert backend.set(KEYS[0], page)
    assert backend.exists(KEYS[0])
    assert torch.equal(backend.get(KEYS[0], torch.zeros(100)), page)
    assert [backend.get(KEYS[0], torch.zeros(x)) for x in (99, 101)] == [None, None]
    backend.clear()
    assert not backend.exists(KEYS[0])


def test_bad_calls_fail_their_pages_and_are_logged_once(rank, caplog):
    served = rank(extra_config(ram="64M"))
    backend, before = served.backend, content(served.pool, range(POOL_PAGES))
    assert served.write()
    for bad in indices([1, 2]), indices([1]) + 1, indices([-1]), indices([10**6]), None:
        assert backend.batch_get_v1(KEYS[:1], bad) == [False]
        assert backend.batch_set_v1(KEYS[4:5], bad) == [False]
    assert backend.batch_get(KEYS[:1], [served.pool.get_dummy_flat_data_page()]) == [None]
    assert not backend.set(KEYS[4], None)
    assert backend.batch_get_v1([], torch.empty(0)) == []
    assert content(served.pool, range(POOL_PAGES)) == before
    assert caplog.text.count("could not read HiCache pages: InvalidArgumentError") == 1
    backend.close()
    assert (served.count(), served.read(), served.write()) == (0, [False] * 4, False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": None}, "weights is required"),
        ({"weights": ""}, "weights must be text that is not empty"),
        ({"dsk": "kv"}, 'unknown setting "dsk"; did you mean disk'),
        ({"disk": 5}, "disk must be text"),
        ({"ram": "plenty"}, "plenty"),
        ({"disk_size": "1G"}, "disk_size needs disk"),
        ({"daemon": "socket", "ram": "1G"}, "the daemon's to set"),
        ({"daemon": "socket", "daemon_password_file": "absent"}, "cannot read .*absent"),
    ],
)
def test_bad_settings_fail_the_start(rank, settings, cause):
    with pytest.raises(kvpager.InvalidArgumentError, match=cause):
        rank(extra_config(**settings))


def test_what_cannot_be_served_fails_the_start(rank, tmp_path):
    extra = extra_config(ram="64M", disk=str(tmp_path), disk_size="64M")
    with pytest.raises(kvpager.UnsupportedError, match="unified keys"):
        rank(extra, unified_suffixes=["0"])
    served = rank(extra)
    with pytest.raises(kvpager.UnsupportedError, match='"mamba" pool'):
        served.backend.register_mem_host_pool_v2(served.pool, PoolName.MAMBA)
    with pytest.raises(kvpager.StoreBusyError):
        rank(extra)
