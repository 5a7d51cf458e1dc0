"""scripts/need-packages, on a system whose package manager only takes notes."""

import shutil
import subprocess
from pathlib import Path

from installs import ROOT

NOTE = 'echo "${0##*/} $*" >>"$CALLS"'


def need(folder: Path, *packages: str, **programs: str) -> tuple[int, str, list[str]]:
    """Its status, its messages and the notes. gcc and prometheus are installed already."""
    system = {
        "dpkg-query": "case $4 in gcc | prometheus) echo installed ;; esac",
        "id": "echo 0",
        "apt-get": NOTE,
        "systemctl": NOTE,
    }
    for name, script in (system | programs).items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    for name in "env", "grep":
        (folder / name).symlink_to(shutil.which(name))
    calls = folder / "calls"
    calls.touch()
    done = subprocess.run(
        [ROOT / "scripts/need-packages", *packages],
        env={"PATH": str(folder), "CALLS": str(calls)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr, calls.read_text().splitlines()


def test_what_is_installed_is_left_alone(tmp_path: Path) -> None:
    assert need(tmp_path, "gcc", "prometheus") == (0, "", [])


def test_only_a_service_that_it_brought_is_turned_off(tmp_path: Path) -> None:
    status, said, calls = need(tmp_path, "gcc", "check", "prometheus", "redis-server")
    assert status == 0
    assert calls[1].endswith("--no-install-recommends check redis-server")
    assert calls[2:] == ["systemctl disable --now --quiet redis-server"]
    assert "turning off the redis-server service" in said


def test_a_user_without_sudo_is_told_what_to_install(tmp_path: Path) -> None:
    status, said, calls = need(tmp_path, "gcc", "check", id="echo 1000")
    assert (status, calls) == (1, [])
    assert said.endswith("there is no sudo. Run: sudo apt-get install check\n")


def test_a_failed_install_stops_the_build(tmp_path: Path) -> None:
    status, said, calls = need(tmp_path, "redis-server", **{"apt-get": "exit 100"})
    assert (status, calls) == (1, [])
    assert "could not install" in said
