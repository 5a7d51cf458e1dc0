"""Engines log their settings, so those name a file that has the daemon's password."""

import os

from .errors import InvalidArgumentError


def read_password(path: str | None) -> str | None:
    if path is None:
        return None
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.readline().rstrip("\n")
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"kvpager cannot read daemon_password_file: {error}") from None
