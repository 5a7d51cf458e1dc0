"""Prompt files read the same however they were saved, or the error says why not."""

import codecs
import gzip

import pytest

from kvpager import InvalidArgumentError
from kvpager.cli.text_file import read_text

TEXT = "A café’s “menu”:\n\n\t€5 – naïve"  # noqa: RUF001
RUSSIAN = "Обычный текст"


def read(tmp_path, data, encoding=None):
    (tmp_path / "prompt.txt").write_bytes(data)
    return read_text(str(tmp_path / "prompt.txt"), encoding)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"], ids=repr)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, (TEXT + "\n").replace("\n", newline).encode(encoding)) == TEXT


def test_only_blank_lines_at_the_end_are_dropped(tmp_path):
    assert read(tmp_path, b"\n one \n\ntwo \n  \n\t\x1a") == "\n one \n\ntwo "


def test_a_guess_is_announced_and_can_be_overruled(tmp_path, capsys):
    assert read(tmp_path, "łódź".encode("cp1250"), "cp1250") == "łódź"
    assert not capsys.readouterr().err
    read(tmp_path, TEXT.encode("cp1252"))
    assert "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8 + b" \r\n", "empty"),
        (b"%PDF-1.7", "PDF"),
        (gzip.compress(b"text", mtime=0), "gzip"),
        (b"one\0\0two", "NUL"),
        (RUSSIAN.encode("cp1251"), "line 1.*--encoding"),
        ("café\n".encode() + b"caf\xe9 au lait", "line 2.*0xe9"),
        (TEXT.encode("utf-16")[:-1], "utf-16"),
    ],
)
def test_what_is_not_text(tmp_path, data, cause):
    with pytest.raises(InvalidArgumentError, match=rf"prompt\.txt.*{cause}"):
        read(tmp_path, data)
