"""Time to first token under `vllm serve`, with kvpager and with LMCache.

Each contender has an engine of its own, and they take turns for every sample. A prompt is whole
blocks and one token, so a hit computes that token alone. `own` is a hit in vLLM's prefix cache,
which moves nothing: what a hit takes beyond it is the cost of loading.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from kvpager import Pager
from servers import Daemon, Engine, Process, call, connector, free_port, wait_until

CACHE_GIB = 1
# vLLM's processes spin for a second after their last step, and would slow the next contender.
REST_SECONDS = 1.2


def drop_page_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Contender:
    """As it stands, vLLM without a connector."""

    cases = ("cold", "own")

    def __init__(self, folder, stack, options):
        self.folder, self.stack, self.options = folder, stack, options
        folder.mkdir()
        transfer, environment = self.prepare()
        flags = ["--dtype", "bfloat16", "--max-model-len", options.tokens + 128]
        flags += ["--kv-cache-memory-bytes", "1G"]
        environment |= {"OMP_NUM_THREADS": str(options.threads)}
        engine = Engine(folder / "engine.log", transfer, *flags, environment=environment)
        self.engine = stack.enter_context(engine)

    def prepare(self):
        return None, {}

    def leave_only_the_disk(self):
        raise NotImplementedError


class Embedded(Contender):
    """Its RAM cannot be emptied without a restart, so it has no figure for the disk."""

    cases = ("cold", "own", "ram")

    def prepare(self):
        size = f"{CACHE_GIB}G"
        return connector(ram=size, disk=str(self.folder / "kv"), disk_size=size), {}


class ThroughDaemon(Contender):
    cases = ("cold", "own", "ram", "disk")

    def prepare(self):
        self.socket = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) / "socket"
        self.start_daemon()
        return connector(daemon=str(self.socket)), {}

    def start_daemon(self):
        size = f"{CACHE_GIB}G"
        flags = "--ram", size, "--disk", self.folder / "kv", "--disk-size", size
        daemon = Daemon(self.socket, self.folder / "daemon.log", *flags)
        self.daemon = self.stack.enter_context(daemon)

    def leave_only_the_disk(self):
        """Its RAM ends up full of other values, and so paged in, as LMCache's pool is."""
        self.daemon.stop()
        self.start_daemon()
        value = bytes(4 << 20)
        keys = [str(x) for x in range((CACHE_GIB << 30) // len(value))]
        with Pager("64M", daemon=self.socket) as pager:
            pager.namespace("filler").put(keys, [value] * len(keys), hint="never")


class LMCache(Contender):
    cases = ("cold", "own", "ram", "disk", "page cache")
    mode, is_direct = "engine_driven", False

    def prepare(self):
        port, self.http_port = free_port(), free_port()
        disk = {"type": "fs_native", "base_path": str(self.folder / "kv")}
        command = [Path(sys.executable).with_name("lmcache"), "server"]
        command += ["--host", "127.0.0.1", "--port", port, "--disable-observability"]
        command += ["--http-host", "127.0.0.1", "--http-port", self.http_port]
        command += ["--l1-size-gb", CACHE_GIB, "--no-l1-use-lazy", "--eviction-policy", "LRU"]
        command += ["--l2-adapter", json.dumps(disk | {"use_odirect": self.is_direct})]
        command += ["--supported-transfer-mode", self.mode]
        if self.mode == "engine_driven":
            # Without it, blocks are pickled through a socket.
            command += ["--shm-name", f"kvpager_bench_{port}"]
        environment = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_MP_TRANSFER_MODE": self.mode}
        self.server = Process(command, self.folder / "server.log", environment)
        self.stack.enter_context(self.server)
        transfer = connector(**{"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port})
        transfer["kv_connector"] = "LMCacheMPConnector"
        transfer["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_mp_connector"
        return transfer, environment

    def leave_only_the_disk(self):
        call(self.http_port, "/cache/clear", {"force": True})


class LMCacheDirect(LMCache):
    cases = ("cold", "own", "ram", "disk")
    is_direct = True


class LMCacheServerDriven(LMCache):
    mode = "lmcache_driven"


CONTENDERS = {
    "vllm": Contender,
    "kvpager": Embedded,
    "kvpagerd": ThroughDaemon,
    "lmcache": LMCache,
    "lmcache-direct": LMCacheDirect,
    "lmcache-driven": LMCacheServerDriven,
}
CASES = "cold", "own", "ram", "disk", "page cache"


def measure(contender, case, prompts):
    """Milliseconds, and the first token, of each prompt."""
    engine, results = contender.engine, []
    if case in ("disk", "page cache"):
        contender.leave_only_the_disk()
        # It reconnects now, and not in a timed request.
        wait_until(lambda: engine.forget() or engine.complete(WARM_UP, 1).nr_cached, "a hit")
    if case == "disk":
        drop_page_cache(contender.folder / "kv")
    for prompt in prompts:
        engine.forget()
        if case == "own":
            engine.complete(prompt, 1)
        # Saves end, and the engine falls idle.
        time.sleep(0.05)
        start = time.perf_counter()
        completion = engine.complete(prompt, 1)
        results.append((1e3 * (time.perf_counter() - start), completion.token_ids))
        expected = 0 if case == "cold" else len(prompt) - 1
        assert completion.nr_cached == expected, (
            f"{case}: {completion.nr_cached} tokens were cached"
        )
    time.sleep(REST_SECONDS)
    return results


def random_prompt(seed, nr_tokens):
    generator = random.Random(seed)
    return [generator.randrange(100, 40000) for _ in range(nr_tokens + 1)]


WARM_UP = random_prompt(-1, 256)


def run(contenders, options):
    prompts = [random_prompt(x + 2, options.tokens) for x in range(options.prompts)]
    samples = {name: {case: [] for case in x.cases} for name, x in contenders.items()}
    for contender in contenders.values():
        contender.engine.ready().complete(WARM_UP, 1)
    time.sleep(REST_SECONDS)
    turns = [("cold", [x]) for x in prompts] + [(x, prompts) for x in CASES[1:]] * options.rounds
    for case, chosen in turns:
        for name, contender in contenders.items():
            # Without a connector, `own` has to compute each prompt again first.
            if case in contender.cases and (name != "vllm" or not samples[name]["own"]):
                samples[name][case] += measure(contender, case, chosen)
                print(f"{name}: {case}", file=sys.stderr)
    for name, cases in samples.items():
        # A hit of any kind must compute what vLLM's own does.
        for case in cases.keys() - {"cold"}:
            tokens = [[x for _, x in cases[y]] for y in (case, "own")]
            assert tokens[0] == tokens[1], f"{name} gave other tokens from {case}"
    return {
        name: {case: statistics.median(x for x, _ in results) for case, results in cases.items()}
        for name, cases in samples.items()
    }


def report(medians):
    print(f"{'median ms (loading)':20}" + "".join(f"{x:>16}" for x in CASES))
    for name, row in medians.items():
        cells = [f"{row[x]:.1f}" for x in CASES[:2]]
        cells += [
            f"{row[x]:.1f} ({row[x] - row['own']:.1f})" if x in row else "" for x in CASES[2:]
        ]
        print(f"{name:20}" + "".join(f"{x:>16}" for x in cells))
    print("\nLMCache's time over ours; above 1 is in our favour")
    for ours in (x for x in medians if x.startswith("kvpager")):
        for peer in (x for x in medians if x.startswith("lmcache")):
            we, they = medians[ours], medians[peer]
            for mine, theirs in ("ram", "ram"), ("disk", "disk"), ("disk", "page cache"):
                if mine in we and theirs in they:
                    loading = (they[theirs] - they["own"]) / (we[mine] - we["own"])
                    whole = they[theirs] / we[mine]
                    pair = f"{ours} {mine} / {peer} {theirs}"
                    print(f"{pair:44} first token {whole:.2f}, loading {loading:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", type=Path, required=True, help="a folder on the disk to measure")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--tokens", type=int, choices=[1024, 2048, 4096], default=2048)
    parser.add_argument("--prompts", type=int, choices=range(1, 9), default=4)
    parser.add_argument("--rounds", type=int, choices=range(1, 9), default=3)
    parser.add_argument("--threads", type=int, default=1, help="for each model")
    options = parser.parse_args()
    # The engines have process groups of their own, and would outlive us.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.disk.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.disk))).resolve()
        contenders = {x: CONTENDERS[x](folder / x, stack, options) for x in options.only}
        report(run(contenders, options))


if __name__ == "__main__":
    main()
