"""The scheduler's half: decides which blocks are looked up, loaded and saved.

It holds no pager and never waits. The workers answer its lookups with the output of a step.

Invariants:
 S1. Loads end before their request runs, so nothing is computed from a block that failed.
 S2. A save holds a reference to its blocks until every rank has read them. They outlive their
     request's end or preemption, and are not handed out meanwhile.
 S3. A request loads once for each time it is admitted, so a failed load is not tried forever.
"""

import itertools
import secrets
from dataclasses import dataclass, field

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ._messages import Adapter, Job, Orders, Replies

# Saves that are slower than the model must leave it room to run.
_MAX_HELD_SHARE = 0.5


@dataclass
class _Progress:
    """Of one request, since it was last preempted."""

    request: Request
    nr_preemptions: int
    epoch: bytes
    is_looked_up: bool = False
    # Leading blocks that all ranks have. None until they have answered.
    nr_found: int | None = None
    has_loaded: bool = False
    # Leading blocks that are cached, or on their way there.
    nr_saved: int = 0


@dataclass
class _Pending:
    job: Job
    progress: _Progress
    answers: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, config: VllmConfig, block_tokens: int) -> None:
        self.pool: BlockPool | None = None
        self._block_tokens = block_tokens
        self._nr_ranks: int = config.parallel_config.world_size
        self._loads: bool = config.kv_transfer_config.is_kv_consumer
        self._saves: bool = config.kv_transfer_config.is_kv_producer
        # Answers for the far end of a long queue would be stale by the time of their use.
        self._max_lookups: int = config.scheduler_config.max_num_seqs
        self._requests: dict[str, _Progress] = {}
        self._lookups: dict[int, _Pending] = {}
        self._held: dict[int, _Pending] = {}
        self._nr_held_blocks = 0
        self._orders = Orders()
        self._job_ids = itertools.count()
        self._epoch = b""
        if config.weight_transfer_config is not None:
            self.start_epoch()

    def start_epoch(self) -> None:
        """The weights may no longer be their files', so later blocks are this engine's alone."""
        self._epoch = secrets.token_bytes(16)

    def match(self, request: Request, nr_computed_tokens: int) -> int | None:
        """Tokens that can be loaded after the computed ones, or None if it is not known yet."""
        progress = self._progress(request)
        if not self._loads or progress.has_loaded or not request.block_hashes:
            return 0
        if not progress.is_looked_up and len(self._lookups) < self._max_lookups:
            job = self._job(progress, 0, len(request.block_hashes), [])
            self._orders.lookups.append(job)
            self._lookups[job.id] = _Pending(job, progress)
            progress.is_looked_up = True
        nr_wanted = self._nr_loadable(request)
        if nr_wanted * self._block_tokens <= nr_computed_tokens:
            return 0
        if progress.nr_found is None:
            return None
        return max(0, min(progress.nr_found, nr_wanted) * self._block_tokens - nr_computed_tokens)

    def admit(self, request: Request, block_ids: list[int], nr_external_tokens: int) -> None:
        progress = self._progress(request)
        if nr_external_tokens:
            end = min(progress.nr_found or 0, self._nr_loadable(request))
            start = end - nr_external_tokens // self._block_tokens
            self._orders.loads.append(self._job(progress, start, end, block_ids))
            progress.has_loaded = True

    def take_orders(self, step: SchedulerOutput) -> Orders:
        if self._saves:
            for request_id in step.num_scheduled_tokens:
                self._plan_save(self._requests[request_id], step)
        orders, self._orders = self._orders, Orders()
        orders.is_idle = not step.total_num_scheduled_tokens
        return orders

    def receive(self, replies: Replies) -> None:
        for job_id, nr_blocks in replies.ended:
            pending = self._lookups.get(job_id) or self._held[job_id]
            pending.answers.append(nr_blocks)
            if len(pending.answers) < self._nr_ranks:
                continue
            if self._lookups.pop(job_id, None):
                progress = pending.progress
                progress.nr_found = min(pending.answers)
                progress.nr_saved = max(progress.nr_saved, progress.nr_found)
            else:
                self._release(self._held.pop(job_id).job)

    def forget(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)

    @property
    def is_saving(self) -> bool:
        return bool(self._held)

    def _nr_loadable(self, request: Request) -> int:
        """The last token is always computed, for its logits."""
        return int(min((request.num_tokens - 1) // self._block_tokens, len(request.block_hashes)))

    def _progress(self, request: Request) -> _Progress:
        progress = self._requests.get(request.request_id)
        if (
            progress is None
            or progress.nr_preemptions != request.num_preemptions
            # One that holds blocks of the earlier weights stays in their epoch, and saves no more.
            or (progress.epoch != self._epoch and not request.num_computed_tokens)
        ):
            progress = _Progress(request, request.num_preemptions, self._epoch)
            self._requests[request.request_id] = progress
        return progress

    def _plan_save(self, progress: _Progress, step: SchedulerOutput) -> None:
        request = progress.request
        assert self.pool is not None
        nr_before = request.num_computed_tokens
        nr_after = nr_before + step.num_scheduled_tokens[request.request_id]
        # What is computed although the lookup found it has failed to load.
        start = progress.nr_saved = min(progress.nr_saved, nr_before // self._block_tokens)
        room = int(self.pool.num_gpu_blocks * _MAX_HELD_SHARE) - self._nr_held_blocks
        # Draft tokens have no hashes, so a block with one that may be rejected is left for later.
        end = min(nr_after // self._block_tokens, len(request.block_hashes), start + room)
        if end <= start or progress.epoch != self._epoch:
            return
        (block_ids,) = step.kv_connector_block_state.get_block_ids(request.request_id)
        job = self._job(progress, start, end, block_ids)
        self.pool.touch([self.pool.blocks[x] for x in job.block_ids])
        self._nr_held_blocks += len(job.block_ids)
        self._held[job.id] = _Pending(job, progress)
        self._orders.saves.append(job)
        progress.nr_saved = end

    def _release(self, job: Job) -> None:
        assert self.pool is not None
        # The tail first, which is the order in which vLLM evicts them.
        self.pool.free_blocks(self.pool.blocks[x] for x in reversed(job.block_ids))
        self._nr_held_blocks -= len(job.block_ids)

    def _job(self, progress: _Progress, start: int, end: int, block_ids: list[int]) -> Job:
        """vLLM's hashes cover the tokens, the cache salt, media and embeddings."""
        request, epoch = progress.request, progress.epoch
        lora = request.lora_request
        return Job(
            next(self._job_ids),
            request.request_id,
            None if lora is None else Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path),
            epoch + request.block_hashes[start - 1] if start else b"",
            [epoch + x for x in request.block_hashes[start:end]],
            block_ids[start:end],
        )
