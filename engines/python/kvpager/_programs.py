"""The entry points that run the C programs inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    """Replaces this process, so that signals and the exit status are the program's own."""
    path = Path(__file__).with_name("bin") / name
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(path, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{name}: cannot run {path}: {error.strerror}")


def kvpager() -> NoReturn:
    _become("kvpager")


def kvpagerd() -> NoReturn:
    _become("kvpagerd")
