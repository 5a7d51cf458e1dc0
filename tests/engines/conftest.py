import pytest
import torch

from kvpager.cli.main import main
from support import tiny_model


@pytest.fixture
def llama():
    return tiny_model("llama")


@pytest.fixture(params=["llama", "mistral", "gpt2"])
def model(request):
    """Rotary, sliding and learned positions."""
    return tiny_model(request.param)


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
