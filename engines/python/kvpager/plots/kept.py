"""A map of what each layer and KV head holds: at which precision, and in which tier."""

import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ..transformers import PagedCache

# Code 0 is a token that the head no longer holds.
_GONE = {"evicted": "#ffffff"}
_BITS = {2: "#f6c445", 4: "#3fae7a", 8: "#2c6fb3", 16: "#3b1466", 32: "#000000"}
_LATENT_BITS = {2: "#f9a3a0", 4: "#e8575f", 8: "#b5179e", 16: "#9c8fd9", 32: "#777777"}
_TIERS = {"ram": "#2c6fb3", "disk": "#e0662b"}


def _codes(cache: PagedCache) -> tuple[torch.Tensor, list[int]]:
    """[keys, values or tier][head of all layers][position], and each layer's first head."""
    heads: list[torch.Tensor] = []
    firsts, nr_tokens = [], cache.get_seq_length()
    widths = torch.tensor(list(_BITS))
    for layer, nr_heads in enumerate(cache.kv_heads):
        firsts.append(len(heads))
        for head in range(nr_heads):
            kept, codes = cache.kept(layer, head), torch.zeros(3, nr_tokens, dtype=torch.long)
            tiers = torch.tensor(
                [list(_TIERS).index(tier) for tier in kept.tiers], dtype=torch.long
            )
            bits = (
                torch.bucketize(x, widths) + len(_BITS) * kept.latent
                for x in (kept.key_bits, kept.value_bits)
            )
            codes[:, kept.positions] = 1 + torch.stack([*bits, tiers])
            heads.append(codes)
    return torch.stack(heads, 1), firsts


def _draw(axes: Axes, title: str, codes: torch.Tensor, colours: dict[str, str]) -> None:
    colours = _GONE | colours
    palette = ListedColormap(list(colours.values()))
    axes.imshow(
        codes.numpy(),
        cmap=palette,
        vmin=-0.5,
        vmax=palette.N - 0.5,
        aspect="auto",
        interpolation="nearest",
    )
    shares = codes.flatten().bincount(minlength=palette.N) / codes.numel()
    patches = [
        Patch(facecolor=colour, edgecolor="grey", label=f"{name}: {share:.1%}")
        for (name, colour), share in zip(colours.items(), shares.tolist(), strict=True)
        if share
    ]
    axes.legend(
        handles=patches,
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        alignment="left",
    )


def draw_kept(cache: PagedCache, title: str) -> Figure:
    """Draws the cache's first row."""
    (keys, values, tiers), firsts = _codes(cache)
    bits = {f"{width} bits": colour for width, colour in _BITS.items()}
    bits |= {f"latent, {width} bits": colour for width, colour in _LATENT_BITS.items()}
    panels = [("keys", keys, bits), ("values", values, bits), ("tier", tiers, _TIERS)]
    if torch.equal(keys, values):
        panels[:2] = [("keys and values", keys, bits)]
    figure = Figure(figsize=(12, 3.2 * len(panels)), layout="constrained")
    stride = len(firsts) // 8 + 1
    for axes, panel in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
        _draw(axes, *panel)
        axes.set_yticks(firsts[::stride], map(str, range(0, len(firsts), stride)))
        axes.set_ylabel("layer, one line for each KV head")
    axes.set_xlabel("position")
    stats = cache.stats()
    share = stats["cache_footprint_bytes"] / stats["cache_dense_16bit_bytes"]
    figure.suptitle(f"{title}: in RAM, {share:.1%} of a dense 16-bit cache", parse_math=False)
    return figure
