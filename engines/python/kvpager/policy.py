"""What the library knows about a policy string."""

import ctypes
import enum
import itertools

from . import _abi
from ._abi import c_string, check, lib
from .errors import InvalidArgumentError


class PolicyTraits(enum.IntFlag):
    """As the `KVP_POLICY_` flags."""

    LOSSY = _abi.POLICY_LOSSY
    EVICTS = _abi.POLICY_EVICTS
    TAKES_BUDGET = _abi.POLICY_TAKES_BUDGET
    TAKES_RATIO = _abi.POLICY_TAKES_RATIO
    NEEDS_CLASSES = _abi.POLICY_NEEDS_CLASSES
    USES_ROPE = _abi.POLICY_USES_ROPE
    RECALLS = _abi.POLICY_RECALLS
    PROJECTS = _abi.POLICY_PROJECTS
    PRUNES = _abi.POLICY_PRUNES


def check_policy(policy: str) -> None:
    """Raises InvalidArgumentError, with the valid choices, unless the library knows `policy`."""
    if not isinstance(policy, str):
        raise InvalidArgumentError(f'a policy is a string such as "exact", not {policy!r}')
    check(lib.kvp_policy_check(c_string(policy)))


def policy_traits(policy: str) -> PolicyTraits:
    """What a policy does, takes and needs. Raises as `check_policy` does."""
    check_policy(policy)
    traits = ctypes.c_uint32()
    check(lib.kvp_policy_traits(c_string(policy), traits))
    return PolicyTraits(traits.value)


def policy_names() -> list[str]:
    """The built-in policies."""
    names = map(lib.kvp_policy_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]
