"""A whole model's decode step with a tenth of its cache in RAM, and what that reads from disk."""

import contextlib
import pydoc_data.topics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .._batch import seq_stats
from ..errors import InvalidArgumentError
from ..evaluation.engine import Engine
from ..evaluation.passages import encode
from ..evaluation.replay import Recording, replay
from ..pager import Pager
from .common import load_model, load_tokenizer, note
from .swap_folder import default_swap_folder
from .timing import Row, compare, time_each

_POLICY = "auto:ratio=10"
_FULL_POLICY = "keep:quant=bf16"
_BURST_TOKENS = 4
# Less would not hold the tables and buffers of a pager that streams.
_MIN_RAM_BYTES = 2 << 20


def _device_read_bytes() -> int:
    """As the kernel counts them. 0 where it does not."""
    with contextlib.suppress(OSError):
        fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(fields["read_bytes"])
    return 0


class _Decoder:
    """Goes on through a text, a few tokens in each burst."""

    def __init__(self, engine: Engine, store: Any, prompt: Recording, text: Sequence[int]) -> None:
        self._engine, self._store = engine, store
        self._tokens = iter(text)
        self.nr_steps = self.read_bytes = self.device_bytes = self.spilled_bytes = 0
        replay(prompt, store)
        engine.compress(store)

    def stats(self) -> Any:
        return seq_stats(self._store.batch.seqs[0])

    def _step(self, _: int) -> None:
        self._engine.decode(self._store, torch.tensor([[next(self._tokens)]]))
        self._engine.compress(self._store)

    def burst(self) -> float:
        pager = self._engine.pager
        self.nr_steps += _BURST_TOKENS
        self.spilled_bytes += _BURST_TOKENS * self.stats().spilled_bytes
        self.read_bytes -= pager.stats()["disk_read_bytes"]
        self.device_bytes -= _device_read_bytes()
        seconds = time_each(self._step, _BURST_TOKENS)
        self.device_bytes += _device_read_bytes()
        self.read_bytes += pager.stats()["disk_read_bytes"]
        return seconds


@torch.no_grad()
def _rows(model: Any, tokenizer: Any, ids: list[int], nr_tokens: int, nr_rounds: int) -> list[Row]:
    with contextlib.ExitStack() as stack:

        def open_store(policy: str, **options: Any) -> tuple[Engine, Any]:
            engine = Engine(model, tokenizer, [policy], stack.enter_context(Pager(**options)))
            return engine, stack.enter_context(engine.store(policy))

        engine, store = open_store("exact")
        prompt, text = engine.record(store, ids[:nr_tokens]), ids[nr_tokens:]
        ours = _Decoder(*open_store(_POLICY, disk=default_swap_folder()), prompt, text)
        ram = max(ours.stats().footprint_bytes, _MIN_RAM_BYTES)
        peers: dict[str, dict[str, Any]] = {
            "streamed through the same RAM": {"ram": ram, "disk": default_swap_folder()},
            "all in RAM": {},
        }
        rows = []
        for place, options in peers.items():
            peer = _Decoder(*open_store(_FULL_POLICY, **options), prompt, text)
            rows.append(
                {
                    "name": f"model decode {_POLICY}, {nr_tokens} tokens",
                    "baseline": f"16 bits, {place}",
                    "target": None,
                    **compare(ours.burst, peer.burst, nr_rounds),
                }
            )
        reads = {
            "compression": ours.stats().dense_16bit_bytes / ours.stats().footprint_bytes,
            "read_bytes_per_token": ours.read_bytes / ours.nr_steps,
            "device_read_bytes_per_token": ours.device_bytes / ours.nr_steps,
            "read_share": ours.read_bytes / max(ours.spilled_bytes, 1),
        }
        note(f"a step read {reads['read_share']:.1%} of the spilled bytes")
        return [row | reads for row in rows]


def recall_rows(
    name: str, lengths: Sequence[int], nr_threads: int, nr_rounds: int
) -> Iterator[Row]:
    torch.set_num_threads(nr_threads)
    model, tokenizer = load_model(name, "float32"), load_tokenizer(name)
    nr_needed = max(lengths) + 2 * (nr_rounds + 1) * _BURST_TOKENS
    config = model.config.get_text_config(decoder=True)
    # What attention reads depends on the text, so it is real: the manual that Python carries.
    ids = encode(tokenizer, "\n".join(pydoc_data.topics.topics.values())[: 16 * nr_needed])
    if min(getattr(config, "max_position_embeddings", nr_needed), len(ids)) < nr_needed:
        raise InvalidArgumentError(
            f"the benchmark needs a model that takes {nr_needed} tokens; fewer --rounds need fewer"
        )
    for nr_tokens in lengths:
        note(f"filling the caches with {nr_tokens} tokens")
        for row in _rows(model, tokenizer, ids, nr_tokens, nr_rounds):
            yield row | {"model": name, "threads": nr_threads}
