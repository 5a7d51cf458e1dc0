"""Outcomes by model, passage and policy, in a file that only grows, so that runs can resume."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InvalidArgumentError, ProjectionsError
from .outcome import Outcome
from .passages import Passage
from .specs import PROJECTIONS, Spec

if TYPE_CHECKING:
    import torch

_SAMPLES_PER_TENSOR = 1024
_BLOCK_BYTES = 1 << 20
_LINE_START = '{"case": '


def model_digest(model: "torch.nn.Module") -> str:
    """Tells models apart by their configuration and a sample of every weight."""
    config = model.config.to_dict()  # type: ignore[union-attr,operator]
    settings = {
        k: v for k, v in config.items() if k not in ("_name_or_path", "transformers_version")
    }
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for weight in model.parameters():
        flat = weight.detach().flatten()
        digest.update(str(flat[:: len(flat) // _SAMPLES_PER_TENSOR + 1].tolist()).encode())
    return digest.hexdigest()


def _file_digest(policy: str) -> str:
    """Of the file that a policy names. Empty if it names none."""
    path = Spec.parse(policy).parameters.get(PROJECTIONS)
    if path is None:
        return ""
    digest = hashlib.sha256()
    try:
        with open(path, "rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise ProjectionsError(f"cannot read {path}: {error.strerror}") from None
    return "+" + digest.hexdigest()[:24]


class Results:
    """One JSON object a line. Of two with the same key, the later counts."""

    def __init__(self, path: str | None, model: str) -> None:
        self._path = None if path is None else Path(path).expanduser()
        self._model = model
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._cases: dict[Passage, str] = {}
        self._files: dict[str, str] = {}
        if self._path is not None:
            self._load(self._path)

    def has(self, passage: Passage, name: str) -> bool:
        return (self._case(passage, name), name) in self._outcomes

    def of(self, passages: Iterable[Passage], name: str) -> list[Outcome]:
        return [self._outcomes[self._case(passage, name), name] for passage in passages]

    def put(self, passage: Passage, name: str, outcome: Outcome) -> None:
        case = self._case(passage, name)
        self._outcomes[case, name] = outcome
        if self._path is not None:
            # One write, which other runs' cannot split. It also ends a line that was cut short.
            line = "\n" + json.dumps({"case": case, "policy": name, **asdict(outcome)})
            with self._path.open("ab", buffering=0) as file:
                file.write(line.encode())

    def forget(self, passages: Iterable[Passage], name: str) -> None:
        for passage in passages:
            self._outcomes.pop((self._case(passage, name), name), None)

    def _case(self, passage: Passage, name: str) -> str:
        """Names all that an outcome depends on, but for the policy's own string."""
        if name not in self._files:
            self._files[name] = _file_digest(name)
        if passage not in self._cases:
            facts = self._model, passage.task, passage.prompt, passage.stream
            self._cases[passage] = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
        return self._cases[passage] + self._files[name]

    def _load(self, path: Path) -> None:
        try:
            with path.open("a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                lines = file.read().splitlines()
        except OSError as error:
            raise InvalidArgumentError(f"cannot keep results in {path}: {error.strerror}") from None
        for number, line in enumerate(lines, 1):
            try:
                if not _LINE_START.startswith(line[: len(_LINE_START)]):
                    raise TypeError
                fields = json.loads(line)
                key = fields.pop("case"), fields.pop("policy")
                self._outcomes[key] = Outcome(**fields)
            except json.JSONDecodeError:
                pass  # Empty, or cut short by a crash. That outcome is measured again.
            except (KeyError, TypeError):
                raise InvalidArgumentError(
                    f"{path}, line {number}, is not a result of this command; name another file"
                ) from None
