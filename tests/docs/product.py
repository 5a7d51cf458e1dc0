"""What the product has, by its own account: make's targets, the commands' help and the source."""

import contextlib
import io
import os
import re
import subprocess
from functools import cache

from pages import ROOT

from kvpager.cli.main import main

PROGRAMS = ROOT / os.environ.get("KVPAGER_BUILD_DIR", "build") / "bin"
PYTHON_COMMAND = "python -m kvpager"
_LOAD_MODES = ("--needles", "--trace", "--daemon")
# What quotes the manual, or its mistakes, is no evidence for it.
_NOT_SOURCE = ("README.md", "docs/", "man/", "tests/docs/")


def _output(*command: object) -> str:
    words = [str(word) for word in command]
    environment = os.environ | {"MAKEFLAGS": "", "LC_ALL": "C"}
    return subprocess.run(words, cwd=ROOT, env=environment, capture_output=True, text=True).stdout


@cache
def make_targets() -> set[str]:
    database = _output("make", "--print-data-base", "--dry-run", "--no-builtin-rules", "clean")
    return set(re.findall(r"(?<!# Not a target:\n)^([\w/.-]+):(?!=)", database, re.MULTILINE))


@cache
def help_text(program: str, *words: str) -> str:
    """Empty if there is no such command."""
    if program != PYTHON_COMMAND:
        return _output(PROGRAMS / program, *words, "--help")
    with (
        contextlib.redirect_stdout(io.StringIO()) as text,
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    return text.getvalue()


def commands(program: str) -> list[str]:
    indent = "    " if program == PYTHON_COMMAND else "  "
    return re.findall(rf"^{indent}(\w+)(?:  |$)", help_text(program), re.MULTILINE)


def flags(program: str, *words: str) -> set[str]:
    return set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_text(program, *words), re.MULTILINE))


def load_mode(given: list[str]) -> list[str]:
    """The flag, if any, that chooses which options `kvpager load` takes."""
    return [mode for mode in _LOAD_MODES if mode in given][:1]


@cache
def all_flags() -> set[str]:
    helps = [("kvpagerd",), *(("kvpager", "load", mode) for mode in _LOAD_MODES)]
    helps += [(name, verb) for name in ("kvpager", PYTHON_COMMAND) for verb in commands(name)]
    return {flag for words in helps for flag in flags(*words)}


@cache
def source_words() -> set[str]:
    names = _output("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    paths = [ROOT / name for name in names if not name.startswith(_NOT_SOURCE)]
    texts = (path.read_text(errors="replace") for path in paths if path.is_file())
    return {word for text in texts for word in re.findall(r"\w+", text)}
