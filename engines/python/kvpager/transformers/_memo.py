"""Remembers the cryptographic digests of tensors by a checksum of the same bytes.

The file's first line is the checksums' secret seed, and each further one an entry. Every line
ends in a hash of itself and the seed, so a damaged one is ignored.
"""

import contextlib
import hashlib
import os
import secrets
import tempfile

FILE_NAME = "fingerprints"
_HEADER = "kvpager-fingerprints-1"
_MAX_ENTRIES = 256
_MAX_FILE_BYTES = 1 << 20


class Memo:
    """It shares its entries with `parent`, which therefore serves a new or unwritable folder."""

    def __init__(self, folder: str | None, parent: "Memo | None" = None) -> None:
        self._folder, self._parent = folder, parent
        self.seed: int = parent.seed if parent else secrets.randbits(64)
        self._entries: dict[bytes, bytes] = {}
        if folder is not None:
            with contextlib.suppress(OSError, ValueError):
                self._load(os.path.join(folder, FILE_NAME))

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
        if self._folder is not None:
            with contextlib.suppress(OSError):
                self._save(self._folder)

    def _load(self, path: str) -> None:
        # Not blocking, in case it is a pipe.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            # Whoever can write it can give one model another's name.
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return
            text = (file.read(_MAX_FILE_BYTES) or b"").decode(errors="replace")
        first, *lines = text.splitlines()
        seed = int(first.partition(" ")[2].partition(" ")[0], 16)
        if first != _line(seed, _HEADER, f"{seed:016x}"):
            return
        self.seed = seed
        for line in lines:
            fields = line.split(" ")
            if len(fields) == 3 and line == _line(seed, *fields[:2]):
                self._entries[bytes.fromhex(fields[0])] = bytes.fromhex(fields[1])

    def _save(self, folder: str) -> None:
        lines = [_line(self.seed, _HEADER, f"{self.seed:016x}")]
        lines += [_line(self.seed, x.hex(), digest.hex()) for x, digest in self._entries.items()]
        descriptor, temporary = tempfile.mkstemp(prefix=f".{FILE_NAME}-", dir=folder)
        try:
            with open(descriptor, "w", encoding="ascii") as file:
                file.write("\n".join(lines) + "\n")
            os.replace(temporary, os.path.join(folder, FILE_NAME))
        except BaseException:
            os.unlink(temporary)
            raise


def _line(seed: int, *fields: str) -> str:
    text = " ".join(fields)
    return f"{text} {hashlib.sha256(f'{seed} {text}'.encode()).hexdigest()[:32]}"
