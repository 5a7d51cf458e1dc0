"""Tells a text's encoding from its byte-order mark."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def marked_encoding(data: bytes) -> str | None:
    """Decoding as "utf-8" leaves the mark in the text."""
    return next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
