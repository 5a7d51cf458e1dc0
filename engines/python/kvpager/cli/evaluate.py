"""Measure what policies cost in quality and save in memory, on your own model and text."""

import argparse
import contextlib
import json
import math
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import InvalidArgumentError
from ..evaluation import report, specs
from ..evaluation.passages import Cutter, Passage, Task
from ..evaluation.results import Results, model_digest
from ..pager import Pager
from .common import (
    DEFAULT_MODEL,
    count,
    count_or_zero,
    load_config,
    load_model,
    load_tokenizer,
    note,
    size,
)
from .eval_table import capacity_table, quality_table
from .report_file import read_report
from .text_file import read_text

_QUANTS = ("none", "int8", "int4", "int2")


def _ratios(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        ratios = [float(item) for item in text.split(",")]
        if all(1 < ratio < math.inf for ratio in ratios):
            return ratios
    raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers above 1, such as 5,10,20")


def _quants(text: str) -> list[str]:
    if not set(text.split(",")) <= set(_QUANTS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list from {','.join(_QUANTS)}")
    return text.split(",")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help=f"default: {DEFAULT_MODEL}")
    add(
        "--text", required=True, action="append", metavar="FILE", help="plain text; may be repeated"
    )
    add("--encoding", metavar="NAME", help="of the texts (default: detected)")

    group = parser.add_argument_group("what to measure")
    add = group.add_argument
    add("--policy", action="append", metavar="SPEC", help="may be repeated (default: every preset)")
    add(
        "--ratios",
        type=_ratios,
        default="5,10,20",
        metavar="LIST",
        help="for policies that name no size (default: 5,10,20)",
    )
    precisions = group.add_mutually_exclusive_group().add_argument
    precisions(
        "--quants",
        type=_quants,
        default=[],
        metavar="LIST",
        help="for evictors that name no quant= (default: none)",
    )
    precisions(
        "--best-quants",
        metavar="REPORT",
        help="give each evictor its best quant= in an earlier --json report",
    )
    add("--disk", metavar="DIR", help="a folder to spill to, so that auto and quest recall")
    add("--match-auto", action="store_true", help="add auto at the size of each fixed-rate method")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="SPEC",
        help="such as quantized:nbits=4 or kvpress:press=snapkv",
    )
    add("--kvpress-python", metavar="FILE", help="the Python of an environment with kvpress")
    add(
        "--capacity",
        type=size,
        metavar="SIZE",
        help="instead of quality: sequences and tokens/s in this much RAM",
    )

    add = parser.add_argument_group("the task").add_argument
    add("--context", type=count, default=2048, metavar="N", help="prompt tokens (default: 2048)")
    add(
        "--continuation",
        type=count,
        default=128,
        metavar="N",
        help="tokens scored after each prompt (default: 128)",
    )
    add(
        "--passages",
        type=count,
        default=10,
        metavar="N",
        help="from all texts together (default: 10)",
    )
    add(
        "--turns",
        type=count_or_zero,
        default=5,
        metavar="N",
        help="retrieval cases per passage (default: 5)",
    )
    add(
        "--cue",
        type=count,
        default=8,
        metavar="N",
        help="tokens of a key that are given (default: 8)",
    )
    add(
        "--answer",
        type=count,
        default=8,
        metavar="N",
        help="tokens of it to be copied (default: 8)",
    )
    add(
        "--seed", type=count_or_zero, default=0, metavar="N", help="picks the passages (default: 0)"
    )

    add = parser.add_argument_group("the run").add_argument
    add("--results", metavar="FILE", help="keep outcomes here, and measure only what it lacks")
    add(
        "--redo",
        action="append",
        default=[],
        metavar="NAME",
        help="measure this policy again; may be repeated",
    )
    add("--batch", type=count, default=64, metavar="N", help="rows decoded together (default: 64)")
    add("--threads", type=count, metavar="N", help="default: torch's choice")


