"""vLLM's connector interface, divided between the scheduler's half and a worker's."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.forward_context import ForwardContext
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._engine_settings import Settings
from ._messages import Orders, Replies
from ._scheduler import Scheduler
from ._support import check_engine, layer_specs
from ._worker import Worker


class KVPagerConnector(KVConnectorBase_V1):
    """Keeps full blocks in RAM and on disk, or in a kvpagerd, for later requests and engines.

    vLLM makes one for its scheduler and one in each worker, and calls only that role's methods.
    """

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.parse(
            vllm_config.kv_transfer_config.kv_connector_extra_config,
            "kvpager's kv_connector_extra_config",
        )
        check_engine(vllm_config)
        self._specs = layer_specs(kv_cache_config)
        block_tokens = next(iter(self._specs.values())).block_size
        self._scheduler = Scheduler(vllm_config, block_tokens)
        self._started: Worker | None = None
        self._orders = Orders()

    @property
    def requires_kv_delivery(self) -> bool:
        """A save that is dropped is only a later miss."""
        return False

    def shutdown(self) -> None:
        if self._started:
            self._started.close()

    # ---- In the scheduler ----

    def bind_gpu_block_pool(self, gpu_block_pool: BlockPool) -> None:
        self._scheduler.pool = gpu_block_pool

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        nr_tokens = self._scheduler.match(request, num_computed_tokens)
        return nr_tokens, bool(nr_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.take_orders(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if replies := connector_output.kv_connector_worker_meta:
            self._scheduler.receive(replies)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.forget(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        """The end of a save is reported by a step, so an idle engine has to go on stepping."""
        return self._scheduler.is_saving

    def reset_cache(self) -> bool:
        self._scheduler.start_epoch()
        return True

    # ---- In a worker ----

    @property
    def _worker(self) -> Worker:
        assert self._started, "vLLM registers the caches before its first step"
        return self._started

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        nr_blocks = self._kv_cache_config.num_blocks
        self._started = Worker(self._vllm_config, self._settings, self._specs, kv_caches, nr_blocks)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._orders = connector_metadata
        self._worker.start_lookups(self._orders.lookups)

    def start_load_kv(self, forward_context: ForwardContext, **kwargs: Any) -> None:
        self._worker.start_loads(self._orders.loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only when all its layers have arrived."""

    def save_kv_layer(
        self,
        layer_name: str,
        kv_layer: torch.Tensor,
        attn_metadata: AttentionMetadata,
        **kwargs: Any,
    ) -> None:
        """Blocks are saved whole, after the last layer."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._orders.saves)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        self._worker.wait_briefly(self._orders.is_idle)
        return None, self._worker.take_loaded_requests()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_blocks()

    def build_connector_worker_meta(self) -> Replies | None:
        return self._worker.take_replies()
