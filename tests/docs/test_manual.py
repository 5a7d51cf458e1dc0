"""The manual mentions only what exists, and leaves out no page, policy or flag."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import faults
import product
import pytest
from pages import DOCS, MANUAL, README, ROOT, Page, read_page

import kvpager

Check = Callable[[Page], Iterator[str]]

# For each check, a text that is right and one that is wrong.
SAMPLES: list[tuple[Check, str, str]] = [
    (faults.links, "[a](install.md)", "[a](instal.md)"),
    (faults.links, "[a](install.md#with-pip)", "[a](install.md#with-conda)"),
    (faults.links, "## A `b`, c\n[a](#a-b-c)", "```sh\n# a\n```\n[a](#a)"),
    (faults.paths, "`pager/kvpager.h`", "`pager/kvpager.c`"),
    (faults.make_targets, "`A=b make all C=d`", "`A=b make al C=d`"),
    (faults.make_targets, "```sh\nsudo make install  # it\n```", "```sh\nsudo make it\n```"),
    (faults.commands, "`kvpager fsck DIR`", "`kvpager check DIR`"),
    (faults.commands, "`kvpager fsck --repair`", "`kvpager purge --repair`"),
    (faults.commands, "`kvpager load --needles 1 --gap 1`", "`kvpager load --gap 1`"),
    (faults.commands, "```sh\nkvpagerd \\\n --ram 1G\n```", "```sh\nkvpagerd \\\n --mem 1G\n```"),
    (faults.commands, "`python -m kvpager plot --out x`", "`python -m kvpager eval --out x`"),
    (faults.flags, "`--ram SIZE`", "`--rum SIZE`"),
    (faults.policies, "`auto:ratio=10`", "`auto:rate=10`"),
    (faults.policies, "`--policy auto`", "`--policy manual`"),
    (faults.names, "```c\nkvp_seq_fork(a, &b);\n```", "```c\nkvp_seq_clone(a, &b);\n```"),
    (faults.names, "`pages_spilled`, `store_*`", "`pages_spilt`"),
    (faults.names, "`BudgetError`", "`BudgetsError`"),
    (faults.syntax, "```python\nf()\n```", "```python\nf(\n```"),
    (faults.syntax, '```json\n{"a": 1}\n```', "```json\n{a: 1}\n```"),
]
CHECKS = list(dict.fromkeys(check for check, _, _ in SAMPLES))


@pytest.mark.parametrize("check", CHECKS)
def test_all_that_is_mentioned_exists(check: Check) -> None:
    found = [f"{page.path.name}: {fault}" for page in MANUAL for fault in check(page)]
    assert not found, "\n".join(dict.fromkeys(found))


@pytest.mark.parametrize(("check", "right", "wrong"), SAMPLES)
def test_each_check_tells_right_from_wrong(check: Check, right: str, wrong: str) -> None:
    path = ROOT / "docs/sample.md"
    assert list(check(Page(path, right))) == []
    assert len(list(check(Page(path, wrong)))) == 1


def test_the_readme_links_every_page() -> None:
    linked = {ROOT / link.partition("#")[0] for link in README.links}
    assert [page.path.name for page in DOCS if page.path not in linked] == []


def test_every_flag_is_in_the_manual() -> None:
    mentioned = {flag for page in MANUAL for flag in re.findall(r"--[\w-]+", page.code)}
    assert len(product.all_flags()) > 100
    assert product.all_flags() - mentioned == set()


def test_the_table_of_policies_has_each_with_parameters_that_it_takes() -> None:
    table = read_page(ROOT / "docs/policies.md").text.split("\n## ")[0]
    listed = []
    for names, parameters in re.findall(r"^\| (`.*?) \|.*\|(.*)\|$", table, re.MULTILINE):
        settings = re.findall(r"`(\w+=[^`]+)`", parameters)
        required = {"projections": "projections=file", "scorer": "scorer=sum"}
        settings += [setting for name, setting in required.items() if f"`{name}`" in parameters]
        for name in re.findall(r"`(.+?)`", names):
            listed.append(name)
            kvpager.check_policy(f"{name}:{','.join(settings)}" if settings else name)
    assert listed == kvpager.policy_names()


def test_the_daemon_takes_the_settings_that_are_shown(tmp_path: Path) -> None:
    (settings,) = read_page(ROOT / "docs/daemon.md").blocks("ini")
    (tmp_path / "k.ini").write_text(settings.replace("alice", "root"))
    command = [product.PROGRAMS / "kvpagerd", "--config", "k.ini", "--disk", "kv", "--check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "[tenant batch]" in done.stdout
