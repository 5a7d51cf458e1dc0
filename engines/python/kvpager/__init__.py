"""Paged virtual memory for the KV cache of language models.

This module needs no torch. The cache for Hugging Face models is in `kvpager.transformers`.
"""

from ._abi import lib as _lib
from .blocks import BlockBatch, BlockQueue, BlockStatus, Namespace, chain_keys
from .errors import (
    BudgetError,
    ClosedError,
    DaemonError,
    DamagedPageError,
    DeviceError,
    DeviceMissingError,
    DiskError,
    DiskFullError,
    ForkedError,
    InvalidArgumentError,
    PagerError,
    ProjectionsError,
    StoreBusyError,
    TokensGoneError,
    UnsupportedError,
)
from .pager import Pager, parse_size
from .policy import PolicyTraits, check_policy, policy_names, policy_traits

__version__: str = _lib.kvp_version().decode()

__all__ = [
    "BlockBatch",
    "BlockQueue",
    "BlockStatus",
    "BudgetError",
    "ClosedError",
    "DaemonError",
    "DamagedPageError",
    "DeviceError",
    "DeviceMissingError",
    "DiskError",
    "DiskFullError",
    "ForkedError",
    "InvalidArgumentError",
    "Namespace",
    "Pager",
    "PagerError",
    "PolicyTraits",
    "ProjectionsError",
    "StoreBusyError",
    "TokensGoneError",
    "UnsupportedError",
    "chain_keys",
    "check_policy",
    "parse_size",
    "policy_names",
    "policy_traits",
]
