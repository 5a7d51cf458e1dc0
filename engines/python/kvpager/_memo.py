"""Remembers the cryptographic digests of tensors by a checksum of the same bytes.

They are kept in a file, or in a daemon as a value with the same text.
Its first line is the checksums' secret seed, and each further one an entry. Every line
ends in a hash of itself and the seed, so a damaged one is ignored.
"""

import contextlib
import hashlib
import os
import secrets
import tempfile
from typing import Protocol

from .blocks import Namespace
from .errors import PagerError
from .pager import Pager

FILE_NAME = "fingerprints"
_HEADER = "kvpager-fingerprints-1"
_MAX_ENTRIES = 256
_MAX_FILE_BYTES = 1 << 20
_MAX_VALUE_BYTES = 256 * _MAX_ENTRIES


class Shelf(Protocol):
    """Where a memo's text outlives the process. Both may raise OSError or PagerError."""

    def read(self) -> bytes: ...

    def write(self, text: bytes) -> None: ...


class FileShelf:
    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, os.path.join(folder, FILE_NAME)

    def read(self) -> bytes:
        # Not blocking, in case it is a pipe.
        with open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            # Whoever can write it can give one model another's name.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return b""
            return file.read(_MAX_FILE_BYTES) or b""

    def write(self, text: bytes) -> None:
        descriptor, temporary = tempfile.mkstemp(prefix=f".{FILE_NAME}-", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(text)
            os.replace(temporary, self._path)
        except BaseException:
            os.unlink(temporary)
            raise


class DaemonShelf:
    """Whoever can write it can write the tenant's prefixes too, so it is trusted as they are."""

    def __init__(self, pager: Pager, tenant: bytes | str) -> None:
        self._pager, self._tenant = pager, tenant

    def read(self) -> bytes:
        text = bytearray(_MAX_VALUE_BYTES)
        with self._open() as space:
            batch = space.get([FILE_NAME], [text])
        return bytes(text[: batch.sizes[0]]) if batch.nr_leading else b""

    def write(self, text: bytes) -> None:
        with self._open() as space:
            space.put([FILE_NAME], [text], hint="likely")

    def _open(self) -> Namespace:
        return self._pager.namespace(_HEADER, tenant=self._tenant)


def shelf_of(pager: Pager, tenant: bytes | str) -> Shelf | None:
    if pager.has_daemon:
        return DaemonShelf(pager, tenant)
    return None if pager._store.path is None else FileShelf(pager._store.path)


class Memo:
    """It shares its entries with `parent`, which therefore serves a new or unwritable shelf."""

    def __init__(self, shelf: Shelf | None, parent: "Memo | None" = None) -> None:
        self._shelf, self._parent = shelf, parent
        self.seed: int = parent.seed if parent else secrets.randbits(64)
        self._entries: dict[bytes, bytes] = {}
        if shelf:
            with contextlib.suppress(OSError, PagerError, ValueError):
                self._load(shelf.read().decode(errors="replace"))

    def get(self, checksum: bytes) -> bytes | None:
        digest = self._entries.get(checksum)
        if not digest and self._parent and (digest := self._parent.get(checksum)):
            self.put(checksum, digest)
        return digest

    def put(self, checksum: bytes, digest: bytes) -> None:
        """Of two threads' entries one may be lost, which costs only time."""
        entries = [*self._entries.items(), (checksum, digest)]
        self._entries = dict(entries[-_MAX_ENTRIES:])
        if self._parent:
            self._parent.put(checksum, digest)
        if self._shelf:
            with contextlib.suppress(OSError, PagerError):
                self._shelf.write(self._text().encode())

    def _load(self, text: str) -> None:
        first, *lines = text.splitlines()
        seed = int(first.partition(" ")[2].partition(" ")[0], 16)
        if first != _line(seed, _HEADER, f"{seed:016x}"):
            return
        self.seed = seed
        for line in lines:
            fields = line.split(" ")
            if len(fields) == 3 and line == _line(seed, *fields[:2]):
                self._entries[bytes.fromhex(fields[0])] = bytes.fromhex(fields[1])

    def _text(self) -> str:
        lines = [_line(self.seed, _HEADER, f"{self.seed:016x}")]
        lines += [_line(self.seed, x.hex(), digest.hex()) for x, digest in self._entries.items()]
        return "\n".join(lines) + "\n"


def _line(seed: int, *fields: str) -> str:
    text = " ".join(fields)
    return f"{text} {hashlib.sha256(f'{seed} {text}'.encode()).hexdigest()[:32]}"
