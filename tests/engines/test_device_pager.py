"""A pager on the emulated device, under models on the CPU; and what a missing device says."""

import errno

import pytest
import torch

import kvpager
from kvpager import DeviceMissingError, InvalidArgumentError, Pager, _abi
from kvpager.transformers import PagedCache
from support import (
    SMALL_RAM,
    TWO_LAYERS,
    assert_attends_to_kept,
    assert_continues,
    assert_generates_alike,
    generate,
    left_padded,
    logits,
    random_ids,
    tiny_model,
)

SMALL_DEVICE = "1MiB"
WIDE = TWO_LAYERS | {"num_key_value_heads": 4, "head_dim": 64}


def test_a_missing_plugin_is_named(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPAGER_CUDA_PLUGIN", str(tmp_path / "absent.so"))
    for attempt in (
        lambda: Pager(device="cuda"),
        lambda: Pager(device_mem="1G"),
        lambda: PagedCache(llama, device_mem="1G"),
    ):
        with pytest.raises(DeviceMissingError, match=r"absent\.so.*make cuda") as caught:
            attempt()
        assert caught.value.errno == errno.ENODEV


def test_another_library_is_no_plugin(monkeypatch):
    monkeypatch.setenv("KVPAGER_CUDA_PLUGIN", _abi.lib._name)
    with pytest.raises(DeviceMissingError, match="not a kvpager plug-in"):
        Pager(device="cuda")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"device": name}, "cuda:N") for name in ("mps", "", "cuda:", "cuda:-1", "cuda\0", 0)),
        ({"device": "cpu", "device_mem": "1G"}, "CPU"),
        ({"device_mem": 0}, "device_mem"),
        ({"device_mem": "lots"}, "lots"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        Pager(**options)


def test_a_pager_on_the_cpu_has_no_device_budget():
    with Pager("8M", device=torch.device("cpu")) as pager:
        assert (pager.device, pager.stats()["device_budget_bytes"]) == ("cpu", 0)
        with pytest.raises(InvalidArgumentError, match="device"):
            pager.set_device_budget("8M")


@pytest.mark.usefixtures("emulated_plugin")
class TestEmulated:
    def test_a_device_that_does_not_exist(self):
        with pytest.raises(DeviceMissingError, match="99"):
            Pager(device="cuda:99")

    def test_a_budget_implies_the_first_gpu(self):
        with Pager("16M", device_mem="8M") as pager:
            stats = pager.stats()
        assert (pager.device, stats["kernel"]) == ("cuda:0", "cuda")
        assert (stats["budget_bytes"], stats["device_budget_bytes"]) == (16 << 20, 8 << 20)

    @pytest.mark.parametrize("family", ["llama", "gpt_oss"])
    def test_a_padded_batch_generates_alike(self, family):
        model, (ids, mask) = tiny_model(family, **TWO_LAYERS), left_padded([40, 9])
        with PagedCache(model, device_mem="8M", chunk_tokens=32) as cache:
            assert_generates_alike(model, cache, ids, attention_mask=mask, max_new_tokens=3)
            assert set(cache.kept(1, 0).tiers) == {"device"}

    def test_three_tiers(self, tmp_path):
        model, ids = tiny_model("llama", **WIDE), random_ids(1, 700)
        with PagedCache(model, SMALL_RAM, tmp_path, device_mem=SMALL_DEVICE) as cache:
            assert_generates_alike(model, cache, ids, max_new_tokens=3)
            stats = cache.stats()
        for name in "pages_offloaded", "pages_onloaded", "pages_spilled", "pages_faulted":
            assert stats[name] > 0, name
        assert stats["device_peak_bytes"] <= stats["device_budget_bytes"]
        assert stats["resident_peak_bytes"] <= stats["budget_bytes"]

    def test_auto_attends_to_what_it_kept_in_three_tiers(self, tmp_path):
        model = tiny_model("llama", "sdpa", num_key_value_heads=1, head_dim=64, **TWO_LAYERS)
        ids, pager = random_ids(1, 301), Pager("16M", tmp_path, device_mem="16M")
        with pager, PagedCache(model, policy="auto:ratio=3", pager=pager) as cache:
            generate(model, ids[:, :300], cache, max_new_tokens=1)
            assert cache.stats()["pages_quantized"] > 0
            assert_attends_to_kept(model, cache, ids[:, 300:], 0.05)

    def test_shrinking_the_device_budget_moves_the_cache_to_ram(self):
        model, ids = tiny_model("llama", **WIDE), random_ids(1, 300)
        with PagedCache(model, device_mem="16M") as cache:
            logits(model, ids[:, :-1], cache)
            assert cache.stats()["pages_offloaded"] == 0
            cache.pager.set_device_budget(SMALL_DEVICE)
            assert cache.stats()["device_bytes"] <= kvpager.parse_size(SMALL_DEVICE)
            assert any("ram" in cache.kept(layer, 0).tiers for layer in range(2))
            assert_continues(model, cache, ids)
