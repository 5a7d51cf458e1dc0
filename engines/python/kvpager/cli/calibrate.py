"""Write the low-rank projections that the cskv and lorc policies read."""

import argparse
import json
import math
import sys
import time
from typing import Any

from ..calibration import destination
from ..errors import InvalidArgumentError
from .common import (
    count,
    count_or_zero,
    device,
    format_size,
    load_config,
    load_model,
    load_tokenizer,
    note,
    plain_memory_errors,
)
from .text_file import read_text

_NR_TOKENS = 8192
_NR_STEPS = 100
# Between lines of progress, where each takes a line of its own.
_REPORT_SECONDS = 10


def _fraction(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a fraction above 0 and at most 1, such as 0.5 or 50%"
        )
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the model hub, or a folder")
    add(
        "--method",
        required=True,
        choices=("lorc", "cskv"),
        help="lorc needs only the weights; cskv trains on --text, and loses far less",
    )
    add(
        "--keep",
        required=True,
        type=_fraction,
        metavar="FRACTION",
        help="of the cache's elements: 0.2 saves 80%%, and 1 is full rank",
    )
    add("--out", required=True, metavar="FILE", help="the safetensors file to write")
    add("--text", metavar="FILE", help="plain text for cskv to train on; - is standard input")
    add("--encoding", metavar="NAME", help="of the text (default: detected)")
    add("--tokens", type=count, metavar="N", help=f"to train on (default: {_NR_TOKENS})")
    add(
        "--steps",
        type=count_or_zero,
        metavar="N",
        help=f"of training, at most; 0 writes the initialization (default: {_NR_STEPS})",
    )
    add("--seed", type=count_or_zero, metavar="N", help="for cskv (default: 0)")
    add("--threads", type=count, metavar="N", help="default: torch's choice")
    add("--device", type=device, metavar="NAME", help="for the model: cpu (default), cuda, cuda:N")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16", "auto"),
        default="float32",
        help="to load the model in; the file serves all (default: float32)",
    )


def run(args: argparse.Namespace) -> None:
    if args.method == "cskv" and args.text is None:
        raise InvalidArgumentError("cskv trains on a text: name one with --text")
    for option in "text", "encoding", "tokens", "steps", "seed":
        if args.method == "lorc" and getattr(args, option) is not None:
            note(f"lorc reads only the weights, so --{option} has no effect")
    path = destination.check(args.out)
    text = read_text(args.text, args.encoding) if args.method == "cskv" else None
    started = time.perf_counter()
    with plain_memory_errors():
        data, result = _calibrate(args, text)
    destination.write(path, data)
    result |= {"out": args.out, "file_bytes": len(data), "seconds": time.perf_counter() - started}
    print(json.dumps(result) if args.json else _summary(result))


def _calibrate(args: argparse.Namespace, text: str | None) -> tuple[bytes, dict[str, Any]]:
    from ..calibration import cskv, file, lorc
    from ..calibration.ranks import budget
    from ..calibration.sites import SIDES, find_sites
    from ..transformers._weights_id import weights_id

    passages = None if text is None else _passages(args, text)
    model = _model(args)
    sites = find_sites(model)
    budget(sites, args.keep)
    result: dict[str, Any] = {"model": args.model, "method": args.method, "keep": args.keep}
    if passages is None:
        projections = lorc.fit(sites, args.keep, _Progress())
    else:
        fitted = cskv.fit(
            model,
            sites,
            args.keep,
            *passages,
            nr_steps=_NR_STEPS if args.steps is None else args.steps,
            seed=(args.seed or 0) % 2**64,
            progress=_Progress(),
        )
        projections = fitted.projections
        result |= {
            "training_tokens": passages[0].nr_tokens,
            "held_out_tokens": passages[1].nr_tokens,
            "initial_loss": fitted.initial_loss,
            "trained_loss": fitted.trained_loss,
        }
    result |= {
        "weights": weights_id(model),
        "kept": sum(x.rank for x in projections.values()) / sum(site.width for site in sites),
        "ranks": {side: [projections[x].rank for x in sites if x.side == side] for side in SIDES},
    }
    return file.encode(projections, args.method, args.model, result["weights"]), result


def _passages(args: argparse.Namespace, text: str) -> Any:
    from ..calibration.passages import split, tokenize

    config = load_config(args.model).get_text_config(decoder=True)
    nr_tokens = args.tokens or _NR_TOKENS
    start, ids = tokenize(load_tokenizer(args.model), text, nr_tokens)
    if not ids:
        raise InvalidArgumentError("the text has no tokens: does the model have a tokenizer?")
    return split(start, ids, nr_tokens, getattr(config, "max_position_embeddings", None))


def _model(args: argparse.Namespace) -> Any:
    import torch

    if args.threads:
        torch.set_num_threads(args.threads)
    target = torch.device(args.device or "cpu")
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise InvalidArgumentError(f"torch has no device {args.device}")
    return load_model(args.model, args.dtype).requires_grad_(False).to(target)


class _Progress:
    def __init__(self) -> None:
        self._stage = ""
        self._reported = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if sys.stderr.isatty():
            end = "\n" if done == total else ""
            print(f"\rkvpager: {stage}: {done}/{total}", end=end, file=sys.stderr, flush=True)
        elif stage != self._stage or done == total or now - self._reported > _REPORT_SECONDS:
            note(f"{stage}: {done}/{total}")
            self._stage, self._reported = stage, now


def _summary(result: dict[str, Any]) -> str:
    lines = [
        f"wrote {result['out']} ({format_size(result['file_bytes'])}), which keeps "
        f"{result['kept']:.1%} of the cache's elements"
    ]
    for side, ranks in result["ranks"].items():
        lines.append(f"ranks of {side}: {' '.join(map(str, ranks))}")
    if "trained_loss" in result:
        lines.append(
            f"loss on {result['held_out_tokens']} held-out tokens: {result['initial_loss']:.4f} "
            f"at first, {result['trained_loss']:.4f} after training on {result['training_tokens']}"
        )
    lines.append(f"use it with --policy {result['method']}:projections={result['out']}")
    return "\n".join(lines)
