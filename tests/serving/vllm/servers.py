"""Starts `vllm serve` and the servers beside it, on loopback, for the tests and the benchmark."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE_SECONDS = 1200
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # For /reset_prefix_cache and /v1/load_lora_adapter.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # Its default reserves cores, which a small machine lacks.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Without bytecode, each process of an engine takes three times as long to start.
    "PYTHONDONTWRITEBYTECODE": "",
    # Even an eager engine compiles its sampler, for half a minute.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "60",
}

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def accepts(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.socket(family) as client:
        return client.connect_ex(address) == 0


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def call(port, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    try:
        with _direct.open(request, timeout=PATIENCE_SECONDS) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{path}: {error.code} {error.read().decode()}") from None


def read_metric(port, name, label=""):
    lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", call(port, "/metrics"), re.M)
    assert lines, f"there is no metric {name}"
    return sum(float(value) for labels, value in lines if label in labels)


def connector(**settings):
    return {
        "kv_connector": "KVPagerConnector",
        "kv_connector_module_path": "kvpager.vllm",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": settings,
    }


class Process:
    """A command in a process group of its own, so that its children end with it."""

    def __init__(self, command, log_path, environment=None):
        self._log_path = Path(log_path)
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [str(x) for x in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | ENVIRONMENT | (environment or {}),
                process_group=0,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for(self, address):
        def is_up():
            assert self.process.poll() is None, f"it has exited:\n{self.log[-6000:]}"
            return accepts(address)

        try:
            wait_until(is_up, address)
        except BaseException:
            self.kill()
            raise

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.kill()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class Daemon(Process):
    def __init__(self, socket_path, log_path, *flags):
        self.port = free_port()
        command = [os.environ["KVP_TEST_DAEMON"], "--socket", socket_path, *flags]
        super().__init__([*command, "--metrics", f"127.0.0.1:{self.port}"], log_path)
        self.wait_for(str(socket_path))
        self.wait_for(("127.0.0.1", self.port))

    def metric(self, name, label=""):
        return read_metric(self.port, f"kvpager_{name}", label)


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list
    logprobs: list
    nr_cached: int


class Engine(Process):
    def __init__(self, log_path, transfer, *flags, model=MODEL, environment=None):
        self.port = free_port()
        command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
        command += ["--host", "127.0.0.1", "--port", self.port, "--served-model-name", "base"]
        command += ["--enforce-eager", "--enable-prompt-tokens-details", "--shutdown-timeout", 90]
        if transfer:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        super().__init__(command, log_path, environment)

    def ready(self):
        self.wait_for(("127.0.0.1", self.port))
        call(self.port, "/health")
        return self

    def tokenize(self, text):
        return json.loads(call(self.port, "/tokenize", {"prompt": text}))["tokens"]

    def complete_all(self, prompts, nr_tokens=8, **options):
        """In one request, so that they arrive together. `nr_cached` is only one prompt's."""
        body = {"model": "base", "prompt": prompts, "max_tokens": nr_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True} | options
        reply = json.loads(call(self.port, "/v1/completions", body))
        nr_cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return [
            Completion(x["text"], x["token_ids"], x["logprobs"]["token_logprobs"], nr_cached)
            for x in reply["choices"]
        ]

    def complete(self, prompt, nr_tokens=8, **options):
        return self.complete_all([prompt], nr_tokens, **options)[0]

    def forget(self, external=False):
        """Empties vLLM's own prefix cache, which succeeds once no save holds a block."""
        path = f"/reset_prefix_cache?reset_external={str(external).lower()}"
        wait_until(lambda: json.loads(call(self.port, path, {}))["success"], "the saves")

    def metric(self, name, label=""):
        return read_metric(self.port, f"vllm:{name}", label)
