"""A prompt's first token when it is cached, on disk or in a daemon, and when it is not.

Every timing runs in a child process, as `python -m kvpager.cli.bench_prefix JOB`.
"""

import json
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from ..errors import InvalidArgumentError, PagerError
from ..pager import Pager
from .common import daemon_password, load_model, load_tokenizer, note
from .swap_folder import default_swap_folder
from .timing import Row

_HIT_TARGET, _MISS_TARGET = 10.0, 0.97
_WARM_UP_TOKENS = 256
_WARM_UP_SALT = "warm-up"
_PAGE_TOKENS = 32
_SHORT_NAMES = {"float32": "f32", "bfloat16": "bf16"}


@dataclass(frozen=True)
class _Job:
    model: str
    dtype: str
    nr_tokens: int
    nr_threads: int
    folder: str
    daemon: str | bool | None
    salt: str
    round: int = 0
    # Where to find the prompt. None computes it, for every tier.
    hit: str | None = None

    @property
    def tiers(self) -> tuple[str, ...]:
        """As the rows name them."""
        return ("prefix",) if self.daemon is None else ("prefix", "daemon")


def prefix_rows(
    model: str,
    dtype: str,
    nr_tokens: int,
    nr_threads: int,
    nr_rounds: int,
    has_targets: bool,
    daemon: str | bool | None,
) -> Iterator[Row]:
    if daemon is not None:
        _check_daemon(daemon)
    rounds = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=default_swap_folder()) as folder:
        for index in range(nr_rounds):
            note(f"prefix cache: round {index + 1} of {nr_rounds}")
            job = _Job(
                model, dtype, nr_tokens, nr_threads, folder, daemon, secrets.token_hex(), index
            )
            rounds.append(_in_child(job))
            for tier in job.tiers:
                rounds[-1] |= _in_child(replace(job, hit=tier))
                _check(rounds[-1], tier, nr_tokens)
    for tier in job.tiers:
        for row in _tier_rows(job, tier, rounds):
            yield (
                {"model": model, "threads": nr_threads}
                | row
                | ({} if has_targets else {"target": None})
            )


def _tier_rows(job: _Job, tier: str, rounds: list[Row]) -> Iterator[Row]:
    peer = min("dynamic", "paged", key=lambda name: _median(rounds, name))
    hit, miss = f"{tier} hit", f"{tier} miss"
    shape = f"{_SHORT_NAMES[job.dtype]}, {job.nr_tokens} tokens"
    yield {
        "name": f"{hit} {shape}, new process",
        "baseline": "DynamicCache" if peer == "dynamic" else "PagedCache without reuse",
        "target": _HIT_TARGET,
        **_times(rounds, hit, peer, "ms"),
        "tokens_reused": min(x[hit]["tokens_reused"] for x in rounds),
        "logit_difference": max(abs(x[hit]["logit"] - x[peer]["logit"]) for x in rounds),
    }
    for end, key in ("first token", "ms"), ("flushed", "closed_ms"):
        yield {
            "name": f"{miss} {shape}, {end}",
            "baseline": "PagedCache without reuse",
            "target": _MISS_TARGET,
            **_times(rounds, miss, "paged", key),
            "added_ms": statistics.median(_added_ms(x[miss], x["paged"], key) for x in rounds),
            "fingerprint_ms": _median(rounds, "fingerprint"),
            "first_fingerprint_ms": _median(rounds, "first_fingerprint"),
        }


def _check_daemon(daemon: str | bool) -> None:
    """Before minutes are spent on misses."""
    with Pager(daemon=daemon, daemon_password=daemon_password()) as pager:
        pager.namespace("bench").probe(["any"])
        if not pager.stats()["daemon_connected"]:
            raise InvalidArgumentError("the daemon does not answer; start kvpagerd first")


def _added_ms(miss: Row, peer: Row, key: str) -> float:
    """Far steadier than the ratio: the passes are the same work, and hold all the noise."""
    return float((miss[key] - miss["passes_ms"]) - (peer[key] - peer["passes_ms"]))


def _in_child(job: _Job) -> Row:
    command = [sys.executable, "-m", __name__, json.dumps(asdict(job))]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        cause = (child.stderr.strip().splitlines() or [f"status {child.returncode}"])[-1]
        raise (InvalidArgumentError if child.returncode == 2 else PagerError)(cause)
    results: Row = json.loads(child.stdout.splitlines()[-1])
    return results


