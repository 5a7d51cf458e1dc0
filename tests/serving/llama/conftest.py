import functools
import os

import pytest

import kvpager
from daemons import Daemon
from models import real_model, tiny_model


@pytest.fixture(scope="session")
def real():
    return real_model()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def build(kind="plain", **options):
        return tiny_model(tmp_path_factory.mktemp(kind) / "model.gguf", kind, **options)

    return build


@pytest.fixture
def pager():
    with kvpager.Pager("256M") as pager:
        yield pager


@pytest.fixture
def daemon():
    with Daemon(os.environ["KVP_TEST_DAEMON"]) as daemon:
        yield daemon.start()
