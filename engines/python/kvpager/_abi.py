"""The part of kvpager.h that this package calls, declared for ctypes."""

import ctypes
import os
from ctypes import (
    POINTER,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from .errors import InvalidArgumentError, from_errno

BLOCK_PROBE, BLOCK_GET, BLOCK_PUT, BLOCK_DELETE = 1, 2, 3, 4
BLOCKS_CHAIN, BLOCKS_PEEK, BLOCKS_DIRECT = 1, 2, 4
CHAIN_KEY_BYTES = 32
F32, F16, BF16 = 1, 2, 3
KEPT_ARCHIVED, KEPT_SKIPPED, KEPT_LATENT = 1, 2, 8
LOG_ERROR = 1
MAX_HEAD_DIM = 256
MAX_THREADS = 1024
MEMORY_HOST, MEMORY_DEVICE = 0, 1
NO_HOST_TIER, MANUAL_STORE = 1, 2
POLICY_LOSSY, POLICY_EVICTS, POLICY_TAKES_BUDGET, POLICY_TAKES_RATIO = 1, 2, 4, 8
POLICY_NEEDS_CLASSES, POLICY_USES_ROPE, POLICY_RECALLS = 16, 32, 64
POLICY_PROJECTS, POLICY_PRUNES = 128, 256
REUSE_UNKNOWN, REUSE_LIKELY, REUSE_NEVER = 0, 1, 2
SEQ_TRIM_WINDOWS = 1
TIER_RAM, TIER_DISK, TIER_DEVICE = 1, 2, 3
TOKEN_ORDINARY, TOKEN_SPECIAL, TOKEN_PUNCTUATION = 0, 1, 2
TOKEN_UNKNOWN = -1

LogFunction = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_char_p)


