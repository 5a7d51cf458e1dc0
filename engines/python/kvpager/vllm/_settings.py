"""Reads `kv_connector_extra_config`, and opens the pager that it describes."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._password import read_password
from ..errors import InvalidArgumentError, StoreBusyError
from ..pager import Pager, Size, parse_size

_DEFAULT_RAM = "4G"
# A client holds no blocks, only what its batches need.
_CLIENT_RAM = "64M"
_TEXTS = ("disk", "daemon_password_file", "tenant", "weights")
_NEEDS = {"disk_size": "disk", "daemon_password_file": "daemon", "daemon_deadline": "daemon"}


@dataclass(frozen=True)
class Settings:
    """Sizes are an engine's, and its ranks share them evenly."""

    ram: Size | None = None
    disk: str | None = None
    disk_size: Size | None = None
    daemon: str | bool | None = None
    daemon_password_file: str | None = None
    daemon_deadline: float | None = None
    tenant: str = ""
    weights: str = ""

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        given = {name: x for name, x in extra_config.items() if x is not None}
        if given.get("daemon") is False:
            del given["daemon"]
        for name, value in given.items():
            if name not in known:
                choices = difflib.get_close_matches(name, known, 1) or known
                raise _bad(f'unknown setting "{name}"; did you mean {" or ".join(choices)}?')
            if name in _TEXTS and not (isinstance(value, str) and value):
                raise _bad(f"{name} must be text that is not empty, not {value!r}")
            if name in _NEEDS and _NEEDS[name] not in given:
                raise _bad(f"{name} needs {_NEEDS[name]}")
            if name in ("ram", "disk") and "daemon" in given:
                raise _bad(f"with a daemon, {name} is the daemon's to set: kvpagerd --{name}")
            if name in ("ram", "disk_size"):
                try:
                    parse_size(value)
                except InvalidArgumentError as error:
                    raise _bad(f"{name}: {error}") from None
        return cls(**given)

    def open_pager(self, nr_ranks: int, folder_index: int) -> Pager:
        """One rank's. A store opens in one process only, so each has a folder of its own."""
        if self.daemon is not None:
            return Pager(
                _CLIENT_RAM,
                daemon=self.daemon,
                daemon_password=read_password(self.daemon_password_file),
                daemon_deadline=self.daemon_deadline,
            )
        ram = parse_size(_DEFAULT_RAM if self.ram is None else self.ram) // nr_ranks
        if self.disk is None:
            return Pager(ram)
        folder = os.path.join(self.disk, f"rank-{folder_index}")
        size = None if self.disk_size is None else parse_size(self.disk_size) // nr_ranks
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


def _bad(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"kvpager's kv_connector_extra_config: {message}")
