"""A real kvpagerd for a test. conftest.py has the fixtures `daemon` and `new_daemon`."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PATIENCE_SECONDS = 60
# The server ends with the tests' process, however that ends.
DIE_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL") if shutil.which("setpriv") else ()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)


def _accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


class Daemon:
    """It has a native and a RESP socket, 64 MiB of RAM and a store, unless flags say otherwise."""

    def __init__(self, program, *flags):
        # pytest's own folders are too deep for a socket's address.
        self.folder = Path(tempfile.mkdtemp(prefix="kvpagerd-", dir="/tmp"))
        self.socket, self.resp = self.folder / "native", self.folder / "resp"
        self.disk, self.log = self.folder / "disk", self.folder / "log"
        self.process = None
        settings = {"--socket": self.socket, "--resp": self.resp, "--ram": "64M"}
        settings |= {"--disk": self.disk, "--disk-size": "64M"}
        if "--socket" in flags:
            self.socket = Path(flags[flags.index("--socket") + 1])
        defaults = [x for flag in settings if flag not in flags for x in (flag, settings[flag])]
        self._command = [*DIE_WITH_PARENT, program, *map(str, (*defaults, *flags))]

    def start(self):
        """Also after `stop`. Returns itself, once it is ready."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        wait_until(self._is_ready, "kvpagerd to listen")
        return self

    def send(self, number):
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        process, self.process = self.process, None
        try:
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            status = process.wait(PATIENCE_SECONDS)
        finally:
            process.kill()
        assert status == (0 if number == signal.SIGTERM else -number), self.log.read_text()

    def _is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        return _accepts(self.socket)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        try:
            if self.process:
                self.stop()
        finally:
            shutil.rmtree(self.folder)
