"""A whole model's decode step with a PagedCache in RAM, against DynamicCache and the floor."""

import contextlib
import functools
import mmap
import timeit
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, Cache, DynamicCache

from ..errors import InvalidArgumentError, PagerError
from ..transformers import PagedCache
from .common import load_model, note
from .timing import Row, compare, time_each

_BURST_TOKENS = 4
_CHUNK_TOKENS = 512
_NO_ATTENTION = "kvpager_none"
# A step may take 15% longer than the floor.
_FLOOR_TARGET = 1 / 1.15


class _Decoder:
    """Decodes the last few of `ids` in each burst, and then takes them back."""

    def __init__(self, model: Any, cache: Cache, ids: torch.Tensor) -> None:
        self._model = model
        self._cache = cache
        self._tokens = ids[:, -_BURST_TOKENS:].split(1, dim=1)
        for chunk in ids[:, :-_BURST_TOKENS].split(_CHUNK_TOKENS, dim=1):
            self._forward(chunk)
        cache.activate_past_recording()

    @torch.no_grad()
    def _forward(self, ids: torch.Tensor) -> None:
        self.logits: torch.Tensor = self._model(ids, cache=self._cache, logits_to_keep=1).logits

    def burst(self) -> float:
        seconds = time_each(lambda i: self._forward(self._tokens[i]), _BURST_TOKENS)
        self._cache.crop(-_BURST_TOKENS)
        return seconds


def _attend_to_nothing(module: object, query: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, None]:
    return query.transpose(1, 2), None


def _fastest_reader(len_bytes: int) -> tuple[float, Callable[[], object]]:
    """A function that reads that much memory, and the seconds that it takes."""
    # Huge pages, as the pager's frames have.
    memory = mmap.mmap(-1, len_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.float32).fill_(1)
    readers: list[Callable[[], object]] = [data.sum]
    # A core reads faster from several places at once, as it does for a matrix's rows.
    for width in 1 << 10, 1 << 13, 1 << 16:
        if nr_rows := len(data) // width:
            matrix = data[: nr_rows * width].view(nr_rows, width)
            readers.append(functools.partial(torch.mv, matrix, torch.ones(width)))
    trials = [(timeit.timeit(read, number=1), read) for _ in range(5) for read in readers]
    return min(trials, key=lambda trial: trial[0])


class _Floor:
    """What no cache can beat: a step without attention, and reading as many bytes as the KV has."""

    def __init__(self, model: Any, ids: torch.Tensor, kv_bytes: int) -> None:
        AttentionInterface.register(_NO_ATTENTION, _attend_to_nothing)
        self._model, self._token = model, ids[:, -1:]
        self.read_bytes = kv_bytes
        self.read_seconds, self._read = _fastest_reader(kv_bytes)

    @torch.no_grad()
    def _step(self, _: int) -> None:
        self._model(self._token, use_cache=False, logits_to_keep=1)
        self._read()

    def burst(self) -> float:
        config = self._model.config
        usual, config._attn_implementation = config._attn_implementation, _NO_ATTENTION
        try:
            return time_each(self._step, _BURST_TOKENS)
        finally:
            config._attn_implementation = usual


def model_rows(
    name: str, targets: Mapping[int, float | None], nr_threads: int, nr_rounds: int
) -> Iterator[Row]:
    torch.set_num_threads(nr_threads)
    model = load_model(name, "float32")
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "max_position_embeddings", max(targets)) < max(targets):
        raise InvalidArgumentError(f"the benchmark needs a model that takes {max(targets)} tokens")
    generator = torch.Generator().manual_seed(0)
    for nr_tokens, target in targets.items():
        note(f"filling both caches with {nr_tokens} tokens")
        ids = torch.randint(config.vocab_size, (1, nr_tokens), generator=generator)
        with PagedCache(model) as cache:
            ours = _Decoder(model, cache, ids)
            peer = _Decoder(model, DynamicCache(config=model.config), ids)
            times = compare(ours.burst, peer.burst, nr_rounds)
            floor = None
            if nr_tokens == max(targets):
                floor = _Floor(model, ids, cache.stats()["cache_logical_bytes"])
                floor_times = compare(ours.burst, floor.burst, nr_rounds)
        difference = float((ours.logits - peer.logits).abs().max())
        if not difference < 1e-2:
            raise PagerError(f"the two caches' logits differ by {difference:.3g}")
        yield {
            "name": f"model decode f32, {nr_tokens} tokens",
            "baseline": f"DynamicCache, {model.config._attn_implementation}",
            "target": target,
            **times,
            "model": name,
            "threads": nr_threads,
            "logit_difference": difference,
        }
        if floor:
            yield {
                "name": f"model decode f32, {nr_tokens} tokens, floor",
                "baseline": "no attention, and one read of the KV's bytes",
                "target": target and round(_FLOOR_TARGET, 3),
                **floor_times,
                "model": name,
                "threads": nr_threads,
                "read_gb_per_s": floor.read_bytes / floor.read_seconds / 1e9,
            }
