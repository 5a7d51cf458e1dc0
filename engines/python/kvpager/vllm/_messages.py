"""What the scheduler and the workers tell each other. It travels with vLLM's own steps."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)


class Adapter(NamedTuple):
    """A LoRA adapter as a request names it."""

    id: int
    name: str
    path: str


@dataclass
class Job:
    """Consecutive blocks of one request, which every rank looks up, loads or saves."""

    id: int
    request_id: str
    adapter: Adapter | None
    parent: bytes
    keys: list[bytes]
    # Where the blocks lie in the KV cache. A lookup has none.
    block_ids: list[int]


@dataclass
class Orders(KVConnectorMetadata):
    lookups: list[Job] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    # The step runs no model, so waiting for a transfer holds up nothing.
    is_idle: bool = False


@dataclass
class Replies(KVConnectorWorkerMetadata):
    """For each rank that has ended a lookup or a save: the job, and its leading blocks cached."""

    ended: list[tuple[int, int]]

    def aggregate(self, other: "Replies") -> "Replies":
        return Replies(self.ended + other.ended)
