"""What the tests ask of a GPU, answered by a real one. stand_in.py answers it without."""

import contextlib
import warnings
from pathlib import Path

import torch

import kvpager

CUDA = torch.device("cuda", 0)
_PACKAGE = Path(kvpager.__file__).parent
# Long enough for work on a wrong stream to run too early.
_DELAY_CYCLES = 20_000_000


def note_wait(log, filename):
    """Waits in the code of transformers or of a test are not ours to avoid."""
    if _PACKAGE in Path(filename).parents:
        log.append(Path(filename).name)


class RealGpu:
    @contextlib.contextmanager
    def waits(self):
        """A list that gains the name of our module each time that it makes torch wait."""
        log = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", message=".*synchronizing CUDA operation")
            warnings.showwarning = lambda _text, _kind, filename, *_: note_wait(log, filename)
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield log
            finally:
                torch.cuda.set_sync_debug_mode("default")

    @contextlib.contextmanager
    def other_stream(self):
        """Makes a new stream current, in order with the work before and after."""
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_DELAY_CYCLES)
            yield
        torch.cuda.synchronize()
