"""Paged virtual memory for the KV cache of language models.

This module needs no torch. The cache for Hugging Face models is in `kvpager.transformers`.
"""

from ._abi import lib as _lib
from .errors import (
    BudgetError,
    ClosedError,
    DamagedPageError,
    DeviceError,
    DeviceMissingError,
    DiskError,
    DiskFullError,
    ForkedError,
    InvalidArgumentError,
    PagerError,
    TokensGoneError,
    UnsupportedError,
)
from .pager import Pager, parse_size
from .policy import PolicyTraits, check_policy, policy_names, policy_traits

__version__: str = _lib.kvp_version().decode()

__all__ = [
    "BudgetError",
    "ClosedError",
    "DamagedPageError",
    "DeviceError",
    "DeviceMissingError",
    "DiskError",
    "DiskFullError",
    "ForkedError",
    "InvalidArgumentError",
    "Pager",
    "PagerError",
    "PolicyTraits",
    "TokensGoneError",
    "UnsupportedError",
    "check_policy",
    "parse_size",
    "policy_names",
    "policy_traits",
]
