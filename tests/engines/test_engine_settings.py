"""The password file that a serving engine's settings name."""

import pytest

from kvpager import InvalidArgumentError
from kvpager._engine_settings import Settings


@pytest.fixture
def attach(tmp_path):
    def open_pager(socket, content):
        (tmp_path / "password").write_bytes(content)
        given = {"daemon": str(socket), "daemon_password_file": f"{tmp_path}/password"}
        return Settings.parse(given | {"daemon_deadline": 60}, "").open_pager("", "64M")

    return open_pager


def test_any_editors_file_chooses_the_tenant(attach, new_daemon, tmp_path):
    (tmp_path / "k.ini").write_text('[tenant chat]\npassword = "correct horse"\n')
    daemon = new_daemon("--config", tmp_path / "k.ini")
    with attach(daemon.socket, b"correct horse") as pager:
        assert pager.namespace("x").put(["key"], [b"value"]).nr_leading == 1
    for encoding in "utf-8-sig", "utf-16", "utf-32":
        with attach(daemon.socket, "correct horse\r\n\r\n".encode(encoding)) as pager:
            assert pager.namespace("x").probe(["key"]).nr_leading == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"one\ntwo\n", "more than one line"),
        (b"\nlate", "more than one line"),
        (b"padded \n", "a blank before or after"),
        (b"\tpadded", "a blank before or after"),
        (b"\xff", "cannot read"),
    ],
)
def test_a_doubtful_file_is_refused(attach, tmp_path, content, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        attach(tmp_path / "absent", content)
