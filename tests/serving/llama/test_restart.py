"""A real model, in a new process each time, through the C example and through `Llama`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(os.environ["KVP_TEST_BUILD"]) / "bin" / "llama-generate"
PROGRAMS = {"c": [EXAMPLE], "python": [sys.executable, Path(__file__).with_name("complete.py")]}
# The answer is in the first block, so it comes from the cache.
STORY = "The lighthouse keeper is named Marta Olsen. " + "".join(
    f"On day {day} the sea was calm and a boat came in. " for day in range(1, 11)
)
PROMPT = STORY + "The lighthouse keeper is named"
# Two of 64 tokens, of which each has 23 KB.
CACHED_TOKENS, BLOCK_BYTES = 128, 64 * 23040


def run(program, model, option, place, prompt=PROMPT, **variables):
    """The count of skipped tokens, and the text."""
    # ggml's threads spin, which is slow on a busy machine.
    environment = os.environ | {"OMP_THREAD_LIMIT": "1"} | variables
    command = [*PROGRAMS[program], model, option, place, prompt]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"(\d+) of \d+ prompt tokens were cached", done.stderr)[1]), done.stdout


@pytest.fixture(scope="module")
def text(real):
    """What the engine writes without kvpager."""
    nr_cached, text = run("python", real, "--none", "")
    assert nr_cached == 0
    assert text.startswith(" Marta Olsen")
    return text


@pytest.fixture(params=PROGRAMS)
def program(request):
    return request.param


def damage_second_block(store):
    """Only the blocks fill whole stretches of a new store, and the second comes last."""
    with store.open("r+b") as file:
        content = file.read(64 << 20)
        stretches = [content[at : at + 65536] for at in range(0, len(content), 65536)]
        full = [index for index, x in enumerate(stretches) if x.count(0) < len(x) // 8]
        assert len(full) == pytest.approx(2 * BLOCK_BYTES / 65536, abs=3)
        file.seek(full[-4] * 65536)
        file.write(bytes(x ^ 0x40 for x in stretches[full[-4]][:64]))


def test_a_restart_skips_what_is_intact_in_the_store(program, real, text, tmp_path):
    assert run(program, real, "--disk", tmp_path) == (0, text)
    assert run(program, real, "--disk", tmp_path) == (CACHED_TOKENS, text)
    damage_second_block(tmp_path / "kvpager.store")
    assert run(program, real, "--disk", tmp_path) == (64, text)
    assert run(program, real, "--disk", tmp_path) == (CACHED_TOKENS, text)


def test_a_restart_skips_what_a_daemon_has_while_it_lives(program, real, text, daemon):
    assert run(program, real, "--daemon", daemon.socket) == (0, text)
    assert run(program, real, "--daemon", daemon.socket) == (CACHED_TOKENS, text)
    daemon.stop(signal.SIGKILL)
    assert run(program, real, "--daemon", daemon.socket) == (0, text)


def test_another_build_of_llama_cpp_starts_cold(tiny, tmp_path):
    source, library = tmp_path / "commit.c", tmp_path / "commit.so"
    source.write_text('const char *ggml_commit(void) { return "another"; }\n')
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    arguments = "c", tiny(), "--disk", tmp_path / "store", "x" * 100
    counts = [run(*arguments, LD_PRELOAD=str(x))[0] for x in ("", library, "", library)]
    assert counts == [0, 0, 64, 64]