def _check(results: Row, tier: str, nr_tokens: int) -> None:
    names = f"{tier} hit", f"{tier} miss"
    tokens = {name: results[name]["token"] for name in ("dynamic", "paged", *names)}
    if len(set(tokens.values())) > 1:
        raise PagerError(f"the first tokens differ: {tokens}")
    hit, miss = (results[name]["tokens_reused"] for name in names)
    if miss or hit < nr_tokens - _PAGE_TOKENS:
        raise PagerError(f"of {nr_tokens} tokens, the hit reused {hit} and the miss {miss}")


def _median(rounds: list[Row], name: str) -> float:
    return float(statistics.median(x[name]["ms"] for x in rounds))


def _times(rounds: list[Row], ours: str, peer: str, key: str) -> Row:
    own, other = ([x[name][key] for x in rounds] for name in (ours, peer))
    return {
        "ratio": statistics.median(p / o for o, p in zip(own, other, strict=True)),
        "ours_ms": statistics.median(own),
        "baseline_ms": statistics.median(other),
        "ours_rounds_ms": own,
        "baseline_rounds_ms": other,
    }


def _measure(job: _Job) -> Row:
    """A hit is the first thing that its process does. The others are warmed up."""
    import torch
    from transformers import DynamicCache

    from .._memo import Memo
    from ..transformers import PagedCache
    from ..transformers._identity import take_snapshot

    torch.set_num_threads(job.nr_threads)
    ids = torch.tensor([_prompt(job)])
    model = load_model(job.model, job.dtype)
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "max_position_embeddings", job.nr_tokens) < job.nr_tokens:
        raise InvalidArgumentError(f"the benchmark needs a model that takes {job.nr_tokens} tokens")

    def stored(tier: str, salt: str = job.salt) -> PagedCache:
        if tier == "prefix":
            return PagedCache(model, disk=job.folder, salt=salt)
        return PagedCache(model, daemon=job.daemon, daemon_password=daemon_password(), salt=salt)

    if job.hit:
        hit = _first_token(model, ids, partial(stored, job.hit))
        # A daemon outlives the benchmark.
        for salt in job.salt, _WARM_UP_SALT:
            with stored(job.hit, salt) as cache:
                cache.invalidate()
        return {f"{job.hit} hit": hit}
    results, memo = {}, Memo(None)
    for name in "first_fingerprint", "fingerprint":
        started = time.perf_counter()
        take_snapshot(model, memo)
        results[name] = {"ms": 1e3 * (time.perf_counter() - started)}
    makers: dict[str, Callable[[], Any]] = {
        "dynamic": lambda: DynamicCache(config=model.config),
        "paged": lambda: PagedCache(model),
    }
    warm_ups = makers | {tier: partial(stored, tier, _WARM_UP_SALT) for tier in job.tiers}
    for make in warm_ups.values():
        _first_token(model, ids[:, :_WARM_UP_TOKENS], make)
    misses = {f"{tier} miss": partial(stored, tier) for tier in job.tiers}
    makers |= misses
    edges: list[float] = []
    model.register_forward_pre_hook(lambda *_: edges.append(-time.perf_counter()))
    model.register_forward_hook(lambda *_: edges.append(time.perf_counter()))
    for name in ("dynamic", *misses, "paged") if job.round % 2 else makers:
        edges.clear()
        results[name] = _first_token(model, ids, makers[name])
        results[name]["passes_ms"] = 1e3 * sum(edges)
    return results


def _prompt(job: _Job) -> list[int]:
    """Real text, after which the likeliest token stands out by more than rounding."""
    from pydoc_data.topics import topics

    text = "\n".join(topics[name] for name in sorted(topics))[: 16 * job.nr_tokens]
    ids: list[int] = load_tokenizer(job.model)(text, verbose=False).input_ids
    if len(ids) < job.nr_tokens:
        raise InvalidArgumentError("the prompt has too few tokens: has the model a tokenizer?")
    return ids[: job.nr_tokens]


def _first_token(model: Any, ids: Any, make_cache: Callable[[], Any]) -> Row:
    started = time.perf_counter()
    cache = make_cache()
    output = model.generate(
        ids,
        attention_mask=ids.new_ones(ids.shape),
        cache=cache,
        max_new_tokens=1,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    result: Row = {"ms": 1e3 * (time.perf_counter() - started)}
    if hasattr(cache, "close"):
        result["tokens_reused"] = cache.stats()["tokens_reused"]
        cache.close()
    result["closed_ms"] = 1e3 * (time.perf_counter() - started)
    return result | {"token": int(output.sequences[0, -1]), "logit": float(output.logits[0].max())}


if __name__ == "__main__":
    try:
        print(json.dumps(_measure(_Job(**json.loads(sys.argv[1])))))
    except PagerError as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
