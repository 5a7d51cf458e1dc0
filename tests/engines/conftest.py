import contextlib
import ctypes
import gc
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpager
from daemons import Daemon
from gpus import RealGpu
from kvpager.cli.main import main
from stand_in import StandInGpu
from support import REAL_MODELS, tiny_model
from warm import WarmPython

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def pytest_collection_finish():
    # A tiny model's operations take less time than waking another thread does.
    torch.set_num_threads(1)
    # Or each large tensor would be mapped and faulted in anew.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    # Or each full garbage collection would walk all of torch and transformers.
    gc.freeze()


def pytest_unconfigure():
    # Extension modules report what is still frozen at the exit as leaked.
    gc.unfreeze()


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def warm_python():
    with contextlib.closing(WarmPython()) as python:
        yield python


@pytest.fixture(scope="session")
def real_tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODELS[0])


@pytest.fixture(scope="session")
def real_model():
    """All tests get the same object, so none may change it."""
    return AutoModelForCausalLM.from_pretrained(REAL_MODELS[0], dtype=torch.float32)


@pytest.fixture
def llama():
    return tiny_model("llama")


@pytest.fixture(params=["llama", "mistral", "gpt2"])
def model(request):
    """Rotary, sliding and learned positions."""
    return tiny_model(request.param)


@pytest.fixture
def pager():
    with kvpager.Pager("64M") as pager:
        yield pager


@pytest.fixture
def new_daemon():
    """Starts a kvpagerd with the flags that it is given. They all end with the test."""
    if not (program := os.environ.get("KVP_TEST_DAEMON")):
        pytest.skip("KVP_TEST_DAEMON names no kvpagerd; make test-engines sets it")
    with contextlib.ExitStack() as daemons:
        yield lambda *flags: daemons.enter_context(Daemon(program, *flags)).start()


@pytest.fixture
def daemon(new_daemon):
    return new_daemon()


@pytest.fixture
def emulated_plugin(monkeypatch):
    """Pagers with a device get the emulated one."""
    if not (path := os.environ.get("KVP_TEST_EMULATED_PLUGIN")):
        pytest.skip("KVP_TEST_EMULATED_PLUGIN names no emulated plug-in; make test-engines sets it")
    monkeypatch.setenv("KVPAGER_CUDA_PLUGIN", path)
    return path


@pytest.fixture
def stand_in(emulated_plugin, monkeypatch):
    with StandInGpu(emulated_plugin, monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=["emulated", "real"])
def gpu(request):
    """Tensors can be moved to cuda:0."""
    if request.param == "emulated":
        return request.getfixturevalue("stand_in")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    try:
        kvpager.Pager(device="cuda").close()
    except kvpager.DeviceMissingError as error:
        pytest.skip(str(error))
    return RealGpu()


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        nr_threads = torch.get_num_threads()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        torch.set_num_threads(nr_threads)
        return status, *capsys.readouterr()

    return run
