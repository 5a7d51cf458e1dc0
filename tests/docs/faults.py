"""Each function here lists what a page mentions and the product lacks."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

import product
from pages import ROOT, Page, read_page

import kvpager

_FLAG = r"(?<![\w-])--[a-z][\w-]*"
_FOLDERS = "|".join(path.name for path in ROOT.iterdir() if path.is_dir() and path.name != "build")
_OTHER_WORDS = {
    word
    for line in Path(__file__).with_name("other-words.txt").read_text().splitlines()
    for word in line.partition("#")[0].split()
}


def links(page: Page) -> Iterator[str]:
    for link in page.links:
        name, _, anchor = link.partition("#")
        path = page.path.parent / name
        if not path.exists():
            yield link
            continue
        if anchor and anchor not in (read_page(path) if name else page).anchors:
            yield link


def paths(page: Page) -> Iterator[str]:
    for path in re.findall(rf"(?<![\w/.-])(?:{_FOLDERS})/[\w/.*-]*[\w/*]", page.code):
        if not any(ROOT.glob(path)):
            yield path


def make_targets(page: Page) -> Iterator[str]:
    for line in page.shell_lines:
        if match := re.match(r"\s*(?:\w+=\S+ +)*(?:sudo )?make (.*)", line):
            words = re.sub(r'"[^"]*"', "", match[1]).split()
            targets = [word for word in words if "=" not in word and not word.startswith("-")]
            yield from (target for target in targets if target not in product.make_targets())


def commands(page: Page) -> Iterator[str]:
    start = rf"(?:^|[|;&$]) *(?:\S*/bin/)?({product.PYTHON_COMMAND}|kvpagerd|kvpager)"
    for line in page.shell_lines:
        for program, rest in re.findall(rf"{start} ((?:(?! \| )[^;&])*)", line):
            given = re.findall(_FLAG, rest)
            words = re.findall(r"^[a-z]+\b(?!:)", rest) if program != "kvpagerd" else []
            if words and words[0] not in product.commands(program):
                yield f"{program} {words[0]}"
                continue
            if words == ["load"]:
                # A variable may hold the flag that chooses the mode.
                words += ["--trace"] if '"$@"' in rest else product.load_mode(given)
            known = product.flags(program, *words) | {"--help", "--version"}
            yield from (" ".join([program, *words, flag]) for flag in given if flag not in known)


def flags(page: Page) -> Iterator[str]:
    """Those that stand without their command, as in a table of options."""
    for span in page.spans:
        if span.startswith("--"):
            known = product.all_flags() | _OTHER_WORDS
            yield from (flag for flag in re.findall(_FLAG, span) if flag not in known)


def policies(page: Page) -> Iterator[str]:
    written = re.findall(r"(?<![\w:/-])[a-z][\w-]*:[a-z_]+=[\w.,=-]+", page.code)
    written += re.findall(r'(?:--policy |policy=")([a-z][\w-]*)(?![\w:-])', page.code)
    for policy in written:
        if policy.partition(":")[0] not in ("kvpress", "quantized"):  # Peers of `eval`.
            try:
                kvpager.check_policy(policy)
            except kvpager.InvalidArgumentError as error:
                yield f"{policy}: {error}"


def names(page: Page) -> Iterator[str]:
    """Functions, fields, counters, keys of reports and variables: whatever has an underscore."""
    known = product.source_words() | _OTHER_WORDS
    code = "\n".join(page.spans + re.findall(r"(?i)\bkvp(?:ager)?_[\w.*]+", page.code))
    code = re.sub(r"\w+\.(?:py|txt|jsonl|[ch])\b", "", code)
    for name in re.findall(r"\b[A-Za-z]\w*_\w*\*?|\b[A-Z]\w+Error\b", code):
        # The daemon puts this prefix on its metrics.
        stem = name.removeprefix("kvpager_").rstrip("*")
        if {name, stem} & known:
            continue
        if not (stem.endswith("_") and any(word.startswith(stem) for word in known)):
            yield name


def syntax(page: Page) -> Iterator[str]:
    for code in page.blocks("python"):
        try:
            ast.parse(code)
        except SyntaxError as error:
            yield f"{error}: {error.text}"
    for line in "".join(page.blocks("json")).splitlines():
        try:
            json.loads(line)
        except ValueError as error:
            yield f"{error}: {line}"
