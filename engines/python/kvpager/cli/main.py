"""Picks a command, and turns its errors into a message and an exit status."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import InvalidArgumentError, PagerError, UnsupportedError
from . import bench, calibrate, evaluate, generate, plot
from .common import note

_FAILURE, _BAD_USAGE = 1, 2
_COMMANDS = {
    "generate": generate,
    "eval": evaluate,
    "plot": plot,
    "bench": bench,
    "calibrate": calibrate,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m kvpager", description="Run language models with a paged KV cache."
    )
    parser.add_argument("--version", action="version", version=f"kvpager {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("kvpager: %(message)s"))
    logging.getLogger("kvpager").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        args.run(args)
        sys.stdout.flush()
    except (InvalidArgumentError, UnsupportedError) as error:
        note(error)
        return _BAD_USAGE
    except ModuleNotFoundError as error:
        extra = "plot" if (error.name or "").startswith("matplotlib") else "transformers"
        note(f"{error}; install the `{extra}` extra, as in pip install '.[{extra}]'")
        return _FAILURE
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILURE
    except (PagerError, OSError, MemoryError) as error:
        note(str(error) or "out of memory")
        return _FAILURE
    except KeyboardInterrupt:
        note("interrupted")
        return 128 + signal.SIGINT
    return 0
