"""Finds a place for swap when the user names none."""

import os
import re
from pathlib import Path

from ..errors import InvalidArgumentError


def _is_in_ram(folder: Path) -> bool:
    try:
        lines = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return False
    kinds = {}
    for line in lines:
        _, point, kind, *_ = line.split(" ")
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    folder = folder.resolve()
    kind = next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
    return kind in ("tmpfs", "ramfs")


def default_swap_folder() -> Path:
    """A writable folder on a real disk. Swap in it has no name and vanishes with the process."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in Path(caches, "kvpager", "swap"), Path("/var/tmp"):
        if _is_in_ram(folder):
            continue
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(folder, os.W_OK | os.X_OK):
            return folder
    raise InvalidArgumentError("found no writable folder on a disk for swap; name one with --disk")