def _each(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Sized(ctypes.Structure):
    """A struct that begins with its size, as KVP_INIT() sets it."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Config(Sized):
    _fields_ = (
        *_each(c_uint32, "size nr_threads"),
        ("ram_bytes", c_uint64),
        ("disk_dir", c_char_p),
        ("disk_bytes", c_uint64),
        *_each(c_char_p, "io_engine kernel"),
        ("log", LogFunction),
        ("log_context", c_void_p),
        ("device", c_char_p),
        ("device_bytes", c_uint64),
        *_each(c_uint32, "flags reserved"),
        ("store_bytes", c_uint64),
        ("replacement", c_char_p),
        ("store_deadline_ns", c_uint64),
        *_each(c_char_p, "daemon daemon_password"),
        ("daemon_deadline_ns", c_uint64),
    )


class Stats(Sized):
    _fields_ = (
        *_each(c_uint32, "size direct_io"),
        *_each(c_char_p, "io_engine kernel"),
        *_each(
            c_uint64,
            """budget_bytes resident_bytes resident_peak_bytes frame_bytes metadata_bytes
            pinned_bytes logical_bytes logical_peak_bytes swap_bytes swap_peak_bytes
            swap_file_bytes sequences pages_spilled pages_faulted pages_read_ahead pages_dropped
            pages_copied pages_migrated pages_quantized tokens_evicted disk_reads disk_read_bytes
            disk_writes disk_written_bytes background_reclaims direct_reclaims steps_refused
            checksum_errors io_errors io_fallbacks pages_repacked pages_promoted
            compressions_failed compress_ns device_budget_bytes device_bytes device_peak_bytes
            host_tier_bytes pages_offloaded pages_onloaded host_syncs table_upload_bytes
            cache_blocks cache_bytes tokens_requested tokens_reused blocks_hit_memory
            blocks_hit_store blocks_missed blocks_published blocks_declined blocks_evicted
            store_size_bytes store_file_bytes store_capacity_bytes store_block_bytes store_blocks
            store_put_bytes store_written_bytes store_read_bytes store_evictions
            store_checksum_errors store_io_errors store_timeouts daemon_connected daemon_connects
            daemon_failures daemon_sent_bytes daemon_received_bytes tokens_archived recall_tokens
            pages_recalled pages_refaulted refault_bytes recall_rows recall_skipped_ppm""",
        ),
    )


class LayerDesc(Sized):
    _fields_ = (
        *_each(
            c_uint32, "size nr_q_heads nr_kv_heads key_dim value_dim window shares_back latent_dim"
        ),
        ("rope_frequencies", POINTER(c_float)),
        *_each(c_uint32, "nr_rope_pairs rope_interleaved"),
    )


class ModelDesc(Sized):
    _fields_ = (
        *_each(c_uint32, "size dtype page_tokens nr_layers"),
        ("layers", POINTER(LayerDesc)),
        *_each(c_uint32, "nr_layer_descs reserved"),
        ("token_classes", c_char_p),
        ("nr_token_classes", c_uint64),
        ("weights_id", c_char_p),
    )


class SeqOptions(Sized):
    _fields_ = (*_each(c_uint32, "size flags"), ("policy", c_char_p))


class SeqStats(Sized):
    _fields_ = (
        *_each(c_uint32, "size nr_tokens"),
        *_each(c_uint64, "logical_bytes page_bytes resident_bytes metadata_bytes"),
        *_each(c_uint64, "footprint_bytes dense_16bit_bytes kept_tokens nr_streams"),
        *_each(c_uint64, "archived_tokens spilled_bytes summary_bytes"),
        *_each(c_uint64, "pages_refaulted refault_bytes latent_tokens projection_bytes"),
    )


class KeptToken(ctypes.Structure):
    _fields_ = (
        *_each(c_uint32, "position shift"),
        ("score", c_float),
        *_each(c_uint8, "key_bits value_bits tier flags"),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_each(c_int64, "token_stride head_stride"),
        *_each(c_uint32, "dtype memory"),
    )


class AppendItem(Sized):
    _fields_ = (
        *_each(c_uint32, "size nr_tokens"),
        ("seq", c_void_p),
        *_each(Tensor, "keys values"),
    )


class AttendCall(Sized):
    _fields_ = (
        *_each(c_uint32, "size layer"),
        *_each(c_float, "scale softcap"),
        *_each(c_void_p, "sink_logits executor executor_context"),
        *_each(c_uint32, "nr_threads reserved"),
        *_each(c_void_p, "expand expand_context"),
    )


class AttendItem(Sized):
    _fields_ = (
        *_each(c_uint32, "size nr_queries"),
        ("seq", c_void_p),
        *_each(Tensor, "queries output"),
        *_each(c_void_p, "first_visible log_sum_exp page_mass token_mass"),
        ("status", c_int32),
        ("reserved", c_uint32),
    )


class Bytes(ctypes.Structure):
    _fields_ = (("data", c_char_p), ("len_bytes", c_uint64))


class NamespaceDesc(Sized):
    _fields_ = (
        *_each(c_uint32, "size flags"),
        *_each(Bytes, "weights adapter layout tenant salt"),
        *_each(c_uint32, "rank nr_ranks"),
    )


class Prompt(Sized):
    _fields_ = (
        *_each(c_uint32, "size nr_tokens"),
        ("token_ids", c_void_p),
        *_each(c_uint32, "nr_computed hint"),
    )


class Segment(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("len_bytes", c_uint64))


class BlockItem(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("status", c_int32),
        ("key", Bytes),
        ("segments", POINTER(Segment)),
        *_each(c_uint32, "nr_segments reserved"),
        ("value_bytes", c_uint64),
    )


class BlockBatch(Sized):
    _fields_ = (
        *_each(c_uint32, "size op flags hint"),
        ("space", c_void_p),
        ("items", POINTER(BlockItem)),
        *_each(c_uint32, "nr_items nr_leading"),
        ("parent", Bytes),
        ("context", c_void_p),
    )


_OUT = POINTER(c_void_p)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "kvp_version": (c_char_p,),
    "kvp_last_error": (c_char_p,),
    "kvp_size_parse": (c_int, c_char_p, POINTER(c_uint64)),
    "kvp_policy_check": (c_int, c_char_p),
    "kvp_policy_name": (c_char_p, c_uint32),
    "kvp_policy_traits": (c_int, c_char_p, POINTER(c_uint32)),
    "kvp_pager_open": (c_int, POINTER(Config), _OUT),
    "kvp_pager_close": (None, c_void_p),
    "kvp_pager_set_budget": (c_int, c_void_p, c_uint64),
    "kvp_pager_set_device_budget": (c_int, c_void_p, c_uint64),
    "kvp_pager_stats": (c_int, c_void_p, POINTER(Stats)),
    "kvp_model_create": (c_int, c_void_p, POINTER(ModelDesc), _OUT),
    "kvp_model_free": (None, c_void_p),
    "kvp_seq_create": (c_int, c_void_p, POINTER(SeqOptions), _OUT),
    "kvp_seq_free": (None, c_void_p),
    "kvp_seq_fork": (c_int, c_void_p, _OUT),
    "kvp_seq_truncate": (c_int, c_void_p, c_uint32),
    "kvp_seq_set_stream": (c_int, c_void_p, c_void_p),
    "kvp_seq_stats": (c_int, c_void_p, POINTER(SeqStats)),
    "kvp_step_begin": (c_int, c_void_p, c_uint32, c_void_p),
    "kvp_seq_append": (c_int, c_void_p, c_uint32, c_uint32, POINTER(Tensor), POINTER(Tensor)),
    "kvp_append": (c_int, c_uint32, POINTER(AppendItem), c_uint32),
    "kvp_step_commit": (c_int, c_void_p),
    "kvp_step_commit_deferred": (c_int, c_void_p),
    "kvp_seq_compress": (c_int, c_void_p),
    "kvp_seq_expect_prompt": (c_int, c_void_p, c_uint32),
    "kvp_step_observed_queries": (c_int, c_void_p, POINTER(c_uint32)),
    "kvp_step_select": (c_int, c_void_p, c_uint32, c_void_p, POINTER(c_uint32)),
    "kvp_step_abort": (c_int, c_void_p),
    "kvp_seq_read_head": (
        c_int,
        c_void_p,
        *[c_uint32] * 3,
        POINTER(KeptToken),
        c_void_p,
        c_void_p,
        POINTER(c_uint32),
    ),
    "kvp_attend": (c_int, POINTER(AttendCall), POINTER(AttendItem), c_uint32),
    "kvp_namespace_open": (c_int, c_void_p, POINTER(NamespaceDesc), _OUT),
    "kvp_namespace_close": (None, c_void_p),
    "kvp_namespace_id": (c_char_p, c_void_p),
    "kvp_namespace_invalidate": (c_int, c_void_p),
    "kvp_pager_open_store": (c_int, c_void_p),
    "kvp_pager_close_store": (c_int, c_void_p),
    "kvp_pager_flush": (c_int, c_void_p),
    "kvp_seq_set_namespace": (c_int, c_void_p, c_void_p),
    "kvp_seq_match": (c_int, c_void_p, POINTER(Prompt), POINTER(c_uint32)),
    "kvp_seq_publish": (c_int, c_void_p, c_uint32, c_int, POINTER(c_uint32)),
    "kvp_chain_keys": (c_int, c_char_p, POINTER(Bytes), c_void_p, c_uint32, c_uint32, c_void_p),
    "kvp_blocks_run": (c_int, POINTER(BlockBatch)),
    "kvp_block_queue_create": (c_int, c_void_p, _OUT),
    "kvp_block_queue_free": (None, c_void_p),
    "kvp_block_queue_fd": (c_int, c_void_p),
    "kvp_block_queue_submit": (c_int, c_void_p, POINTER(BlockBatch)),
    "kvp_block_queue_reap": (c_int, c_void_p, _OUT, c_uint32, c_int32),
}


def _load() -> ctypes.CDLL:
    path = os.environ.get("KVPAGER_LIBRARY") or str(Path(__file__).parent / "lib/libkvpager.so")
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(
            f"kvpager cannot load its C library: {error}. `pip install .` builds the library, "
            "and it needs the liburing2, libsodium23 and libjansson4 packages at run time."
        ) from None
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()


def c_string(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{text!r} contains a NUL character")
    return encoded


def c_bytes(name: str, value: bytes | str) -> Bytes:
    """The struct keeps the bytes alive. Text is taken as UTF-8."""
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        raise InvalidArgumentError(f"{name} must be bytes or a string, not {type(value).__name__}")
    return Bytes(value or None, len(value))


def c_hint(hint: str | None) -> int:
    for name, value in (None, REUSE_UNKNOWN), ("likely", REUSE_LIKELY), ("never", REUSE_NEVER):
        if hint == name:
            return value
    raise InvalidArgumentError(f'a hint is "likely", "never" or None, not {hint!r}')


def check(status: int) -> None:
    """Raises the exception for a failed call's status."""
    if status:
        message = (lib.kvp_last_error() or b"").decode(errors="replace")
        raise from_errno(-status, message or os.strerror(-status))
