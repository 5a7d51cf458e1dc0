"""A pager on the emulated device, under models on the CPU; and what a missing device says."""

import errno

import pytest
import torch

import kvpager
from guest import broken
from kvpager import DeviceMissingError, InvalidArgumentError, Pager, _abi
from kvpager.transformers import PagedCache
from support import (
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

SMALL = 384 << 10


def wide_model(nr_layers):
    """A layer takes 1 KiB a token. SDPA lets the layers of a dense cache differ in length."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    return tiny_model("llama", "sdpa", num_hidden_layers=nr_layers, **heads)


@pytest.fixture
def wide(emulated_plugin):
    return wide_model(2)


def tiers(cache):
    return {tier for layer in range(len(cache.kv_heads)) for tier in cache.kept(layer, 0).tiers}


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
        ({"host_tier": False}, "needs a device"),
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


def test_a_missing_driver_or_gpu_is_named(emulated_plugin):
    with broken(emulated_plugin, no_driver=True), pytest.raises(DeviceMissingError, match="driver"):
        Pager(device="cuda")
    with pytest.raises(DeviceMissingError, match="no cuda:99"):
        Pager(device="cuda:99")


def test_a_budget_implies_the_first_gpu(emulated_plugin):
    with Pager("16M", device_mem="8M") as pager:
        stats = pager.stats()
    assert (pager.device, stats["kernel"]) == ("cuda:0", "cuda")
    assert (stats["budget_bytes"], stats["device_budget_bytes"]) == (16 << 20, 8 << 20)


@pytest.mark.parametrize(("family", "device"), [("llama", "cuda"), ("gpt_oss", "cuda:1")])
def test_a_padded_batch_generates_alike(emulated_plugin, family, device):
    model, (ids, mask) = tiny_model(family, **TWO_LAYERS), left_padded([40, 9])
    with PagedCache(model, device=device, device_mem="8M", chunk_tokens=32) as cache:
        assert_generates_alike(model, cache, ids, attention_mask=mask, max_new_tokens=3)
        assert tiers(cache) == {"device"}


@pytest.mark.parametrize("host_tier", [True, False])
def test_a_cache_larger_than_the_device_and_ram(wide, tmp_path, host_tier):
    with Pager(SMALL, tmp_path, device_mem=SMALL, host_tier=host_tier) as pager:
        cache = PagedCache(wide, pager=pager, chunk_tokens=360, reuse=False)
        assert_generates_alike(wide, cache, random_ids(1, 400), max_new_tokens=2)
        stats = pager.stats()
    for name in "pages_offloaded", "pages_onloaded", "pages_spilled", "pages_faulted":
        assert stats[name] > 0, name
    assert (stats["host_tier_bytes"] > 0) == host_tier
    assert stats["device_peak_bytes"] <= stats["device_budget_bytes"]
    assert stats["resident_peak_bytes"] <= stats["budget_bytes"]


def test_auto_attends_to_what_it_kept_in_three_tiers(emulated_plugin, tmp_path):
    model, ids = wide_model(8), random_ids(1, 301)
    # Little more than the buffers that a lossy policy needs.
    budgets = {"ram": "2400K", "device_mem": "1300K"}
    policy = "auto:ratio=1.5,recall=off"
    with PagedCache(model, disk=tmp_path, policy=policy, reuse=False, **budgets) as cache:
        generate(model, ids[:, :300], cache, max_new_tokens=1)
        assert cache.stats()["pages_quantized"] > 0
        assert tiers(cache) >= {"ram", "disk"}
        assert_attends_to_kept(model, cache, ids[:, 300:], 0.05)


def test_shrinking_the_device_budget_moves_the_cache_to_ram(wide):
    ids = random_ids(1, 300)
    with PagedCache(wide, device_mem="16M") as cache:
        logits(wide, ids[:, :-1], cache)
        assert tiers(cache) == {"device"}
        cache.pager.set_device_budget(SMALL)
        assert cache.stats()["device_bytes"] <= SMALL
        assert "ram" in tiers(cache)
        assert_continues(wide, cache, ids)


@pytest.mark.parametrize("nth", [1, 2, 5])
def test_a_failed_launch_takes_its_pass_back(wide, emulated_plugin, nth):
    ids = random_ids(2, 12)
    with PagedCache(wide, device_mem="8M") as cache:
        logits(wide, ids[:, :10], cache)
        fault = broken(emulated_plugin, failing_launch=nth)
        with fault, pytest.raises(kvpager.DeviceError, match="cuda:0"):
            logits(wide, random_ids(2, 1, seed=1), cache)
        assert cache.stats()["cache_tokens"] == 20
        assert_continues(wide, cache, ids)
