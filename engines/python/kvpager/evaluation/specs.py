"""Names of the caches to measure: policy strings, and peers written the same way."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidArgumentError
from ..policy import PolicyTraits, check_policy, policy_names, policy_traits

REFERENCE = "exact"
AUTO = "auto"
QUEST = "quest"
# Recall that this cache manages says nothing about keeping what lies far back.
FORGETFUL = "streaming:ratio=5"
PRESS_PEER = "kvpress"
# The one parameter whose value is a path.
PROJECTIONS = "projections"
_NEED_PARAMETERS = {
    "custom": [],
    "cskv": [],
    "lorc": [],
    "keep": ["keep:quant=int8", "keep:quant=int4", "keep:quant=int2"],
}
_ITEM = re.compile(r'[^,=]*=\s*"[^"]*"\s*(?=,|$)|[^,]+')


def _fold(text: str) -> str:
    return "".join(text.lower().split())


def _unquote(path: str) -> str:
    quoted = re.fullmatch(r'"([^"]*)"', path.strip())
    return quoted[1] if quoted else path.strip()


def _quote(value: str) -> str:
    return f'"{value}"' if "," in value or value != value.strip() else value


@dataclass(frozen=True)
class Spec:
    """NAME or NAME:key=value,key=value. Equal settings are spelled alike, whatever their order."""

    name: str
    parameters: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> "Spec":
        name, _, rest = text.partition(":")
        parameters = {}
        for item in filter(str.strip, _ITEM.findall(rest)):
            key, _, value = item.partition("=")
            key = _fold(key)
            parameters[key] = _unquote(value) if key == PROJECTIONS else _fold(value)
            if not (key and parameters[key]):
                raise InvalidArgumentError(f"{text!r} is not NAME or NAME:key=value,key=value")
        return cls(_fold(name), parameters)

    def __str__(self) -> str:
        keys = sorted(self.parameters, key=lambda key: (key != "press", key != "ratio", key))
        items = ",".join(f"{key}={_quote(self.parameters[key])}" for key in keys)
        return ":".join(filter(None, (self.name, items)))

    def having(self, **parameters: str) -> "Spec":
        return Spec(self.name, {**self.parameters, **parameters})

    def without(self, *keys: str) -> "Spec":
        return Spec(self.name, {k: v for k, v in self.parameters.items() if k not in keys})

    def covers(self, text: str) -> bool:
        other = Spec.parse(text)
        return other.name == self.name and self.parameters.items() <= other.parameters.items()

    def has(self, *keys: str) -> bool:
        return any(key in self.parameters for key in keys)


def presets(has_disk: bool) -> list[str]:
    names = [spec for name in policy_names() for spec in _NEED_PARAMETERS.get(name, [name])]
    return [*names, f"{AUTO}:recall=off"] if has_disk else [x for x in names if not recalls(x)]


def recalls(name: str) -> bool:
    spec = Spec.parse(name)
    return spec.name == QUEST or spec.parameters.get("recall") == "on"


def with_disk(policy: str) -> str:
    """A name for what the policy does with a disk, which no outcome without one has."""
    spec = Spec.parse(policy)
    if spec.name != AUTO or spec.parameters.get("recall") == "off":
        return policy
    return str(spec.having(recall="on"))


def at_ratios(spec: Spec, ratios: Iterable[float]) -> list[Spec]:
    # Quest's budget is what it reads, and says nothing of what it keeps.
    if spec.has("ratio") or (spec.has("budget") and spec.name != QUEST):
        return [spec]
    return [spec.having(ratio=f"{ratio:g}") for ratio in ratios]


def expand_policies(
    policies: Iterable[str],
    ratios: Sequence[float],
    quants: Sequence[str],
    best_quants: Mapping[str, str],
) -> list[str]:
    """Each policy at the ratios that it leaves open, and each evictor at the precisions too."""
    names = []
    for policy in policies:
        traits, spec = policy_traits(policy), Spec.parse(policy)
        for sized in at_ratios(spec, ratios) if PolicyTraits.TAKES_RATIO in traits else [spec]:
            if PolicyTraits.TAKES_BUDGET not in traits or spec.has("quant", "kquant", "vquant"):
                names.append(str(sized))
                continue
            for quant in quants or [best_quants.get(str(sized), "none")]:
                names.append(str(sized if quant == "none" else sized.having(quant=quant)))
    for name in names:
        check_policy(name)
    return list(dict.fromkeys(names))


def matching_autos(compressions: Mapping[str, float], has_disk: bool) -> list[str]:
    """`auto` in no more bytes than each method that chooses its own size."""
    ratios = {
        math.ceil(10 * compression) / 10
        for name, compression in compressions.items()
        if compression > 1 and not Spec.parse(name).has("ratio", "budget")
    }
    suffix = ",recall=off" if has_disk else ""
    return [f"{AUTO}:ratio={ratio:g}{suffix}" for ratio in sorted(ratios)]


def selector(patterns: Iterable[str], names: Sequence[str]) -> Callable[[str], bool]:
    """Picks the caches that have a pattern's name and parameters. Each must fit one of `names`."""
    wanted = [Spec.parse(pattern) for pattern in patterns]
    for pattern in wanted:
        if not any(map(pattern.covers, names)):
            raise InvalidArgumentError(f"{pattern} is not among the caches to be measured")
    return lambda name: any(pattern.covers(name) for pattern in wanted)


def best_quants(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """From a report's rows, the `quant=` with the least divergence for each policy and size."""
    best: dict[str, str] = {}
    for row in sorted(rows, key=lambda row: row["kl"]["mean"]):
        spec = Spec.parse(row["policy"])
        best.setdefault(str(spec.without("quant")), spec.parameters.get("quant", "none"))
    return best
