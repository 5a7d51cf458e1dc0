"""LMCache's own clients store and load through kvpagerd's RESP port."""

import contextlib
import os
import re
import signal

import pytest

from clients import Client, chunks
from daemons import Daemon, wait_until


class Setup(contextlib.ExitStack):
    """A daemon, and a new client for each request."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.password = kind, ""

    def serve(self, *flags):
        program = os.environ["KVP_TEST_DAEMON"]
        self.daemon = self.enter_context(Daemon(program, "--resp", "127.0.0.1:0", *flags)).start()

    def client(self):
        def ports():
            return re.findall(r"127\.0\.0\.1:(\d+)", self.daemon.log.read_text())

        wait_until(ports, "kvpagerd to log its port")
        return Client(self.kind, int(ports()[-1]), self.password)

    def store(self, count, prompt=0):
        with self.client() as client:
            client.store(count, prompt)

    def load(self, count, prompt=0):
        with self.client() as client:
            return client.load(count, prompt)

    @contextlib.contextmanager
    def stopped(self):
        self.daemon.stop()
        yield
        self.daemon.log.unlink()
        self.daemon.start()


@pytest.fixture(params=["resp", "redis"])
def setup(request):
    with Setup(request.param) as setup:
        yield setup


def test_a_new_client_loads_from_ram_and_after_a_restart_from_disk(setup):
    setup.serve()
    assert setup.load(12) == 0
    setup.store(12)
    assert (setup.load(16), setup.load(12, prompt=1)) == (12, 0)
    with setup.stopped():
        pass
    assert setup.load(12) == 12


def test_more_than_the_daemons_ram_comes_back(setup):
    setup.serve("--ram", "16M")
    setup.store(20)
    assert setup.load(20) == 20


def test_a_full_cache_keeps_serving_what_is_new(setup):
    setup.serve("--ram", "16M", "--disk-size", "32M", "--replacement", "lru")
    for prompt in range(5):
        setup.store(12, prompt)
    assert (setup.load(12, 0), setup.load(12, 4)) == (0, 12)


def test_a_password_chooses_the_tenant(setup, tmp_path):
    settings = tmp_path / "kvpagerd.ini"
    settings.write_text("[tenant a]\npassword = first\n[tenant b]\npassword = second\n")
    settings.chmod(0o600)
    setup.serve("--config", settings)
    setup.password = "first"
    setup.store(2)
    assert setup.load(2) == 2
    setup.password = "second"
    assert setup.load(2) == 0


def test_a_damaged_chunk_ends_the_prefix(setup):
    setup.serve()
    setup.store(4)
    with setup.stopped(), next(setup.daemon.disk.rglob("kvpager.store")).open("r+b") as store:
        store.seek(store.read().index(chunks(4)[2][:64]))
        store.write(bytes(8))
    assert setup.load(4) == 2


def test_a_dead_daemon_is_a_miss(setup):
    setup.serve()
    setup.store(2)
    with setup.client() as client:
        setup.daemon.stop(signal.SIGKILL)
        assert client.load(2) == 0
