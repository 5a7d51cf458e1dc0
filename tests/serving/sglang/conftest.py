import os

import pytest

from daemons import Daemon


@pytest.fixture
def daemon():
    with Daemon(os.environ["KVP_TEST_DAEMON"]) as daemon:
        yield daemon.start()
