"""Measure attention, prefix reuse and pruning beside torch's SDPA and DynamicCache."""

import argparse
import json
import os
from collections.abc import Iterator

from ..errors import InvalidArgumentError, UnsupportedError
from ..policy import PolicyTraits, policy_traits
from .bench_prefix import prefix_rows
from .common import DEFAULT_MODEL, count, device, note, plain_memory_errors
from .timing import Row

_ATTENTION_TOKENS = (4096, 32768)
_MODEL_TARGETS = {128: 1.0, 8192: 2.0}
_PREFIX_TOKENS = 4096
_PRUNED_TOKENS = 2048
_PREFILL_TOKENS = 4096
# A round of either kind of prefill takes seconds.
_BURSTS_PER_PREFILL_ROUND = 3
_RECALL_TOKENS = (4096, 8000)
# One of its rounds computes that prompt three times.
_BURSTS_PER_PREFIX_ROUND = 5
# Far more than any last-level cache, so that memory is what gets measured.
_ROTATION_BYTES = 384 << 20
# Rows and tokens.
_CUDA_SHAPES = ((1, 32768), (8, 8192), (32, 4096))
# Milliseconds of work, beside which the wait that ends a burst is small.
_CUDA_BURST_CALLS = 96


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--only",
        choices=("prefix", "attention", "prefill", "model", "recall", "pruning"),
        help="run one of the parts",
    )
    add(
        "--device",
        type=device,
        default="cpu",
        metavar="NAME",
        help="cuda or cuda:N runs the attention part on that GPU (default: cpu)",
    )
    add("--rounds", type=count, default=15, metavar="N", help="bursts per contender (default: 15)")
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help=f"default: {DEFAULT_MODEL}")
    add(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of the model in the prefix part (default: float32)",
    )
    add(
        "--daemon",
        nargs="?",
        const=True,
        metavar="SOCKET",
        help="time the prefix part through this running kvpagerd too, or the default one",
    )
    add(
        "--pruner",
        default="pyramidinfer",
        metavar="SPEC",
        help="the policy of the pruning part (default: pyramidinfer)",
    )
    add("--quick", action="store_true", help="small sizes, to check that it runs; no targets")


def run(args: argparse.Namespace) -> None:
    if args.device != "cpu" and args.only not in (None, "attention"):
        raise InvalidArgumentError(f"the {args.only} part runs only with --device cpu")
    if PolicyTraits.PRUNES not in policy_traits(args.pruner):
        raise InvalidArgumentError("--pruner takes a policy that prunes, such as pyramidinfer")
    rows = []
    if not args.json:
        print(f"{'name':<44}{'ours ms':>11}{'peer ms':>11}{'ratio':>7}{'target':>8}  baseline")
    for row in _measure_cpu(args) if args.device == "cpu" else _measure_cuda(args):
        rows.append(row)
        if args.json:
            note(f"{row['name']}: {row['ratio']:.2f}")
        else:
            target = "-" if row["target"] is None else f"{row['target']:g}"
            print(
                f"{row['name']:<44}{row['ours_ms']:>11.3f}{row['baseline_ms']:>11.3f}"
                f"{row['ratio']:>7.2f}{target:>8}  {row['baseline']}",
                flush=True,
            )
    if args.json:
        print(json.dumps({"rows": rows}))


def _measure_cuda(args: argparse.Namespace) -> Iterator[Row]:
    from .bench_cuda import decode_row, find_device

    gpu = find_device(args.device)
    for shape in ((2, 100),) if args.quick else _CUDA_SHAPES:
        with plain_memory_errors():
            yield decode_row(
                gpu,
                shape,
                rotation_bytes=1 << 20 if args.quick else _ROTATION_BYTES,
                nr_calls=2 if args.quick else _CUDA_BURST_CALLS,
                nr_rounds=args.rounds,
                target=None if args.quick else 1.0,
            )


def _measure_cpu(args: argparse.Namespace) -> Iterator[Row]:
    thread_counts = (1, 2)[: len(os.sched_getaffinity(0))]
    # First, since a child of a pinned thread would have one CPU. Even small, it is not quick.
    if args.only == "prefix" or not (args.only or args.quick):
        nr_tokens = 96 if args.quick else _PREFIX_TOKENS
        nr_rounds = -(-args.rounds // _BURSTS_PER_PREFIX_ROUND)
        yield from prefix_rows(
            args.model,
            args.dtype,
            nr_tokens,
            thread_counts[-1],
            nr_rounds,
            not args.quick,
            args.daemon,
        )
    if args.only == "prefix":
        return
    if not args.quick:
        # Pins both contenders' threads. OpenMP reads this when torch is imported.
        os.environ.setdefault("OMP_PROC_BIND", "true")
    from .bench_attention import attention_rows, prefill_rows
    from .bench_model import model_rows
    from .bench_pruning import pruning_rows
    from .bench_recall import recall_rows

    if args.only in (None, "attention"):
        for nr_tokens in (256,) if args.quick else _ATTENTION_TOKENS:
            rotation_bytes = 2 << 20 if args.quick else _ROTATION_BYTES
            target = None if args.quick else 3.0
            yield from attention_rows(nr_tokens, rotation_bytes, thread_counts, args.rounds, target)
    if args.only == "prefill" or not (args.only or args.quick):
        nr_tokens, target = (128, None) if args.quick else (_PREFILL_TOKENS, 1.0)
        nr_rounds = -(-args.rounds // _BURSTS_PER_PREFILL_ROUND)
        yield from prefill_rows(nr_tokens, thread_counts[-1], nr_rounds, target)
    if args.only in (None, "model"):
        targets = {32: None} if args.quick else _MODEL_TARGETS
        yield from model_rows(args.model, targets, thread_counts[-1], args.rounds)
    if args.only == "recall" or not (args.only or args.quick):
        lengths = (900,) if args.quick else _RECALL_TOKENS
        yield from recall_rows(args.model, lengths, thread_counts[-1], args.rounds)
    if args.only == "pruning" or not (args.only or args.quick):
        nr_tokens = 256 if args.quick else _PRUNED_TOKENS
        nr_rounds = -(-args.rounds // _BURSTS_PER_PREFILL_ROUND)
        try:
            yield from pruning_rows(
                args.model, args.pruner, nr_tokens, thread_counts[-1], nr_rounds, not args.quick
            )
        except UnsupportedError as error:
            if args.only:
                raise
            note(f"the pruning part is left out: {error}")
