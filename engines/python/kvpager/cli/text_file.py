"""Reads plain text however an editor saved it."""

import re
import sys
from pathlib import Path

from .._byte_order import marked_encoding
from ..errors import InvalidArgumentError
from .common import note

_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"{\\rtf": "rich text (RTF)",
    b"\x1f\x8b": "compressed with gzip",
}


def read_text(path: str, encoding: str | None = None) -> str:
    """The text in a file, or on standard input for "-", with "\\n" between lines and none after."""
    name = "standard input" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}") from None
    for magic, kind in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InvalidArgumentError(f"{name} is {kind}; save it as plain text")
    text = _decode(name, data, encoding or _detect(name, data))
    text = re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\x1a\0")
    end = text.find("\n", len(text.rstrip()))
    text = text if end < 0 else text[:end]
    if "\0" in text:
        raise InvalidArgumentError(
            f"{name} holds NUL characters: it is not text, or it needs --encoding"
        )
    if not text.strip():
        raise InvalidArgumentError(f"{name} is empty")
    return text


def _decode(name: str, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise InvalidArgumentError(f"{encoding!r} is not a known text encoding") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise InvalidArgumentError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not valid {encoding}. "
            "Save the file as UTF-8, or name its encoding with --encoding"
        ) from None


def _detect(name: str, data: bytes) -> str:
    if encoding := marked_encoding(data):
        return encoding
    # Without a mark, UTF-16 shows as a zero beside most characters, always on the same side.
    body = data.rstrip(b"\0")
    even, odd = body[0::2].count(0), body[1::2].count(0)
    if max(even, odd) > len(body) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if _is_western(data):
        note(f"{name} is not UTF-8; reading it as Windows-1252 (--encoding names another)")
        return "cp1252"
    return "utf-8"


def _is_western(data: bytes) -> bool:
    """Whether the bytes above ASCII are lone accents and quotes, none of them valid UTF-8.

    Any bytes decode as Windows-1252. Other scripts give long runs of high bytes, and damaged
    UTF-8 still has some good characters; neither may be read this way.
    """
    if data.isascii() or b"\0" in data or not data.decode(errors="ignore").isascii():
        return False
    return not re.search(rb"[\x80-\xff]{4}", data)
