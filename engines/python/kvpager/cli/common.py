"""Argument types, messages and model loading that the commands share."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidArgumentError, PagerError
from ..pager import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def note(message: object) -> None:
    print(f"kvpager: {message}", file=sys.stderr, flush=True)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except PagerError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def format_size(nr_bytes: float) -> str:
    for unit in "B", "KiB", "MiB":
        if nr_bytes < 1024:
            return f"{nr_bytes:.1f} {unit}"
        nr_bytes /= 1024
    return f"{nr_bytes:.1f} GiB"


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
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InvalidArgumentError(f"cannot load {what} {name}: {cause}") from error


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
