"""Take each barrier and wait out of the CUDA code in turn, and require that a test notices.

usage: mutate_cuda.py TESTS [PATTERN]

TESTS is the suites' program and KVPAGER_CUDA_PLUGIN the emulated plug-in, both built with
TSan. The cases tagged "races" first run unharmed, which also shows what each reaches.
With PATTERN, only the sites whose names match it are taken out.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

KERNEL_SITE = re.compile(r"^\s*(__syncthreads|__syncwarp|kvp_copy_wait)\b")
# Backend functions that wait on behalf of their callers, which tell the waits apart.
RELAYS = {
    "kvp_timeline_follow",
    "kvp_timeline_catch_up_locked",
    "kvp_gpu_wait",
    "kvp_gpu_wait_if_behind",
    "kvp_event_wait",
}
# Waits whose absence no test can see under the emulator, with the reason.
UNSEEN = {
    "guest_free": "the emulator's cudaFree() always waits too, where CUDA's only may",
    "kvp_event_wait in kvp_gpu_wait in gpu_destroy": "the stream's own wait follows it",
}


@dataclass
class Site:
    """A barrier or a wait."""

    # The emulator's names for it: an inlined function has one for each copy.
    aliases: set[str] = field(default_factory=set)
    # Those that reach it.
    cases: set[str] = field(default_factory=set)


@contextmanager
def run_tests(tests: str, **settings: str) -> Iterator[Iterator[str]]:
    """Yield the tests' lines as they come, which are in the Test Anything Protocol."""
    choice = {"CK_INCLUDE_TAGS": "races", "CK_TAP_LOG_FILE_NAME": "-"}
    with subprocess.Popen(
        tests,
        env=os.environ | choice | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as child:
        assert child.stdout
        try:
            yield child.stdout
        finally:
            # Check passes it on to the running test, and to its own whole process group.
            child.send_signal(signal.SIGTERM)


@cache
def name_of(alias: str) -> str:
    """Name a host's wait by its functions, innermost first, up to one that is no relay."""
    if not alias.startswith("+"):
        return alias
    offsets = [hex(int(offset)) for offset in alias[1:].split("+")]
    command = ["addr2line", "-f", "-i", "-e", os.environ["KVPAGER_CUDA_PLUGIN"], *offsets]
    functions = subprocess.check_output(command, text=True).splitlines()[::2]
    last = next((i for i, name in enumerate(functions) if name not in RELAYS), len(functions))
    return " in ".join(functions[: last + 1])


def survey(tests: str, sites: dict[str, Site]) -> list[str]:
    """Run the tests unharmed, add the sites they reach, and list the cases, quickest first."""
    seconds: dict[str, float] = {}
    start = time.monotonic()
    reached: list[Site] = []
    report = [""]
    with run_tests(tests, KVP_EMU_LIST_SITES="1") as lines:
        for line in lines:
            if line.startswith("site "):
                alias = line.split()[1]
                reached.append(sites.setdefault(name_of(alias), Site()))
                reached[-1].aliases.add(alias)
            elif line.startswith("ok "):
                case, end = line.split(":")[1], time.monotonic()
                seconds[case] = seconds.get(case, 0) + end - start
                start = end
                while reached:
                    reached.pop().cases.add(case)
            else:
                report.append(line)
    if not re.match(r"[1-9]\d* passed, 0 failed", report[-1]):
        sys.exit(f"{''.join(report)}kvpager: the tests do not pass unharmed")
    print(f"unharmed: {report[-1]}", end="", flush=True)
    return sorted(seconds, key=seconds.__getitem__)


def find_witness(tests: str, site: Site, cases: list[str]) -> str | None:
    """Say what notices the site's absence."""
    for case in filter(site.cases.__contains__, cases):
        with run_tests(tests, CK_RUN_CASE=case, KVP_EMU_SKIP=" ".join(site.aliases)) as lines:
            for line in lines:
                if "ThreadSanitizer: data race" in line:
                    return f"a race in {case}"
                if line.startswith("not ok "):
                    return f"a failure in {case}"
    return None


def kernel_sites() -> Iterator[str]:
    for path in sorted(Path("kernels/cuda").glob("*.cu*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if KERNEL_SITE.match(line):
                yield f"{path}:{number}"


def main(tests: str, pattern: str = "") -> int:
    sites = {name: Site() for name in kernel_sites()}
    cases = survey(tests, sites)
    sites = {name: site for name, site in sites.items() if re.search(pattern, name)}
    harmed = {name: site for name, site in sites.items() if name not in UNSEEN}
    nr_missed = 0
    for name, site in harmed.items():
        witness = find_witness(tests, site, cases)
        miss = "NOT NOTICED" if site.cases else "NOT REACHED"
        print(f"without {name}: {witness or miss}", flush=True)
        nr_missed += not witness
    for name in sorted(sites.keys() - harmed.keys()):
        print(f"SKIPPED 1: {name}: {UNSEEN[name]}")
    print(
        f"{len(harmed) - nr_missed} passed, {nr_missed} failed, {len(sites) - len(harmed)} skipped"
    )
    return 1 if nr_missed else 0


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
