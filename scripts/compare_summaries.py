"""Compares summaries of archived pages on a real model's queries and keys; see docs/recall.md.

Each summary chooses pages for the same queries, beside the same hot tokens. The table gives the
share of the other tokens' attention that it recovers, and the squared error of a layer's output.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from kvpager.cli.common import DEFAULT_MODEL
from kvpager.cli.text_file import read_text
from kvpager.evaluation.passages import Cutter, Task

PAGE, FOLIO, OBSERVED, HOT = 32, 512, 256, 300
READ_SHARES = (0.04, 0.08)
TASK = Task(context=4096, continuation=96, turns=7, cue=8, answer=8)


@dataclass(frozen=True)
class Layer:
    """Keys and values are the prompt's, [head, token, dim]. Queries are [head, row, dim]."""

    keys: Tensor
    values: Tensor
    queries: Tensor
    # Each channel's root mean square over the prompt's last queries, [head, 1, dim].
    query_size: Tensor
    # [head, token]: how much those queries attended to it, and whether that keeps it in RAM.
    influence: Tensor
    is_hot: Tensor
    group: int
    # Over the tokens after the prompt: the log-sum-exp [head, row, 1], and the output.
    later_sum: Tensor
    later_output: Tensor


def _layer(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Layer:
    (heads, _, dim), end = k.shape, TASK.context
    group, q = len(q) // heads, q / dim**0.5

    def rows(at: Tensor) -> tuple[Tensor, Tensor]:
        queries = q[:, at].reshape(heads, -1, dim)
        hidden = torch.arange(k.shape[1]) > at.repeat(group)[:, None]
        return queries, (queries @ k.mT).masked_fill(hidden, -torch.inf)

    observed, logits = rows(torch.arange(end - OBSERVED, end, 4))
    influence = logits.softmax(-1)[..., :end].square().mean(1)
    influence[:, :4] = influence[:, -PAGE:] = 1
    queries, logits = rows(positions)
    size, later = observed.square().mean(1, keepdim=True).sqrt(), logits[..., end:]
    ends = later.logsumexp(-1, keepdim=True), later.softmax(-1) @ v[:, end:]
    return Layer(k[:, :end], v[:, :end], queries, size, influence, influence > 1, group, *ends)


def capture(name: str, text: Path, nr_passages: int) -> list[Layer]:
    seen: list[tuple[Tensor, Tensor, Tensor]] = []

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        seen.append((q[0], k[0], v[0]))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("capture", attend)
    options = {"dtype": torch.float32, "attn_implementation": "capture"}
    model, layers = AutoModelForCausalLM.from_pretrained(name, **options), []
    cutter = Cutter(AutoTokenizer.from_pretrained(name), TASK, seed=0)
    for passage in cutter.cut([(text.name, read_text(str(text), None))], nr_passages):
        seen.clear()
        model(torch.tensor([passage.prompt + passage.stream]), use_cache=False, logits_to_keep=1)
        own = [_layer(*x, TASK.context - 1 + torch.tensor(passage.stops[::6])) for x in seen]
        scores = torch.cat([layer.influence for layer in own])
        least = scores.flatten().topk(HOT * len(scores)).values[-1]
        layers += [replace(layer, is_hot=layer.influence >= least) for layer in own]
    return layers


def _centred(layer: Layer, nr_tokens: int) -> tuple[Tensor, Tensor]:
    blocks = layer.keys.unflatten(1, (-1, nr_tokens))
    centres = blocks.mean(2, keepdim=True).expand_as(blocks).flatten(1, 2)
    return centres, layer.keys - centres


def _noisy(layer: Layer, keys: Tensor, variances: Tensor) -> tuple[Tensor, Tensor]:
    """Estimated logits, and the variances of their errors."""
    return layer.queries @ keys.mT, layer.queries.square() @ variances.mT


def exact(layer: Layer) -> tuple[Tensor, Tensor]:
    return _noisy(layer, layer.keys, torch.zeros_like(layer.keys))


def page_mean(layer: Layer) -> tuple[Tensor, Tensor]:
    centres, rest = _centred(layer, PAGE)
    return _noisy(layer, centres, rest.var(1, keepdim=True).expand_as(rest))


def bounds(layer: Layer) -> tuple[Tensor, Tensor]:
    """As weights, bounds are far too large, so Quest only ranks by them."""
    pages, q = layer.keys.unflatten(1, (-1, PAGE)), layer.queries
    tops = q.clamp(min=0) @ pages.amax(2).mT + q.clamp(max=0) @ pages.amin(2).mT
    tops = tops.unflatten(1, (layer.group, -1)).amax(1).repeat(1, layer.group, 1)
    logits = -tops.argsort(-1, descending=True).argsort(-1).add(1).log()
    logits = logits.repeat_interleave(PAGE, -1) + layer.later_sum.amax() + 30
    return logits, torch.zeros_like(logits)


def plain_signs(layer: Layer) -> tuple[Tensor, Tensor]:
    centres, rest = _centred(layer, FOLIO)
    coded = rest.sign() * rest.abs().mean(1, keepdim=True)
    return _noisy(layer, centres + coded, (rest - coded).var(1, keepdim=True).expand_as(rest))


def sketch(layer: Layer, bits: float = 1, centre: int = FOLIO) -> tuple[Tensor, Tensor]:
    centres, rest = _centred(layer, centre)
    scales, turn = (rest.std(1, keepdim=True) / layer.query_size).sqrt(), torch.ones(1, 1)
    while len(turn) < rest.shape[-1]:
        turn = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), turn) / 2**0.5
    turned = rest / scales @ turn
    coded = turned.sign() * turned.abs().mean(-1, keepdim=True)
    if bits == 2:
        step = turned.square().mean(-1, keepdim=True).sqrt()
        coded = ((turned / step).floor().clamp(-2, 1) + 0.5) * step
    coded[..., int(bits * len(turn)) :] = 0
    noise = (turned - coded).square().mean(-1, keepdim=True)
    return _noisy(layer, centres + coded @ turn * scales, noise * scales.square())


