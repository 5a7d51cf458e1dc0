"""Puts a file of projections in place whole, and never over anything else."""

import os
import secrets
import tempfile
from pathlib import Path

from ..errors import InvalidArgumentError

FORMAT = "kvpager-projections"
# safetensors puts the metadata first.
_HEADER_BYTES = 1 << 16


def check(name: str) -> Path:
    """The path that `write` will take, if it can."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if name == "-" or name.endswith("/") or (path.exists() and not path.is_file()):
            raise InvalidArgumentError(f"cannot write {name}: it is not a regular file")
        if path.exists() and not _is_replaceable(path):
            raise InvalidArgumentError(
                f"{name} exists and holds no projections; remove it, or choose another name"
            )
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {name}: {error.strerror}") from None
    return path


def _is_replaceable(path: Path) -> bool:
    with path.open("r+b") as file:
        start = file.read(_HEADER_BYTES)
    return not start or (start[8:9] == b"{" and f'"{FORMAT}"'.encode() in start)


def write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".kvpager-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)
