"""Reads the settings that a serving engine passes on, and opens the pager that they describe."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ._byte_order import marked_encoding
from .errors import InvalidArgumentError, StoreBusyError
from .pager import Pager, Size, parse_size

# A client holds no blocks, only what its batches need.
_CLIENT_RAM = "64M"
_BLANKS = " \t\r\n"
_TEXTS = ("disk", "daemon_password_file", "tenant", "weights")
_NEEDS = {"disk_size": "disk", "daemon_password_file": "daemon", "daemon_deadline": "daemon"}


@dataclass(frozen=True)
class Settings:
    ram: Size | None = None
    disk: str | None = None
    disk_size: Size | None = None
    daemon: str | bool | None = None
    # Engines log their settings, so these never hold the password itself.
    daemon_password_file: str | None = None
    daemon_deadline: float | None = None
    tenant: str = ""
    weights: str = ""

    @classmethod
    def parse(cls, config: object, source: str) -> "Settings":
        """`source` says in errors where the user wrote them."""
        try:
            if not isinstance(config, Mapping):
                raise InvalidArgumentError(f"expected an object, not {config!r}")
            given = {name: x for name, x in config.items() if x is not None}
            if given.get("daemon") is False:
                del given["daemon"]
            for name in given:
                _check(name, given)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{source}: {error}") from None
        return cls(**given)

    def open_pager(self, rank_name: str, default_ram: Size, nr_shares: int = 1) -> Pager:
        """One rank's, with an even share of the sizes.

        A store opens in one process only, so each rank has a folder of its own.
        """
        if self.daemon is not None:
            return Pager(
                _CLIENT_RAM,
                daemon=self.daemon,
                daemon_password=_read_password(self.daemon_password_file),
                daemon_deadline=self.daemon_deadline,
            )
        ram = parse_size(default_ram if self.ram is None else self.ram) // nr_shares
        if self.disk is None:
            return Pager(ram)
        folder = os.path.join(self.disk, rank_name)
        size = None if self.disk_size is None else parse_size(self.disk_size) // nr_shares
        pager = Pager(ram, folder, store_size=size)
        try:
            pager._store.open()
        except StoreBusyError:
            pager.close()
            raise StoreBusyError(
                f"another process has the store in {folder} open: give each engine a disk "
                'folder of its own, or let them share a kvpagerd with {"daemon": true}'
            ) from None
        return pager


def _check(name: str, given: Mapping[str, Any]) -> None:
    known, value = [field.name for field in fields(Settings)], given[name]
    if name not in known:
        choices = " or ".join(difflib.get_close_matches(name, known, 1) or known)
        raise InvalidArgumentError(f'unknown setting "{name}"; did you mean {choices}?')
    if name in _TEXTS and not (isinstance(value, str) and value):
        raise InvalidArgumentError(f"{name} must be text that is not empty, not {value!r}")
    if name in _NEEDS and _NEEDS[name] not in given:
        raise InvalidArgumentError(f"{name} needs {_NEEDS[name]}")
    if name in ("ram", "disk") and "daemon" in given:
        raise InvalidArgumentError(
            f"with a daemon, {name} is the daemon's to set: kvpagerd --{name}"
        )
    if name in ("ram", "disk_size"):
        try:
            parse_size(value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None


def _read_password(path: str | None) -> str | None:
    """By the rules by which kvpagerd reads the same file."""
    if path is None:
        return None
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
        text = data.decode(marked_encoding(data) or "utf-8").removeprefix("\ufeff")
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"kvpager cannot read daemon_password_file: {error}") from None
    password, _, rest = text.replace("\r", "\n").partition("\n")
    if not text.strip(_BLANKS):
        fault = "is empty"
    elif rest.strip(_BLANKS):
        fault = "has more than one line"
    elif password != password.strip(_BLANKS):
        fault = "has a blank before or after the password; remove it"
    else:
        return password
    raise InvalidArgumentError(f"daemon_password_file {path} {fault}")
