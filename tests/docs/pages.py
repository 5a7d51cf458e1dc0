"""Reads the manual: each page's code, links and headings."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Page:
    path: Path
    text: str

    def blocks(self, *languages: str) -> list[str]:
        return [code for language, code in _FENCE.findall(self.text) if language in languages]

    @cached_property
    def prose(self) -> str:
        return _FENCE.sub("", self.text)

    @cached_property
    def spans(self) -> list[str]:
        return [" ".join(span.split()) for span in _SPAN.findall(self.prose)]

    @cached_property
    def shell_lines(self) -> list[str]:
        """The lines of its shell blocks and its spans, joined where they go on and uncommented."""
        code = "".join(self.blocks("sh", "console")).replace("\\\n", " ")
        return [re.sub(r"(^|\s)#.*", "", line) for line in code.splitlines()] + self.spans

    @cached_property
    def code(self) -> str:
        return "\n".join([*(code for _, code in _FENCE.findall(self.text)), *self.spans])

    @cached_property
    def links(self) -> list[str]:
        targets = re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("", self.prose))
        return [target for target in targets if "://" not in target]

    @cached_property
    def anchors(self) -> set[str]:
        """As GitHub makes them from headings."""
        headings = re.findall(r"^#+ (.+)", self.prose, re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def read_page(path: Path) -> Page:
    return Page(path, path.read_text(encoding="utf-8"))


def read_man_page(path: Path) -> Page:
    """Its examples, as a page of one shell block."""
    text = path.read_text(encoding="utf-8").replace("\\e\n", "\\\n")
    displays = re.findall(r"^\.Bd .*?\n(.*?)^\.Ed", text, re.MULTILINE | re.DOTALL)
    lines = re.findall(r"^\.Dl (.*\n)", text, re.MULTILINE)
    return Page(path, f"```sh\n{''.join(displays + lines)}```\n")


README = read_page(ROOT / "README.md")
DOCS = [read_page(path) for path in sorted(ROOT.glob("docs/*.md"))]
MANUAL = [README, *DOCS, *map(read_man_page, sorted(ROOT.glob("man/*")))]
