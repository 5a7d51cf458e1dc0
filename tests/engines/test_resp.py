"""kvpagerd's RESP port, through redis-py as it is."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio

import kvpager
from daemons import DIE_WITH_PARENT, wait_until


def connect(daemon, **options):
    return redis.Redis(unix_socket_path=str(daemon.resp), **options)


@pytest.fixture(params=[2, 3], ids=["resp2", "resp3"])
def client(daemon, request):
    with connect(daemon, protocol=request.param, client_name="tests") as client:
        yield client


def test_commands_give_what_the_library_expects(client):
    key, value = b"\0\r\n\xff key", os.urandom(2 << 20)
    assert client.ping()
    assert client.client_getname() in ("tests", b"tests")
    assert client.set(key, value)
    assert client.set("brief", "", ex=1000)
    assert client.mget(key, "absent", "brief") == [value, None, b""]
    assert client.exists(key, "absent", "brief") == 2
    assert client.ttl(key) == -1
    assert 700 < client.ttl("brief") <= 1000
    assert client.delete(key, "absent") == 1
    assert client.get(key) is None
    assert client.info()["maxmemory"] == 64 << 20
    assert client.config_get("maxmemory") == {"maxmemory": str(64 << 20)}
    assert client.command()["mget"]["arity"] == -2
    assert client.save()


def test_an_error_leaves_the_connection_in_step(client):
    client.set("a", "old")
    connection = client.client_id()
    with pytest.raises(redis.ResponseError, match="longer than the limit of 16777216"):
        client.set("a", bytes((16 << 20) + 1))
    with pytest.raises(redis.ResponseError, match="unknown command 'HSET'"):
        client.hset("a", "b", "c")
    assert client.get("a") == b"old"
    assert client.client_id() == connection


@pytest.mark.parametrize("transaction", [False, True])
def test_a_pipeline_is_written_whole_before_it_is_read(client, transaction):
    values = [os.urandom(97 * index) for index in range(400)]
    pipeline = client.pipeline(transaction=transaction)
    for index, value in enumerate(values):
        pipeline.set(index % 5, value).get(index % 5)
    assert pipeline.execute() == [reply for value in values for reply in (True, value)]


def test_threads_and_tasks_share_pools(daemon):
    values = [os.urandom(50_000 + index) for index in range(64)]

    async def read_all():
        async with redis.asyncio.from_url(f"unix://{daemon.resp}") as client:
            return await asyncio.gather(*map(client.get, range(len(values))))

    with connect(daemon) as client, ThreadPoolExecutor(8) as threads:
        assert all(threads.map(client.set, range(len(values)), values))
    assert asyncio.run(read_all()) == values


def test_the_library_reconnects_to_what_was_saved(daemon):
    with connect(daemon) as client:
        client.mset({"kept": 1, "replaced": 1, "deleted": 1})
        client.save()
        client.set("replaced", 2)
        client.delete("deleted")
        client.save()
        daemon.stop(signal.SIGKILL)
        daemon.start()
        assert client.mget("kept", "replaced", "deleted") == [b"1", b"2", None]


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_url_logs_in_over_tcp(new_daemon, tmp_path, protocol):
    (config := tmp_path / "k.ini").write_text("[tenant a]\npassword=pa\n[tenant b]\npassword=pb\n")
    config.chmod(0o600)
    daemon = new_daemon("--config", config, "--resp", "127.0.0.1:0")
    wait_until(lambda: "ready" in daemon.log.read_text(), "kvpagerd to be ready")
    address = re.search(r"serving RESP on (\S+)", daemon.log.read_text())[1]

    def ask(login, *command):
        with redis.from_url(f"redis://{login}{address}/0", protocol=protocol) as client:
            return client.execute_command(*command)

    assert ask("a:pa@", "SET", "k", "v")
    assert ask(":pa@", "GET", "k") == b"v"
    assert ask("b:pb@", "GET", "k") is None
    for login in ("", ":wrong@", "a:pb@"):
        with pytest.raises(redis.AuthenticationError):
            ask(login, "GET", "k")


@contextlib.contextmanager
def redis_server(folder):
    command = ["redis-server", "--port", "0", "--unixsocket", "remote", "--logfile", "remote.log"]
    process = subprocess.Popen([*DIE_WITH_PARENT, *command, "--save", ""], cwd=folder)
    try:
        wait_until((folder / "remote").exists, "redis-server to listen")
        with redis.Redis(unix_socket_path=str(folder / "remote")) as server:
            yield server
    finally:
        process.kill()
        process.wait()


@pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is not installed")
def test_keys_stay_off_the_remote_tier(new_daemon, daemon):
    with redis_server(daemon.folder) as server:
        url = f"unix://{daemon.folder}/remote"
        linked = new_daemon("--remote", url, "--remote-timeout", "30s")
        with connect(linked) as client:
            assert client.set("a", os.urandom(100_000))
            assert client.save()
            assert client.mget("absent") == [None]
            assert client.delete("a") == 1
            assert client.flushall()
            assert client.save()
            assert not server.dbsize()
            assert not server.info()["keyspace_misses"]

            # A content-addressed block does go there.
            with kvpager.Pager(daemon=linked.socket) as pager, pager.namespace("w") as space:
                space.put(kvpager.chain_keys(range(16), 16), [bytes(4096)], chain=True)
                wait_until(server.dbsize, "the block to be written behind")
