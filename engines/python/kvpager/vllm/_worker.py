"""A rank's half: runs the scheduler's jobs on its pager, beside the model.

Every job ends with a result, whatever goes wrong in it: the scheduler waits for one.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheSpec

from .._engine_settings import Settings
from .._memo import Memo, shelf_of
from ..blocks import Namespace
from ._adapters import Adapters
from ._identity import describe_layout, describe_model
from ._messages import Adapter, Job, Replies
from ._pages import HostPages, Pages, StagedPages, page_view

# An engine's, which its ranks share.
_DEFAULT_RAM = "4G"
# So that one load from disk does not hold up those from RAM.
_NR_LOADERS = 2
# A result that misses its step costs the request another.
_IDLE_WAIT_SECONDS = 0.02
_BUSY_WAIT_SECONDS = 0.001

_logger = logging.getLogger("kvpager")
# vLLM shows only its own loggers' information.
_status = logging.getLogger("vllm.kvpager")

_Running = dict[Future[int], Job]


class Worker:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        specs: Mapping[str, KVCacheSpec],
        caches: Mapping[str, torch.Tensor],
        nr_blocks: int,
    ) -> None:
        parallel, tensor_group = config.parallel_config, get_tp_group()
        self._nr_ranks: int = parallel.world_size
        self._rank: int = (
            get_pp_group().rank_in_group * tensor_group.world_size + tensor_group.rank_in_group
        )
        self._tenant = settings.tenant
        layers = [page_view(x, caches[x], nr_blocks, specs[x].page_size_bytes) for x in specs]
        self._pages: Pages = (
            HostPages(layers) if layers[0].is_cpu else StagedPages(layers, _NR_LOADERS + 1)
        )
        self._layout = describe_layout(config, specs, caches)
        folder_index = parallel.data_parallel_index * self._nr_ranks + self._rank
        self._pager = settings.open_pager(f"rank-{folder_index}", _DEFAULT_RAM, self._nr_ranks)
        memo = Memo(shelf_of(self._pager, self._tenant))
        self._weights = describe_model(config, settings.weights, memo)
        self._spaces = {b"": self._open_space(b"")}
        self._spaces_lock = threading.Lock()
        self._adapters = Adapters() if config.lora_config else None
        self._looker = ThreadPoolExecutor(1, "kvpager-lookup")
        self._loaders = ThreadPoolExecutor(_NR_LOADERS, "kvpager-load")
        self._saver = ThreadPoolExecutor(1, "kvpager-save")
        self._lookups: _Running = {}
        self._loads: _Running = {}
        self._saves: _Running = {}
        self._failed_blocks: set[int] = set()
        _status.info(
            "kvpager: rank %d keeps blocks of %d bytes in namespace %s",
            self._rank,
            sum(x.shape[1] for x in layers),
            self._spaces[b""].id,
        )

    def start_lookups(self, jobs: list[Job]) -> None:
        for job in _take_all(jobs):
            self._lookups[self._looker.submit(self._run, _look_up, job, None)] = job

    def start_loads(self, jobs: list[Job]) -> None:
        for job in _take_all(jobs):
            fence = self._pages.fence()
            self._loads[self._loaders.submit(self._run, self._pages.load, job, fence)] = job

    def start_saves(self, jobs: list[Job]) -> None:
        for job in _take_all(jobs):
            self._saves[self._saver.submit(self._run, self._save, job, self._pages.fence())] = job

    def wait_briefly(self, is_idle: bool) -> None:
        if is_idle and (awaited := [*self._lookups, *self._loads]):
            futures.wait(awaited, _IDLE_WAIT_SECONDS)
        elif self._lookups:
            futures.wait(self._lookups, _BUSY_WAIT_SECONDS)

    def take_loaded_requests(self) -> set[str]:
        ended = _take_ended(self._loads)
        for job, nr_loaded in ended:
            self._failed_blocks.update(job.block_ids[nr_loaded:])
        return {job.request_id for job, _ in ended}

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def take_replies(self) -> Replies | None:
        ended = _take_ended(self._lookups) + _take_ended(self._saves)
        return Replies([(job.id, count) for job, count in ended]) if ended else None

    def close(self) -> None:
        """Lets the saves end, and flushes them."""
        for executor in self._looker, self._loaders, self._saver:
            executor.shutdown(cancel_futures=executor is not self._saver)
        if self._adapters:
            self._adapters.close()
        self._pager.close()

    def _run(
        self, action: Callable[[Namespace, Job], int], job: Job, fence: torch.cuda.Event | None
    ) -> int:
        try:
            if fence is not None:
                fence.synchronize()
            space = self._space_of(job.adapter)
            return 0 if space is None else action(space, job)
        except Exception:
            _logger.exception("blocks of request %r are treated as missing", job.request_id)
            return 0

    def _save(self, space: Namespace, job: Job) -> int:
        self._pages.save(space, job)
        return len(job.keys)

    def _space_of(self, adapter: Adapter | None) -> Namespace | None:
        if adapter is None:
            return self._spaces[b""]
        if self._adapters is None or (digest := self._adapters.digest(adapter)) is None:
            return None
        with self._spaces_lock:
            if digest not in self._spaces:
                self._spaces[digest] = self._open_space(digest)
            return self._spaces[digest]

    def _open_space(self, adapter: bytes) -> Namespace:
        return self._pager.namespace(
            self._weights,
            adapter=adapter,
            layout=self._layout,
            tenant=self._tenant,
            rank=self._rank,
            nr_ranks=self._nr_ranks,
        )


def _look_up(space: Namespace, job: Job) -> int:
    return space.probe(job.keys, chain=True).nr_leading


def _take_all(jobs: list[Job]) -> list[Job]:
    """So that a job starts once, however often vLLM calls a hook within a step."""
    taken, jobs[:] = jobs[:], []
    return taken


def _take_ended(running: _Running) -> list[tuple[Job, int]]:
    return [(running.pop(x), x.result()) for x in list(running) if x.done()]
