"""What names an engine's blocks, and what it is refused for, on vLLM's real configurations."""

import shutil
import subprocess
import sys

import pytest
import torch
from vllm.config import KVTransferConfig, PoolerConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
    SlidingWindowSpec,
)

from kvpager import InvalidArgumentError, StoreBusyError, UnsupportedError
from kvpager._engine_settings import Settings
from kvpager._memo import Memo
from kvpager.vllm import KVPagerConnector, _identity
from models import write_tiny_model
from servers import Daemon, connector

SHAPE = {"block_size": 32, "num_kv_heads": 2, "head_size": 64, "dtype": torch.float32}
FULL = FullAttentionSpec(**SHAPE)
LATENT = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}


def configure(model, transfer=None, **arguments):
    transfer = KVTransferConfig(**connector() | (transfer or {}))
    arguments = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"} | arguments
    return EngineArgs(str(model), kv_transfer_config=transfer, **arguments).create_engine_config()


@pytest.fixture(scope="module")
def model(folder):
    return write_tiny_model(folder / "model")


@pytest.fixture
def name(monkeypatch):
    """For files that this process has written itself."""
    monkeypatch.setattr(_identity, "_has_changed_since_start", lambda *_: False)
    return lambda model, given="", **x: _identity.describe_model(
        configure(model, **x), given, Memo(None)
    )


def test_a_model_is_named_by_its_content(name, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    assert name(copy, served_model_name="other", max_model_len=256) == name(model)
    assert name(write_tiny_model(copy, seed=1)) != name(model)


def test_settings_that_shape_the_blocks_change_the_name(name, model):
    def rope(**parameters):
        return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | parameters}

    variants = [
        {},
        {"dtype": "bfloat16"},
        {"tensor_parallel_size": 2},
        {"hf_overrides": rope(rope_theta=500.0)},
        {"hf_overrides": rope(rope_type="dynamic", factor=2.0), "max_model_len": 512},
        {"hf_overrides": rope(rope_type="dynamic", factor=2.0), "max_model_len": 2048},
        {"given": "one"},
        {"given": "two"},
    ]
    assert len({name(model, **x) for x in variants}) == len(variants)


def test_weights_that_are_in_no_file_need_a_name(name, model):
    with pytest.raises(UnsupportedError, match=r'load format dummy.*"weights"'):
        name(model, load_format="dummy")
    assert name(model, "given", load_format="dummy") == name(model, "given")


def test_files_that_are_newer_than_the_process_are_refused(model):
    with pytest.raises(UnsupportedError, match="changed while the engine was starting"):
        _identity.describe_model(configure(model), "", Memo(None))


@pytest.mark.parametrize(
    ("arguments", "specs", "message"),
    [
        ({"transfer": {"kv_load_failure_policy": "fail"}}, [FULL], '"recompute"'),
        ({"prefix_caching_hash_algo": "xxhash"}, [FULL], "xxhash can be made to collide"),
        ({}, [SlidingWindowSpec(**SHAPE, sliding_window=64)], "has a SlidingWindowSpec"),
        ({}, [FULL, FULL], "the model has 2"),
        ({"runner": "pooling", "pooler_config": PoolerConfig(pooling_type="MEAN")}, [FULL], "MEAN"),
        ({"hf_overrides": LATENT}, [FULL], "latent attention on the CPU"),
    ],
)
def test_an_engine_that_cannot_be_served_is_refused(model, arguments, specs, message):
    groups = [KVCacheGroupSpec([f"layer {at}"], x) for at, x in enumerate(specs)]
    config, cache = configure(model, **arguments), KVCacheConfig(8, [], groups)
    with pytest.raises((InvalidArgumentError, UnsupportedError), match=message):
        KVPagerConnector(config, KVConnectorRole.SCHEDULER, cache)


def test_a_diffusion_model_is_refused(model):
    config = configure(model)
    config.model_config.is_diffusion = True
    cache = KVCacheConfig(8, [], [KVCacheGroupSpec(["layers.0"], FULL)])
    with pytest.raises(UnsupportedError, match="diffusion"):
        KVPagerConnector(config, KVConnectorRole.SCHEDULER, cache)


def test_a_model_that_looks_ahead_is_refused(model):
    config = configure(model)
    with set_current_vllm_config(config):
        PrefillPrefixLMAttention(4, 64, 1.0, prefix="layers.0")
    cache = KVCacheConfig(8, [], [KVCacheGroupSpec(["layers.0"], FULL)])
    with pytest.raises(UnsupportedError, match="needs causal attention"):
        KVPagerConnector(config, KVConnectorRole.WORKER, cache)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"disksize": "1G"}, 'unknown setting "disksize"; did you mean disk_size'),
        ({"ram": "lots"}, "ram: .*lots"),
        ({"ram": 1.5}, "ram: 1.5 is not a size"),
        ({"ram": 0}, "ram must be above zero"),
        ({"disk": 7}, "disk must be text"),
        ({"disk_size": "1G"}, "disk_size needs disk"),
        ({"daemon": True, "ram": "1G"}, "kvpagerd --ram"),
        ({"daemon": 7}, "daemon must be a socket's path"),
        ({"daemon": False, "daemon_deadline": 1}, "daemon_deadline needs daemon"),
        ({"daemon": "/absent/socket", "daemon_password_file": "/absent/file"}, "cannot read"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Settings.parse(settings, "settings").open_pager("rank-0", "64M")


def test_ranks_have_a_store_each_and_engines_cannot_share_one(tmp_path):
    settings = Settings.parse({"ram": "128M", "disk": str(tmp_path), "disk_size": "64M"}, "")
    script = "import sys; from kvpager import Pager; pager = Pager('32M', sys.argv[1])\n"
    script += "space = pager.namespace('x'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, tmp_path / "rank-0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        with settings.open_pager("rank-1", "1G", 2) as pager:
            assert pager.stats()["budget_bytes"] == 64 << 20
        with pytest.raises(StoreBusyError, match="give each engine a disk folder of its own"):
            settings.open_pager("rank-0", "1G", 2)


def test_the_password_file_chooses_the_tenant(folder, tmp_path):
    (tmp_path / "k.ini").write_text('[tenant chat]\npassword = "correct horse"\n')
    (tmp_path / "password").write_bytes(b"\xef\xbb\xbfcorrect horse\r\n")
    settings = {"daemon": str(folder / "socket"), "daemon_password_file": f"{tmp_path}/password"}
    flags = "--ram", "64M", "--config", tmp_path / "k.ini"
    with (
        Daemon(folder / "socket", tmp_path / "log", *flags),
        Settings.parse(settings | {"daemon_deadline": 60}, "").open_pager("", "64M") as pager,
    ):
        assert pager.namespace("x").put(["key"], [b"value"]).nr_leading == 1
