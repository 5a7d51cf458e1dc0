"""Reads our part of `--hicache-storage-backend-extra-config`, and opens a rank's pager."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._password import read_password
from ..errors import InvalidArgumentError
from ..pager import Pager, Size

# A daemon's client holds no pages.
_CLIENT_RAM = "64M"
_DEFAULT_RAM = "1G"


@dataclass(frozen=True)
class Settings:
    weights: str = ""
    tenant: str = ""
    ram: Size | None = None
    disk: str | None = None
    disk_size: Size | None = None
    daemon: str | bool | None = None
    daemon_password_file: str | None = None
    daemon_deadline: float | None = None

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> "Settings":
        """Ours are under a key of their own, so that a misspelt one is not taken for SGLang's."""
        given, known = extra_config.get("kvpager", {}), [field.name for field in fields(cls)]
        if not isinstance(given, Mapping):
            raise _bad(f"they must be an object, not {given!r}")
        for name, value in given.items():
            if name not in known:
                raise _bad(f'"{name}" is unknown; choose from {", ".join(known)}')
            if name.endswith(("weights", "tenant", "disk", "file")) and not isinstance(value, str):
                raise _bad(f"{name} must be text, not {value!r}")
        settings = cls(**given)
        if not settings.weights:
            raise _bad("weights is required: a digest of the model's files, since SGLang has none")
        if settings.daemon and (settings.ram or settings.disk or settings.disk_size):
            raise _bad("with a daemon, ram, disk and disk_size are the daemon's to set")
        return settings

    def open_pager(self, rank_name: str) -> Pager:
        """A store opens in one process only, so each rank has a folder of its own."""
        ram = _DEFAULT_RAM if self.ram is None else self.ram
        return Pager(
            _CLIENT_RAM if self.daemon else ram,
            os.path.join(self.disk, rank_name) if self.disk else None,
            store_size=self.disk_size,
            daemon=self.daemon,
            daemon_password=read_password(self.daemon_password_file),
            daemon_deadline=self.daemon_deadline,
        )


def _bad(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(f'the "kvpager" settings of the storage backend: {message}')
