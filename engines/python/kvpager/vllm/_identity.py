"""Names everything in an engine that shapes its blocks, but for adapters.

The weights are read from their files: vLLM repacks them for its kernels, and on the CPU it keeps
no tensor of them.
"""

import hashlib
import json
import os
import platform
import time
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import torch
import vllm
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheSpec

from .._fingerprint import fingerprint
from .._memo import Memo
from .._torch import HOST
from ..errors import UnsupportedError, first_line

# Those that load the model's folder as it is.
_FILE_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_PICKLES = ("*.bin", "*.pt")
_NAMES = ("_name_or_path", "_commit_hash", "transformers_version")


def describe_model(config: VllmConfig, given_weights: str, memo: Memo) -> bytes:
    model, draft = config.model_config, config.speculative_config
    settings = _without_names(model.hf_config.to_dict())
    # These choose their frequencies by the longest sequence that the engine takes.
    depends_on_length = any(x in repr(settings) for x in ("longrope", "'dynamic'"))
    media = model.multimodal_config
    facts = {
        "vllm": vllm.__version__,
        "weights": ["given", given_weights] if given_weights else _digest_files(config, memo).hex(),
        "config": settings,
        "dtype": model.dtype,
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "implementation": [model.model_impl, model.runner_type, model.disable_sliding_window],
        "length": model.max_model_len if depends_on_length else None,
        "media": media and [media.mm_processor_kwargs, media.video_pruning_rate],
        "draft": draft and [draft.method, draft.model],
        "adapters": config.lora_config
        and [config.lora_config.lora_dtype, config.lora_config.target_modules],
        "ranks": config.parallel_config.tensor_parallel_size,
    }
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).digest()


def describe_layout(
    config: VllmConfig, specs: Mapping[str, KVCacheSpec], caches: Mapping[str, torch.Tensor]
) -> bytes:
    """The backend and the processor count, since each packs the same shape in its own way."""
    modules = config.compilation_config.static_forward_context
    facts: list[object] = [config.cache_config.cache_dtype]
    for name, spec in specs.items():
        cache, backend = caches[name], modules[name].get_attn_backend()
        page = (spec.block_size, spec.page_size_bytes, cache.shape[1:], cache.stride()[1:])
        kernel = (backend.__module__, backend.__qualname__, getattr(modules[name], "isa", None))
        facts.append((name, cache.dtype, page, kernel, _processor(cache.device)))
    return hashlib.sha256(repr(facts).encode()).digest()


def _processor(device: torch.device) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    return platform.machine(), torch.cpu._is_amx_tile_supported()


def _without_names(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {str(x): _without_names(value[x]) for x in sorted(value, key=str) if x not in _NAMES}


def _digest_files(config: VllmConfig, memo: Memo) -> bytes:
    if (load_format := str(config.load_config.load_format)) not in _FILE_FORMATS:
        raise _unnamed(f"the load format {load_format} does not read them from plain files")
    is_local = os.path.isdir(config.model_config.model)
    folder = Path(config.model_config.model if is_local else _snapshot(config))
    files = [] if load_format == "pt" else sorted(folder.glob("*.safetensors"))
    files = files or sorted(x for pattern in _PICKLES for x in folder.glob(pattern))
    if not files:
        raise _unnamed(f"{folder} has no files of weights")
    files += sorted([*folder.glob("*.index.json"), *folder.glob("*.py")])
    digest = fingerprint([_map(x) for x in files], memo)
    # The hub's files never change, and may have been downloaded by this very start.
    if digest is None or (is_local and _has_changed_since_start(folder, files)):
        raise _unnamed(f"{folder} changed while the engine was starting, so start it again")
    listing = [os.fsencode(x.name) for x in files]
    return hashlib.sha256(repr((listing, load_format == "mistral", digest)).encode()).digest()


def _snapshot(config: VllmConfig) -> str:
    try:
        return str(
            huggingface_hub.snapshot_download(
                config.model_config.model,
                revision=config.model_config.revision,
                cache_dir=config.load_config.download_dir,
                # vLLM has fetched only some of the files.
                allow_patterns=[],
                local_files_only=True,
            )
        )
    except (OSError, ValueError) as error:
        raise _unnamed(f"their files were not found ({first_line(error)})") from error


def _map(path: Path) -> torch.Tensor:
    size = path.stat().st_size
    return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8, device=HOST)


def _has_changed_since_start(folder: Path, files: list[Path]) -> bool:
    """Then the files are perhaps not those that this process has loaded."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    changes = [y.st_ctime for x in files for y in (x.stat(), x.lstat())]
    if folder.is_symlink():
        changes.append(folder.lstat().st_ctime)
    return max(changes) > time.time() - age


def _unnamed(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f'kvpager cannot identify the weights: {reason}. The setting "weights" in '
        "kv_connector_extra_config can name them instead, by a digest of their content"
    )
