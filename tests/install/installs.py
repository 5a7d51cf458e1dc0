"""What every kind of install is asked to do, away from the checkout."""

import json
import os
import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEADER = (ROOT / "pager/kvpager.h").read_text()
VERSION = re.search(r'#define KVP_VERSION "(.+)"', HEADER)[1]
BUILD = os.environ.get("KVPAGER_BUILD_DIR", "build")
# These would lead back to the checkout, or to an enclosing make.
HIDDEN = ("MAKE", "MFLAGS", "PYTHONPATH", "KVPAGER_LIBRARY", "KVPAGER_BUILD_DIR", "LD_LIBRARY_PATH")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN)}


def run(*command, cwd="/", **variables):
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=ENVIRONMENT | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_paging(programs, folder):
    flags = ["--ram", "8M", "--disk", "swap", "--sequences", 2, "--context", 1024, "--seconds", 1]
    report = json.loads(run(programs / "kvpager", "load", "--json", *flags, cwd=folder))
    assert report["verified"] > 0
    assert report["mismatches"] == 0
    assert report["pages_spilled"] > 0
    assert report["logical_peak_bytes"] > 2 * report["resident_peak_bytes"]


@contextmanager
def daemon(programs):
    """Yields its socket. The signal goes to the process that was started, wrapper or not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = Path(folder, "socket")
        command = [programs / "kvpagerd", "--socket", socket, "--ram", "64M"]
        with subprocess.Popen(
            command, cwd=folder, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                assert "kvpagerd: ready\n" in process.stderr
                yield socket
            finally:
                process.send_signal(signal.SIGTERM)
                log = process.stderr.read()
        assert process.returncode == 0, log
        assert not socket.exists()
