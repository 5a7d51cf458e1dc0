"""Argument types, messages and model loading that the commands share."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidArgumentError, PagerError, first_line
from ..pager import parse_device, parse_size
from ..policy import PolicyTraits, policy_traits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSWORD_VARIABLE = "KVPAGER_PASSWORD"


def note(message: object) -> None:
    print(f"kvpager: {message}", file=sys.stderr, flush=True)


def daemon_password() -> str | None:
    """Not a flag, which other users could read."""
    return os.environ.get(PASSWORD_VARIABLE) or None


def size(text: str) -> int:
    try:
        return parse_size(text)
    except PagerError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def device(text: str) -> str:
    try:
        return parse_device(text)
    except PagerError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def count_or_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def format_size(nr_bytes: float) -> str:
    for unit in "B", "KiB", "MiB":
        if nr_bytes < 1024:
            return f"{nr_bytes:.1f} {unit}"
        nr_bytes /= 1024
    return f"{nr_bytes:.1f} GiB"


def fit_context(config: Any, nr_prompt: int, max_new_tokens: int, policy: str) -> int:
    """How many tokens to ask for. Learned positions end at the model's length; rotary ones fade."""
    limit: int | None = getattr(config, "max_position_embeddings", None)
    if not limit or nr_prompt + max_new_tokens - 1 <= limit:
        return max_new_tokens
    if getattr(config, "rope_parameters", None):
        if PolicyTraits.USES_ROPE not in policy_traits(policy):
            note(f"the model was trained on {limit} tokens, and its text may degrade beyond them")
        return max_new_tokens
    if nr_prompt > limit:
        raise InvalidArgumentError(
            f"the prompt has {nr_prompt} tokens, but the model takes at most {limit}"
        )
    note(f"the model takes {limit} tokens, which leaves room for {limit - nr_prompt + 1} new ones")
    return limit - nr_prompt + 1


@contextlib.contextmanager
def plain_memory_errors() -> Iterator[None]:
    """torch's error for a full GPU is no MemoryError, and would end in a traceback."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(first_line(error)) from error


@contextlib.contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    import transformers

    if name.startswith(("/", ".", "~")) and not os.path.isdir(os.path.expanduser(name)):
        raise InvalidArgumentError(f"cannot load {what} {name}: no such folder")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except MemoryError:
        raise
    # A bad name or checkpoint raises whatever the hub client or a file parser happens to.
    except Exception as error:
        raise InvalidArgumentError(f"cannot load {what} {name}: {first_line(error)}") from error


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with _loading("the model", name):
        return AutoConfig.from_pretrained(os.path.expanduser(name), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _loading("the tokenizer of", name):
        return AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)


def load_model(name: str, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM

    note(f"loading {name}")
    with _loading("the model", name):
        return AutoModelForCausalLM.from_pretrained(
            os.path.expanduser(name), dtype=dtype, trust_remote_code=False
        )