def run(args: argparse.Namespace) -> None:
    best = specs.best_quants(read_report(args.best_quants)["rows"]) if args.best_quants else {}
    policies = args.policy or specs.presets(args.disk is not None)
    policies = specs.expand_policies(policies, args.ratios, args.quants, best)
    if args.disk is not None:
        policies = [specs.with_disk(policy) for policy in policies]
    elif needy := next(filter(specs.recalls, policies), None):
        raise InvalidArgumentError(f"{needy} needs --disk DIR")
    if args.capacity is not None and (args.peer or args.results or args.match_auto or args.disk):
        raise InvalidArgumentError("--capacity takes no --peer, --results, --match-auto or --disk")
    texts = _read_texts(args.text, args.encoding)
    task = Task(args.context, args.continuation, args.turns, args.cue, args.answer)

    import torch

    if args.threads:
        torch.set_num_threads(args.threads)
    result = {"model": args.model, "texts": [name for name, _ in texts], **asdict(task)}
    result["threads"] = torch.get_num_threads()
    if args.capacity is None:
        result |= _quality(args, policies, texts, task)
        print(json.dumps(result) if args.json else quality_table(result))
    else:
        result |= _capacity(args, policies, texts, task)
        print(json.dumps(result) if args.json else capacity_table(result))


def _read_texts(paths: list[str], encoding: str | None) -> list[tuple[str, str]]:
    """Each under its file's name or, where the report would then mix two up, under its path."""
    names = {path: Path(path).name for path in paths}
    uses = Counter(names.values())
    return [
        (name if uses[name] == 1 else path, read_text(path, encoding))
        for path, name in names.items()
    ]


def _load(
    args: argparse.Namespace, texts: list[tuple[str, str]], task: Task, nr_passages: int
) -> tuple[Any, Any, list[Passage]]:
    from ..evaluation.onednn import use_onednn

    config = load_config(args.model).get_text_config(decoder=True)
    tokenizer = load_tokenizer(args.model)
    passages = Cutter(tokenizer, task, args.seed).cut(texts, nr_passages)
    nr_tokens = task.context + passages[0].stops[-1]
    if nr_tokens > (limit := getattr(config, "max_position_embeddings", None) or nr_tokens):
        raise InvalidArgumentError(
            f"a passage takes {nr_tokens} tokens in all, and the model only {limit}, beyond which "
            "the full cache is no reference: lower --context"
        )
    model = load_model(args.model, "float32")
    use_onednn(model)
    return model, tokenizer, passages


def _quality(
    args: argparse.Namespace, policies: list[str], texts: list[tuple[str, str]], task: Task
) -> dict[str, Any]:
    from ..evaluation.engine import Engine
    from ..evaluation.peers import Peers
    from ..evaluation.runner import Runner

    peers = Peers(args.peer, args.ratios, os.path.expanduser(args.model), args.kvpress_python)
    controls = [specs.FORGETFUL] if task.turns else []
    policies = list(dict.fromkeys([specs.REFERENCE, *policies, *controls]))
    names = list(dict.fromkeys(policies + peers.names))
    redo = specs.selector(args.redo, names + [specs.AUTO] * args.match_auto)
    model, tokenizer, passages = _load(args, texts, task, args.passages)
    results = Results(args.results, model_digest(model))
    if args.results is None:
        note("without --results FILE, an interrupted run cannot resume")

    with Pager(disk=args.disk) as pager, contextlib.closing(peers):
        runner = Runner(Engine(model, tokenizer, policies, pager), peers, results, args.batch, note)

        def measure(names: list[str]) -> report.Outcomes:
            for name in filter(redo, names):
                results.forget(passages, name)
            runner.run(passages, names)
            return {name: results.of(passages, name) for name in names}

        outcomes = dict(measure(names))
        if args.match_auto:
            sizes = {name: report.compression(outcomes[name]) for name in names}
            autos = specs.matching_autos(sizes, args.disk is not None)
            outcomes |= measure([auto for auto in autos if auto not in names])
    return {"passages": len(passages), **report.summarize(passages, outcomes)}


def _capacity(
    args: argparse.Namespace, policies: list[str], texts: list[tuple[str, str]], task: Task
) -> dict[str, Any]:
    import torch

    from ..evaluation.capacity import measure_capacity
    from ..evaluation.engine import Engine

    Pager(args.capacity).close()  # Refuses a bad size before the model is loaded.
    model, tokenizer, (passage,) = _load(args, texts, task, 1)
    with Pager() as pager, torch.no_grad():
        engine = Engine(model, tokenizer, [], pager)
        with engine.store() as store:
            recording = engine.record(store, passage.prompt)
    rows = []
    for policy in policies:
        note(f"filling the budget with {policy}")
        with Pager(args.capacity) as pager:
            engine = Engine(model, tokenizer, [policy], pager)
            rows.append(measure_capacity(engine, recording, passage, policy))
    return {"budget_bytes": args.capacity, "rows": rows}
