"""Starts Python programs in processes that have torch and transformers already.

Importing those takes ten seconds, so a server does it once, and forks for each program. It never
imports kvpager, and its children end as any interpreter does: exit handlers, live threads and all.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_PATIENCE_SECONDS = 300


class WarmPython:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen([sys.executable, __file__], text=True, **pipes)

    def close(self):
        self._server.communicate()

    def __call__(self, code, *arguments):
        """As `python -c`. The code can import the tests' modules."""
        with tempfile.TemporaryDirectory() as folder:
            argv, outputs = ["-c", *map(str, arguments)], [f"{folder}/out", f"{folder}/err"]
            print(json.dumps([code, argv, dict(os.environ), outputs]), file=self._server.stdin)
            self._server.stdin.flush()
            status = int(self._server.stdout.readline())
            return subprocess.CompletedProcess(
                argv, status, *(Path(x).read_text() for x in outputs)
            )


def _serve():
    """Returns only in a child, with its request."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    gc.freeze()
    for request in sys.stdin:
        if not (child := os.fork()):
            return json.loads(request)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _run(code, argv, environment, outputs):
    signal.alarm(_PATIENCE_SECONDS)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    exec(code, vars(sys.modules["__main__"]))


if __name__ == "__main__":
    _run(*_serve())
