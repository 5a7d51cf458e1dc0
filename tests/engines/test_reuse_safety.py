"""Keys and values are shared only if the model's identity and the token ids determine them."""

import copy
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpus import CUDA
from kvpager import UnsupportedError, _fingerprint
from kvpager._memo import FILE_NAME, FileShelf, Memo
from kvpager.transformers import PagedCache
from reuse import computed_tokens, generate_counting, published, reused
from support import (
    TWO_LAYERS,
    assert_close,
    generate,
    left_padded,
    logits,
    random_ids,
    tiny_model,
)

IDS = random_ids(1, 70)


@pytest.fixture
def llama():
    return tiny_model("llama", **TWO_LAYERS)


def mlp(model):
    return model.model.layers[0].mlp


def optimizer_step(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def flip_one_bit(model):
    mlp(model).up_proj.weight.detach().numpy().view("uint8")[3, 4] ^= 1


def swap_layers(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


CHANGES = {
    "load_state_dict": lambda x: x.load_state_dict({k: 1.1 * v for k, v in x.state_dict().items()}),
    "optimizer": optimizer_step,
    "data": lambda x: mlp(x).up_proj.weight.data.mul_(-1),
    "one bit": flip_one_bit,
    "transposed": lambda x: mlp(x).up_proj.weight.data.copy_(mlp(x).up_proj.weight.data.T.clone()),
    "strides": lambda x: setattr(mlp(x).up_proj.weight, "data", mlp(x).up_proj.weight.data.T),
    "through bfloat16": lambda x: x.to(torch.bfloat16).to(torch.float32),
    "buffer": lambda x: x.model.rotary_emb.inv_freq.mul_(2),
    "attribute": lambda x: setattr(x.model.layers[0].self_attn, "scaling", 0.1),
    "config": lambda x: setattr(x.config, "num_hidden_layers", 1),
    "module": lambda x: setattr(mlp(x), "act_fn", torch.nn.ReLU().eval()),
    "forward": lambda x: setattr(mlp(x), "forward", lambda hidden: hidden),
    "order": swap_layers,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_is_changed_in_memory_is_another_model(pager, llama, change):
    twin = copy.deepcopy(llama)
    assert reused(llama, pager, IDS) == 0
    CHANGES[change](llama)
    assert reused(llama, pager, IDS) == 0
    assert reused(llama, pager, IDS) == 64
    assert reused(twin, pager, IDS) == 64


def test_a_class_whose_forward_is_patched_is_another_model(pager, llama, monkeypatch):
    reused(llama, pager, IDS)
    monkeypatch.setattr(type(mlp(llama)), "forward", lambda self, hidden: hidden)
    assert reused(llama, pager, IDS) == 0


def test_a_living_cache_notices_new_weights(pager, llama):
    cache = PagedCache(llama, pager=pager)
    generate_counting(llama, cache, IDS)
    CHANGES["data"](llama)
    assert generate_counting(llama, cache, IDS)[1:] == (72, 0)


def test_a_model_is_known_by_its_content_and_not_its_name(pager, llama, tmp_path):
    llama.save_pretrained(tmp_path / "a")
    llama.save_pretrained(tmp_path / "b")
    reused(llama, pager, IDS)
    earlier, other = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in "ab")
    assert reused(other, pager, IDS) == 64
    # The files are replaced after one model was loaded from them, and before its fingerprint.
    CHANGES["data"](llama)
    llama.save_pretrained(tmp_path / "new")
    (tmp_path / "new/model.safetensors").replace(tmp_path / "a/model.safetensors")
    assert reused(earlier, pager, IDS) == 64
    assert reused(AutoModelForCausalLM.from_pretrained(tmp_path / "a"), pager, IDS) == 0


def test_each_dtype_has_its_own_prefixes(pager):
    for expected in 0, 64:
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            model = tiny_model("llama", dtype=dtype, **TWO_LAYERS)
            cache = PagedCache(model, pager=pager)
            with computed_tokens(model) as counts:
                actual = cache.prefill(IDS).logits
            assert sum(counts) == 70 - expected
            assert_close(actual, PagedCache(model).prefill(IDS).logits, 0.05)


@pytest.mark.parametrize("undone", [False, True])
def test_weights_that_change_during_generate_are_not_published(pager, llama, undone):
    twin, weight, cache = (
        copy.deepcopy(llama),
        mlp(llama).up_proj.weight,
        PagedCache(llama, pager=pager),
    )

    def update(ids, scores):
        if ids.shape[1] == 75 or (undone and ids.shape[1] == 80):
            (weight if undone else weight.data).neg_()
        return scores

    text = generate(llama, IDS, cache, max_new_tokens=40, logits_processor=[update]).sequences
    assert "changed" in cache.reuse_obstacle
    assert reused(twin, pager, text) == 64


@pytest.mark.parametrize("nr_columns", [1, 40])
def test_a_plain_pass_with_other_weights_ends_what_is_published(pager, llama, nr_columns):
    ids, cache = random_ids(1, 200), PagedCache(llama, pager=pager)
    logits(llama, ids[:, :40], cache)
    CHANGES["data"](llama)
    logits(llama, ids[:, 40 : 40 + nr_columns], cache)
    CHANGES["data"](llama)
    logits(llama, ids[:, 40 + nr_columns :], cache)
    assert reused(llama, pager, ids) == 32


UNUSUAL = {
    "position_ids": {"position_ids": 2 * torch.arange(70)[None]},
    "token_type_ids": {"token_type_ids": torch.zeros_like(IDS)},
    "a hole in the mask": {"attention_mask": (torch.arange(70) != 1)[None].long()},
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_other_inputs_are_neither_published_nor_matched(pager, name):
    model = tiny_model("gpt2", **TWO_LAYERS)
    for nr_published in 0, 2:
        cache = PagedCache(model, pager=pager)
        # Only the first token is as it would be in a plain prompt.
        assert generate_counting(model, cache, IDS, **UNUSUAL[name])[2] <= 1
        assert published(pager) == nr_published
        assert reused(model, pager, IDS) == 32 * nr_published


def test_embeddings_and_images_never_pass_for_their_placeholder_ids(pager, llama):
    embeds = torch.randn(1, 70, 64)
    for nr_published in 0, 2:
        cache = PagedCache(llama, pager=pager)
        assert generate_counting(llama, cache, IDS, inputs_embeds=embeds, max_new_tokens=40)[2] == 0
        with pytest.raises(UnsupportedError, match="pixel_values"):
            logits(llama, IDS, PagedCache(llama, pager=pager), pixel_values=embeds)
        assert published(pager) == nr_published
        reused(llama, pager, IDS)


def test_an_unknown_argument_stops_publishing(pager, llama):
    cache = PagedCache(llama, pager=pager)
    logits(llama, IDS, cache, task=3)
    assert (published(pager), cache.reuse_obstacle) == (0, "the model was given task")


def test_pads_that_shape_the_keys_stop_publishing(pager):
    ids, mask = left_padded([100, 70])
    model = tiny_model("llama4_text", floor_scale=8)
    generate_counting(model, PagedCache(model, pager=pager), ids, attention_mask=mask)
    assert (reused(model, pager, ids[:1]), reused(model, pager, ids[1:, 30:])) == (96, 0)
    # Without position_ids, a plain pass counts the pads.
    model = tiny_model("gpt2", **TWO_LAYERS)
    logits(model, ids, PagedCache(model, pager=pager), attention_mask=mask)
    assert (reused(model, pager, ids[:1]), reused(model, pager, ids[1:, 30:])) == (96, 0)


def test_training_mode_autocast_and_hidden_state_turn_reuse_off(pager, llama, caplog):
    def attempt(cause):
        cache = PagedCache(llama, pager=pager)
        with computed_tokens(llama) as counts:
            cache.prefill(torch.cat([IDS, IDS], 1))
        assert (sum(counts), published(pager)) == (140, 2)
        assert cause in cache.reuse_obstacle
        assert caplog.text.count(cause) == 1

    reused(llama, pager, IDS)
    with torch.autocast("cpu", torch.bfloat16):
        attempt("autocast")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        attempt("all modules")
    mlp(llama).train()
    attempt("training mode")
    mlp(llama).eval().lock = threading.Lock()
    attempt("lock")


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_each_side_of_longropes_switch_has_its_own_prefixes(pager, family):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope |= {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    extra = {"original_max_position_embeddings": 64} if family == "phi3" else {}
    model = tiny_model(family, rope_parameters=rope, max_position_embeddings=256, **extra)
    ids = random_ids(1, 130)
    for length, expected in (40, 0), (100, 0), (50, 32), (130, 96), (65, 64):
        with PagedCache(model, pager=pager, chunk_tokens=16) as cache:
            with computed_tokens(model) as counts:
                actual = generate(model, ids[:, :length], cache, max_new_tokens=2)
            assert sum(counts) == length - expected + 1
        assert_close(torch.stack(actual.logits, 1), logits(model, actual.sequences[:, :-1])[:, -2:])


def test_dynamic_rope_that_another_call_has_stretched(pager):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=100, **TWO_LAYERS)
    reused(model, pager, IDS)
    logits(model, random_ids(1, 300))
    assert [reused(model, pager, IDS) for _ in range(2)] == [0, 64]


def shift_in_place(module, args, output):
    output.data += 1


STEERING = {
    "output": lambda x: mlp(x).register_forward_hook(lambda module, args, output: output + 1),
    "in place": lambda x: mlp(x).register_forward_hook(shift_in_place),
    "input": lambda x: mlp(x).register_forward_pre_hook(lambda module, args: (2 * args[0],)),
}


@pytest.mark.parametrize("name", STEERING)
def test_a_hook_that_steers_the_model_is_caught(pager, llama, name):
    for nr_published in 0, 2:
        with STEERING[name](llama), PagedCache(llama, pager=pager) as cache:
            assert generate_counting(llama, cache, IDS, max_new_tokens=30)[2] == 0
            assert "hook" in cache.reuse_obstacle
        assert published(pager) == nr_published
        reused(llama, pager, IDS)


def test_a_hook_that_rewrites_the_prompt_is_caught(pager, llama):
    reused(llama, pager, IDS)
    rewrite = lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] // 2})  # noqa: E731
    with llama.register_forward_pre_hook(rewrite, with_kwargs=True):
        assert generate_counting(llama, PagedCache(llama, pager=pager), IDS)[2] == 0


def test_a_hook_that_only_looks_does_not_stop_reuse(pager, llama):
    seen, hooks = [], mlp(llama)._forward_hooks
    with mlp(llama).register_forward_hook(lambda module, args, output: seen.append(output)):
        assert [reused(llama, pager, IDS[:, :64]) for _ in range(2)] == [0, 62]
        assert len(hooks) == 1
    assert reused(llama, pager, IDS) == 64


def lora(model, seed, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


def test_adapters_count_by_their_content_and_state(pager, llama):

    def is_new(model):
        return [reused(model, pager, IDS) for _ in range(2)] == [0, 64]

    assert is_new(llama)
    model = lora(llama, seed=1)
    assert is_new(model)
    assert is_new(lora(llama, seed=2))
    assert is_new(lora(llama, seed=1, lora_alpha=3))
    with model.disable_adapter():
        assert is_new(model)
    assert reused(model, pager, IDS) == reused(lora(llama, seed=1), pager, IDS) == 64
    model.add_adapter("other", copy.copy(model.peft_config["default"]))
    assert is_new(model.eval())
    model.set_adapter("other")
    assert is_new(model)
    model.model.model.layers[0].self_attn.q_proj.set_scale("other", 0.5)
    assert is_new(model)
    model.merge_adapter()
    assert is_new(model)


def test_an_adapter_chosen_for_one_call_is_caught(pager, llama):
    model = lora(llama, seed=1)
    reused(model, pager, IDS)
    cache = PagedCache(model, pager=pager)
    counts = generate_counting(model, cache, IDS, adapter_names=["__base__"], max_new_tokens=30)
    assert (counts[2], published(pager)) == (0, 2)


def test_prompt_tuning_neither_matches_nor_publishes(pager, llama):
    peft = pytest.importorskip("peft")
    reused(llama, pager, IDS)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(llama, config).eval()
    cache = PagedCache(model, pager=pager)
    assert generate_counting(model, cache, None, input_ids=IDS, max_new_tokens=30)[2] == 0
    assert published(pager) == 2
    with pytest.raises(UnsupportedError, match="virtual tokens"):
        cache.prefill(IDS)


@pytest.fixture
def digests(monkeypatch):
    """A list that gains an entry for each SHA-256 of a whole model."""
    calls, digest = [], _fingerprint._digest
    monkeypatch.setattr(_fingerprint, "_digest", lambda x: calls.append(1) or digest(x))
    return calls


def test_the_fingerprint_is_remembered_and_a_damaged_memo_is_harmless(tmp_path, digests):
    tensors, path = [torch.arange(1000.0), torch.ones(3, 5).T], tmp_path / FILE_NAME
    start = lambda: _fingerprint.fingerprint(tensors, Memo(FileShelf(str(tmp_path))))  # noqa: E731
    expected = start()
    assert (start(), len(digests)) == (expected, 1)
    intact = path.read_bytes()
    damaged = [intact[:at] for at in range(0, len(intact) - 1, 7)] + [b"\xff\0 \n" * 50]
    damaged += [
        intact[:at] + b"%x" % (intact[at] % 15) + intact[at + 1 :] for at in range(0, 230, 3)
    ]
    for content in set(damaged) - {intact}:
        path.write_bytes(content)
        digests.clear()
        assert (start(), start(), len(digests)) == (expected, expected, 1)
    path.chmod(0o666)
    assert (start(), len(digests)) == (expected, 2)
    path.unlink()
    path.mkdir()
    assert (start(), list(tmp_path.iterdir())) == (expected, [path])


def test_a_new_folder_learns_what_the_process_knows(tmp_path, digests):
    tensors, process = [torch.arange(1000.0)], Memo(None)
    memos = [Memo(FileShelf(str(x)), process) for x in (tmp_path / "missing", tmp_path)]
    results = {_fingerprint.fingerprint(tensors, memo) for memo in memos}
    assert results == {_fingerprint.fingerprint(tensors, Memo(FileShelf(str(tmp_path))))}
    assert len(digests) == 1


def test_the_fingerprint_depends_on_neither_threads_nor_seed_and_on_every_piece(monkeypatch):
    monkeypatch.setattr(_fingerprint, "_PIECE_BYTES", 64)
    tensors, results = [torch.arange(100.0), torch.empty(0), torch.tensor(True)], set()
    for nr_threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda count=nr_threads: count)
        results.add(_fingerprint.fingerprint(tensors, Memo(None)))
    assert len(results) == 1
    memo = Memo(None)
    for index in range(100):
        tensors[0][index] = -1
        results.add(_fingerprint.fingerprint(tensors, memo))
    assert len(results) == 101


def test_weights_that_change_under_the_digest_are_not_remembered(monkeypatch):
    tensors, memo, digest = [torch.zeros(10)], Memo(None), _fingerprint._digest
    with monkeypatch.context() as patch:
        patch.setattr(_fingerprint, "_digest", lambda x: digest([x[0].add_(1)]))
        assert _fingerprint.fingerprint(tensors, memo) is None
    assert _fingerprint.fingerprint([torch.zeros(10)], memo) == digest([torch.zeros(10)])


def test_a_gpu_gives_the_fingerprint_of_the_cpu_and_sees_any_change(gpu):
    tensors, memo = [torch.randn(70, 101), torch.randn(5)], Memo(None)
    moved = [tensor.to(CUDA) for tensor in tensors]
    results = {_fingerprint.fingerprint(x, memo) for x in (tensors, moved)}
    assert len(results) == 1
    for tensor, index in (
        (moved[0], (0, 0)),
        (moved[0], (40, 3)),
        (moved[0], (69, 100)),
        (moved[1], 4),
    ):
        tensor[index] *= -1
        results.add(_fingerprint.fingerprint(moved, memo))
    assert len(results) == 5
