"""Identifies LoRA adapters by the content that this worker has loaded.

Files can be replaced after vLLM has read them, and it tells a connector nothing of its reads.
So its loader is wrapped, to take a digest at that moment. vLLM's own prefix cache knows adapters
by name and path: once those have meant two contents, its blocks may be of either, and the
adapter is cached no more.
"""

import functools
import hashlib
import logging
import threading
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import WorkerLoRAManager

from ._messages import Adapter

_FILES = "adapter_config.json", "adapter_model.*", "new_embeddings.*"
_CHUNK_BYTES = 1 << 20

_logger = logging.getLogger("kvpager")


class Adapters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By name and path. None: it is not cached.
        self._digests: dict[tuple[str, str], bytes | None] = {}
        # vLLM runs what it has loaded under an id, whatever name a request gives with it.
        self._loaded: dict[int, Adapter] = {}
        self._load = load = WorkerLoRAManager._load_adapter

        @functools.wraps(load)
        def load_and_watch(manager: WorkerLoRAManager, request: LoRARequest) -> object:
            adapter = Adapter(request.lora_int_id, request.lora_name, request.lora_path)
            before = _digest_files(adapter.path)
            result = load(manager, request)
            self._note(adapter, before)
            self._note(adapter, _digest_files(adapter.path))
            self._loaded[adapter.id] = adapter
            return result

        WorkerLoRAManager._load_adapter = load_and_watch

    def digest(self, adapter: Adapter) -> bytes | None:
        """None if its blocks must be neither loaded nor saved."""
        if self._loaded.get(adapter.id, adapter) != adapter:
            self._note(adapter, None)
        elif (adapter.name, adapter.path) not in self._digests:
            self._note(adapter, _digest_files(adapter.path))
        return self._digests[adapter.name, adapter.path]

    def close(self) -> None:
        WorkerLoRAManager._load_adapter = self._load

    def _note(self, adapter: Adapter, digest: bytes | None) -> None:
        key = adapter.name, adapter.path
        with self._lock:
            known = self._digests.get(key, digest or b"")
            self._digests[key] = digest if digest == known else None
        if known is not None and digest != known:
            _logger.warning(
                "blocks of the adapter %r are not cached until the engine restarts: its files "
                "have changed or cannot be read, or its id was another's",
                adapter.name,
            )


def _digest_files(path: str) -> bytes | None:
    try:
        folder = Path(get_adapter_absolute_path(path))
        files = [x for pattern in _FILES for x in sorted(folder.glob(pattern))]
        digests = [(x.name, _digest_file(x)) for x in files]
    except (OSError, ValueError):
        return None
    return hashlib.sha256(repr(digests).encode()).digest() if len(files) > 1 else None


def _digest_file(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
