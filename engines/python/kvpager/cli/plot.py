"""Draw quality against memory from eval's report, or a map of what a policy keeps."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InvalidArgumentError
from ..evaluation.passages import encode, text_start
from ..policy import check_policy
from .common import DEFAULT_MODEL, count, fit_context, load_model, load_tokenizer, note, size
from .report_file import read_report
from .text_file import read_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", help=f"the picture: {', '.join(_FORMATS)}")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--report", metavar="FILE", help="draw quality against memory, from eval --json")
    add("--text", metavar="FILE", help="draw what each layer and head keeps of this text")
    add = parser.add_argument_group("with --text").add_argument
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help=f"default: {DEFAULT_MODEL}")
    add("--encoding", metavar="NAME", help="of the text (default: detected)")
    add("--policy", default="auto:ratio=10", metavar="SPEC", help="default: auto:ratio=10")
    add("--context", type=count, default=2048, metavar="N", help="most tokens (default: 2048)")
    add("--ram", type=size, metavar="SIZE", help="the cache's budget (default: half of memory)")
    add("--disk", metavar="DIR", help="folder for swap (default: no disk tier)")


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser()
    if out.suffix.lower() not in _FORMATS:
        raise InvalidArgumentError(f"--out must end in one of {', '.join(_FORMATS)}")
    if not out.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {out}: no such folder")
    if args.report is None:
        figure = _kept_map(args)
    else:
        report = read_report(args.report)
        from ..plots.quality import draw_quality

        figure = draw_quality(report)
    figure.savefig(out, dpi=130)
    if args.json:
        print(json.dumps({"out": str(out)}))
    else:
        note(f"wrote {out}")


def _kept_map(args: argparse.Namespace) -> "Figure":
    check_policy(args.policy)
    text = read_text(args.text, args.encoding)

    import torch

    from ..plots.kept import draw_kept
    from ..transformers import PagedCache

    tokenizer = load_tokenizer(args.model)
    ids = torch.tensor([(text_start(tokenizer) + encode(tokenizer, text))[: args.context]])
    model = load_model(args.model, "float32")
    fit_context(model.config.get_text_config(decoder=True), ids.shape[1], 1, args.policy)
    with PagedCache(
        model, args.ram, args.disk, args.policy, tokenizer=tokenizer, reuse=False
    ) as cache:
        mask = torch.ones_like(ids)
        model.generate(
            ids,
            attention_mask=mask,
            cache=cache,
            max_new_tokens=1,
            do_sample=False,
            num_beams=1,
            pad_token_id=0,
        )
        return draw_kept(cache, f"{args.policy} on {args.model}")
