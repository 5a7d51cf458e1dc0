"""Run `kvpager load` for a long time, and fail unless memory and descriptors stay flat.

Three loads run side by side: two embedded, and one through a kvpagerd that it starts. Each
checks its own answers. This script watches all of their processes from outside, through /proc;
a preloaded library adds how much of their memory malloc() keeps free.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

MIB = 1 << 20
SAMPLES = 600
# Budgets and stores fill meanwhile.
WARM_UP_SHARE = 1 / 4
# Stacks that have run deeper once, and code that has run late for the first time.
SLACK_BYTES = MIB
SLACK_SHARE = 0.03
# For the fill, the audits and the daemon's flush.
GRACE_SECONDS = 600
SOCKET = "soak.sock"
HEAPS = "heaps"

TRAFFIC = (
    "--model tiny --layers 4 --head-dim 64 --sequences 24 --arrival-rate 200 --context 768 "
    "--context-dist uniform --output 24 --output-dist exponential --turns 3 --think 0.05 "
    "--fork-rate 0.3 --truncate-rate 0.02 --threads 2 --workers 2 --audit sample"
)
CHURN = ("sequences_finished", "turns", "forks", "truncations", "pages_spilled", "pages_faulted")


@dataclass(frozen=True)
class Load:
    name: str
    options: str
    # Keys of its report. At 0, the run has not done what it is here for.
    must_count: tuple[str, ...]
    watched_programs: tuple[str, ...] = ("kvpager",)


LOADS = (
    Load("exact", f"{TRAFFIC} --ram 12M --disk exact --disk-size 1G", CHURN),
    Load(
        "lossy",
        f"{TRAFFIC} --ram 12M --disk lossy --disk-size 1G --policy auto:ratio=6",
        (*CHURN, "pages_quantized", "pages_recalled"),
    ),
    Load(
        "daemon",
        f"--daemon {SOCKET} --start kvpagerd --daemon-ram 16M --daemon-disk store "
        "--daemon-disk-size 32M --clients 3 --rogues 1 --prompts 256 --block-bytes 64K "
        "--deadline 10 --hang 120",
        ("hit_blocks", "prefix_blocks_from_daemon", "rogue_connections"),
        ("kvpager", "kvpagerd"),
    ),
)


@dataclass(frozen=True)
class Process:
    load: str
    program: str
    pid: int


@dataclass(frozen=True)
class Sample:
    resident_bytes: int
    free_bytes: int
    descriptors: int


def family_of(pid: int) -> Iterator[int]:
    yield pid
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return
    for child in children:
        yield from family_of(int(child))


def free_heap_bytes(heaps: Path, pid: int) -> int:
    """A process that never asks for the time tells nothing, so all its memory counts as used."""
    try:
        return int(os.readlink(heaps / str(pid)))
    except FileNotFoundError:
        return 0


def take_samples(
    load: Load, root_pid: int, heaps: Path, history: dict[Process, list[Sample]]
) -> None:
    for pid in family_of(root_pid):
        folder = Path(f"/proc/{pid}")
        try:
            lines = (folder / "status").read_text().splitlines()
            descriptors = len(list((folder / "fd").iterdir()))
        except OSError:
            continue
        status = dict(line.split(":", 1) for line in lines)
        # A process that has ended has no such line.
        if "VmRSS" in status:
            resident_bytes = int(status["VmRSS"].split()[0]) * 1024
            history[Process(load.name, status["Name"].strip(), pid)].append(
                Sample(resident_bytes, free_heap_bytes(heaps, pid), descriptors)
            )


def spread(samples: list[Sample]) -> str:
    """The least, the median and the most."""
    sizes = [sample.resident_bytes / MIB for sample in samples]
    return f"{min(sizes):.1f}/{median(sizes):.1f}/{max(sizes):.1f}"


def used_bytes(samples: list[Sample]) -> float:
    return median(sample.resident_bytes - sample.free_bytes for sample in samples)


def has_grown(early_bytes: float, late_bytes: float) -> bool:
    return late_bytes > early_bytes * (1 + SLACK_SHARE) + SLACK_BYTES


def judge_process(process: Process, samples: list[Sample]) -> Iterator[str]:
    """The free heap wanders, so resident memory is held to the early peak, and not the median."""
    third = len(samples) // 3
    early, late = samples[:third], samples[-third:]
    most_early_bytes = max(sample.resident_bytes for sample in early)
    late_bytes = median(sample.resident_bytes for sample in late)
    most_early_descriptors = max(sample.descriptors for sample in early)
    late_descriptors = median(sample.descriptors for sample in late)
    who = f"{process.load}: {process.program} {process.pid}"
    memory = f"resident {spread(early)} -> {spread(late)} MiB"
    used = f"in use {used_bytes(early) / MIB:.1f} -> {used_bytes(late) / MIB:.1f} MiB"
    descriptors = f"descriptors {most_early_descriptors} -> {late_descriptors:g}"
    print(f"{who:<26}{used:<26}{memory:<48}{descriptors}")
    if has_grown(used_bytes(early), used_bytes(late)):
        yield f"{who} leaks memory: {used}"
    if has_grown(most_early_bytes, late_bytes):
        yield f"{who} grows: {memory}"
    if late_descriptors > most_early_descriptors:
        yield f"{who} leaks {descriptors}"


def judge_growth(history: dict[Process, list[Sample]]) -> Iterator[str]:
    judged = {process: samples for process, samples in history.items() if len(samples) >= 9}
    for process, samples in judged.items():
        yield from judge_process(process, samples)
    seen = {(process.load, process.program) for process in judged}
    for load in LOADS:
        for program in load.watched_programs:
            if (load.name, program) not in seen:
                yield f"{load.name}: too few samples of {program}"


def judge_report(load: Load, status: int, report_file: Path) -> Iterator[str]:
    try:
        report = json.loads(report_file.read_text())
    except ValueError:
        yield f"{load.name}: no report, and exit status {status}"
        return
    keys = ("verified", "mismatches", *load.must_count)
    print(f"{load.name}: " + ", ".join(f"{key} {report[key]}" for key in keys))
    if status or not report["ok"]:
        yield f"{load.name}: {report['error']} (exit status {status})"
    yield from (f"{load.name}: {key} is 0" for key in load.must_count if not report[key])


def judge_store(command: Path, folder: Path) -> Iterator[str]:
    stat = subprocess.run(
        [command, "stat", "--daemon", SOCKET, "--json"], cwd=folder, stdout=subprocess.PIPE
    )
    tenants = [] if stat.returncode else json.loads(stat.stdout)["tenants"]
    evictions = sum(tenant["disk_evictions"] for tenant in tenants)
    print(f"daemon: disk_evictions {evictions} at the end of the warm-up")
    if not evictions:
        yield "daemon: its store is not full after the warm-up; run for longer"


def stop(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.wait()


def soak(command: Path, gauge: Path, folder: Path, seconds: float, seed: int) -> list[str]:
    history: dict[Process, list[Sample]] = defaultdict(list)
    failures: list[str] = []
    children: dict[Load, subprocess.Popen[bytes]] = {}
    common = ["--seconds", str(seconds), "--seed", str(seed), "--json", "--quiet"]
    heaps = folder.resolve() / HEAPS
    heaps.mkdir()
    preloads = f"{gauge} {os.environ.get('LD_PRELOAD', '')}"
    environment = {**os.environ, "LD_PRELOAD": preloads, "SOAK_HEAPS": str(heaps)}
    with ExitStack() as stack:
        for load in LOADS:
            with (folder / f"{load.name}.json").open("wb") as report:
                children[load] = subprocess.Popen(
                    [command, "load", *load.options.split(), *common],
                    cwd=folder,
                    stdout=report,
                    env=environment,
                )
            stack.callback(stop, children[load])
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < seconds:
            if any(child.poll() is not None for child in children.values()):
                for child in children.values():
                    child.terminate()
                break
            if elapsed > seconds * WARM_UP_SHARE:
                if not history:
                    failures += judge_store(command, folder)
                for load, child in children.items():
                    take_samples(load, child.pid, heaps, history)
            time.sleep(seconds / SAMPLES)
        for load, child in children.items():
            try:
                status = child.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                failures.append(f"{load.name}: the load has not ended")
            else:
                failures += judge_report(load, status, folder / f"{load.name}.json")
    return [*failures, *judge_growth(history)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", type=Path, help="kvpager, with kvpagerd beside it")
    parser.add_argument("gauge", type=Path, help="tests/scale/preload/heap.c as a library")
    parser.add_argument("folder", type=Path, help="for temporary files, on a real disk")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-", dir=args.folder) as folder:
        failures = soak(
            args.command.resolve(), args.gauge.resolve(), Path(folder), args.seconds, args.seed
        )
    sys.stdout.flush()
    for failure in failures:
        print(f"soak: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
