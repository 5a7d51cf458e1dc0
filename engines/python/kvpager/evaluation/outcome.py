"""What one cache did on one passage, and the tally that collects it step by step."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .passages import Passage

if TYPE_CHECKING:
    import torch


@dataclass
class Outcome:
    # For each token of the continuation, in nats.
    losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    # For each token of the answers, turn after turn: whether it was the model's first choice.
    copied: list[bool] = field(default_factory=list)
    # The largest footprint, as a share of a dense 16-bit cache of the tokens seen, and in bytes.
    decode_share: float = 0.0
    decode_bytes: int = 0
    # These are None for a peer, as is a pruned prefill's time. Times are CPU time in the library.
    prefill_share: float | None = None
    prefill_seconds: float | None = None
    seconds_per_token: float | None = None
    # Summed over the steps of one token: what recall read back, and what lay spilled.
    read_bytes: int = 0
    spilled_bytes: int = 0


class Tally:
    """Scores a row's logits. The reference's tally must be given each step's first."""

    def __init__(self, name: str, passage: Passage, reference: "Tally | None") -> None:
        self.name, self.passage, self.outcome = name, passage, Outcome()
        self._is_reference = reference is None
        self._expected: list[torch.Tensor] = [] if reference is None else reference._expected

    def add_logits(self, logits: "torch.Tensor") -> None:
        outcome = self.outcome
        step = len(outcome.losses) + len(outcome.copied)
        target = self.passage.stream[self.passage.stops[step]]
        if step >= self.passage.task.continuation:
            outcome.copied.append(int(logits.argmax()) == target)
            return
        actual = logits.double().log_softmax(-1).float()
        if self._is_reference:
            self._expected.append(actual)
        expected = self._expected[step]
        # A token that the reference rules out adds nothing, where the product would give NaN.
        terms = (expected.exp() * (expected - actual)).masked_fill(expected.isneginf(), 0)
        outcome.losses.append(-float(actual[target]))
        outcome.divergences.append(float(terms.sum().clamp(min=0)))

    def add_size(self, nr_bytes: int, dense_bytes: int) -> None:
        self.outcome.decode_share = max(self.outcome.decode_share, nr_bytes / dense_bytes)
        self.outcome.decode_bytes = max(self.outcome.decode_bytes, nr_bytes)
