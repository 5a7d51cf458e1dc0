import pytest

from support import tiny_model


@pytest.fixture
def llama():
    return tiny_model("llama")


@pytest.fixture(params=["llama", "mistral", "gpt2"])
def model(request):
    """Rotary, sliding and learned positions."""
    return tiny_model(request.param)