def packed(layer: Layer) -> Layer:
    """Similar keys share pages: each folio is halved along its main axis, again and again."""
    points = (layer.keys * layer.query_size).unflatten(1, (-1, FOLIO)).flatten(0, 1)
    order = torch.arange(TASK.context).repeat(len(layer.keys)).view(-1, FOLIO)
    while (size := points.shape[1]) > PAGE:
        points = points - points.mean(1, keepdim=True)
        axis = torch.linalg.eigh(points.mT @ points).eigenvectors[..., -1:]
        ranks = (points @ axis).argsort(1)
        points = points.take_along_dim(ranks, 1).view(-1, size // 2, points.shape[-1])
        order = order.take_along_dim(ranks[..., 0], 1).view(-1, size // 2)
    order = order.view(len(layer.keys), -1)
    keys, values = (x.take_along_dim(order[..., None], 1) for x in (layer.keys, layer.values))
    return replace(layer, keys=keys, values=values, is_hot=layer.is_hot.gather(1, order))


@dataclass(frozen=True)
class Method:
    estimate: Callable[[Layer], tuple[Tensor, Tensor]]
    # For each token, at a head size of 64.
    nr_bytes: float
    stand_in: str = ""
    arrange: Callable[[Layer], Layer] = lambda layer: layer


METHODS = {
    "exact weights": Method(exact, 128),
    "mean key of a page": Method(page_mean, 4),
    "least and greatest of a page (Quest)": Method(bounds, 8),
    "sign of each channel": Method(plain_signs, 8.25),
    "sketch of half a bit": Method(lambda layer: sketch(layer, 0.5), 5.25),
    "sketch, with one centre": Method(lambda layer: sketch(layer, 1, TASK.context), 9),
    "sketch": Method(sketch, 9.25),
    "sketch of two bits": Method(lambda layer: sketch(layer, 2), 17.25),
    "sketch, and the head's mean value": Method(sketch, 9.25, "head"),
    "sketch, and each page's mean value": Method(sketch, 13.25, "page"),
    "sketch, the head's mean, and similar keys packed": Method(sketch, 10.5, "head", packed),
    "sketch, the head's mean, and no hot tokens": Method(
        sketch, 9.25, "head", lambda layer: replace(layer, is_hot=layer.influence >= 1)
    ),
}


def _by_page(tokens: Tensor) -> Tensor:
    return tokens.reshape(*tokens.shape[:-1], -1, PAGE).sum(-1)


def judge(layer: Layer, method: Method) -> tuple[Tensor, Tensor]:
    """Each page's score, [head, query, page], and each row's estimate of its mass."""
    cold = ~layer.is_hot[:, None]
    hot_sum = exact(layer)[0].masked_fill(cold, -torch.inf).logsumexp(-1, keepdim=True)
    hot_sum = hot_sum.logaddexp(layer.later_sum).double()
    logits, variances = method.estimate(layer)
    masses = _by_page((logits + variances / 4 - hot_sum).exp() * cold)
    energies = _by_page((2 * (logits - hot_sum) + variances).exp() * cold)
    cap = masses.topk(8).values[..., -1:].clamp(min=1)
    total = 1 + masses.minimum(cap).sum(-1, keepdim=True)
    scores = (energies / total.square()).unflatten(1, (layer.group, -1)).sum(1)
    return scores, masses * hot_sum.exp()


def attend(layer: Layer, method: Method, chosen: Tensor, masses: Tensor) -> tuple[float, ...]:
    """The cold tokens' mass that was read, all of it, and the relative squared error."""
    chosen, cold = chosen.repeat(1, layer.group, 1), ~layer.is_hot[:, None]
    weights, values = exact(layer)[0].double().exp(), layer.values.double()
    later = layer.later_sum.double().exp()
    read = weights * (chosen.repeat_interleave(PAGE, -1) | ~cold)
    total, read_total = (x.sum(-1, keepdim=True) + later for x in (weights, read))
    expected = masses * chosen
    shortfall = read_total / (read_total + (expected - _by_page(read * cold)).sum(-1, keepdim=True))
    skipped = 0.6 * bool(method.stand_in) * (masses - expected) * shortfall.clamp(max=1)
    means = values.unflatten(1, (-1, PAGE)).mean(2)
    means = means if method.stand_in == "page" else means.mean(1, keepdim=True).expand_as(means)
    output = read @ values + later * layer.later_output + skipped @ means
    output = output / (read_total + skipped.sum(-1, keepdim=True))
    full = (weights @ values + later * layer.later_output) / total
    error = (output - full).square().sum() / full.square().sum()
    return float((read * cold / total).sum()), float((weights * cold / total).sum()), float(error)


def measure(layers: list[Layer], method: Method) -> list[str]:
    layers = [method.arrange(layer) for layer in layers]
    judged = [judge(layer, method) for layer in layers]
    scores, cells = torch.cat([own.flatten() for own, _ in judged]), []
    for share in READ_SHARES:
        least = scores.topk(round(share * len(scores))).values[-1]
        pairs = zip(layers, judged, strict=True)
        sums = [attend(layer, method, own >= least, masses) for layer, (own, masses) in pairs]
        read, cold, error = torch.tensor(sums).mean(0).tolist()
        cells += [f"{read / cold:.0%}", f"{1000 * error:.1f}"]
    return cells


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="its head size a power of two")
    parser.add_argument("--passages", type=int, default=2)
    args = parser.parse_args()
    layers = capture(args.model, args.text, args.passages)
    columns = [f"{what} at {share:.0%}" for share in READ_SHARES for what in ("Mass", "Error")]
    print(f"| Summary | Bytes | {' | '.join(columns)} |\n|{'---|' * (2 + len(columns))}")
    for name, method in METHODS.items():
        cells = " | ".join(measure(layers, method))
        print(f"| {name} | {method.nr_bytes:g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
