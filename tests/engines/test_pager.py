"""Pager: its arguments, its counters and its errors."""

import copy
import errno

import pytest

import kvpager
from kvpager import Pager
from support import run_python, swap_files


def test_importing_the_package_leaves_torch_alone():
    code = "import sys, kvpager; kvpager.Pager('8M').close(); print('torch' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; import kvpager.transformers"
    assert "`transformers` extra" in run_python("-c", code).stderr


@pytest.mark.parametrize("ram", [8 << 20, "8M", "8 MiB", "8mb", "8388608"])
def test_sizes_are_numbers_or_strings(ram):
    with Pager(ram=ram) as pager:
        assert pager.stats()["budget_bytes"] == 8 << 20


@pytest.mark.parametrize(
    "options",
    [
        *({"ram": ram} for ram in ("lots", "", "8M\0", -1, 0, "0", 1.5, True, 1 << 64)),
        *({"threads": threads} for threads in (0, -1, 1 << 32, "2")),
        {"disk_size": "1G"},
        {"kernel": "quantum"},
        {"io_engine": "pigeon"},
    ],
    ids=repr,
)
def test_bad_arguments_are_value_errors(options):
    with pytest.raises(kvpager.InvalidArgumentError):
        Pager(**options)


def test_an_unknown_policy_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="exact") as caught:
        kvpager.check_policy("psychic")
    assert caught.value.errno == errno.EINVAL


def test_an_unusable_disk_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(kvpager.DiskError, match="file/swap"):
        Pager(disk=tmp_path / "file" / "swap")


def test_stats_name_what_was_chosen(tmp_path):
    with Pager("8M", tmp_path, io_engine="threads", kernel="scalar") as pager:
        stats = pager.stats()
    assert (stats["io_engine"], stats["kernel"]) == ("threads", "scalar")
    assert stats["pages_spilled"] == stats["pages_quantized"] == stats["tokens_evicted"] == 0


def test_the_budget_can_change():
    with Pager("8M") as pager:
        pager.set_budget("16M")
        assert pager.stats()["budget_bytes"] == 16 << 20


def test_closing_releases_swap_and_turns_calls_away(tmp_path):
    pager = Pager("8M", tmp_path)
    assert swap_files(tmp_path)
    pager.close()
    pager.close()
    assert not swap_files(tmp_path)
    with pytest.raises(kvpager.ClosedError):
        pager.stats()


def test_a_pager_cannot_be_copied():
    with Pager("8M") as pager, pytest.raises(TypeError, match="copied"):
        copy.copy(pager)
