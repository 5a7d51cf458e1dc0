"""The scripts that prepare an engine's environment, with a Python that downloads nothing."""

import subprocess
from pathlib import Path

from installs import ROOT

PYTHON = """#!/bin/sh
case "$1 $2" in
-c*) dirname "$0" ;;
"-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin" ;;
"-m pip")
	while [ "$1" != --dest ]; do shift; done
	tar -czf "$2/llama_cpp_python-${3#*==}.tar.gz" -C "$2" bin ;;
esac
"""


def test_a_stale_source_is_replaced(tmp_path: Path) -> None:
    python, folder = tmp_path / "venv/bin/python", tmp_path / "llama-source"
    python.parent.mkdir(parents=True)
    python.write_text(PYTHON)
    python.chmod(0o755)
    command = ROOT / "scripts/llama-source", folder, tmp_path / "venv"
    subprocess.run(command, check=True)
    (folder / "source/old").touch()
    subprocess.run(command, check=True)
    assert (folder / "source/old").exists()

    (folder / "engine.stamp").write_text("of another script")
    subprocess.run(command, check=True)
    assert (folder / "source/python").exists()
    assert not (folder / "source/old").exists()
