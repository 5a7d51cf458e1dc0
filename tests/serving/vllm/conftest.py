"""Run these with the Python of scripts/vllm-env, as `make test-vllm` does."""

import os
import tempfile
from pathlib import Path

import pytest

from servers import ENVIRONMENT

os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="module")
def folder():
    """Not pytest's own, whose paths are too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="kvp-vllm-") as path:
        yield Path(path)


@pytest.fixture(scope="session")
def assert_same():
    def check(completion, reference):
        """A few tokens can survive a wrong block, but their probabilities do not."""
        assert (completion.text, completion.token_ids) == (reference.text, reference.token_ids)
        assert completion.logprobs == pytest.approx(reference.logprobs, abs=2e-3)

    return check
