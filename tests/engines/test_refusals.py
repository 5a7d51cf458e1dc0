"""What cannot be served correctly is refused by name, with the cause."""

import pytest
import torch
from transformers import (
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.models.llama import modeling_llama

from kvpager import UnsupportedError
from kvpager.transformers import PagedCache
from support import (
    assert_close,
    assert_generates_alike,
    generate,
    logits,
    random_ids,
    tiny_config,
    tiny_model,
)

GROUPED = {"num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("deepseek_v3", {"num_key_value_heads": 4, "first_k_dense_replace": 4}, "latent"),
        ("mamba", {}, "recurrent"),
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"] * 2}, "recurrent"),
        ("gpt_neox_japanese", {}, "attention interface"),
        ("diffllama", GROUPED, "attention interface"),
        ("gpt2", {"add_cross_attention": True}, "encoder-decoder"),
        ("llama", {"head_dim": 512}, "head size"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"dtype": torch.float64}, "float64"),
    ],
)
def test_models(family, changes, cause):
    model = tiny_model(family, **changes)
    with pytest.raises(UnsupportedError, match=f"{type(model).__name__}.*{cause}"):
        PagedCache(model)


def test_an_encoder_decoder():
    model = T5ForConditionalGeneration(T5Config(vocab_size=32, d_model=16, d_ff=16, num_layers=1))
    with pytest.raises(UnsupportedError, match=r"T5.*encoder-decoder"):
        PagedCache(model)


def test_a_model_that_is_not_on_the_cpu(llama):
    with pytest.raises(UnsupportedError, match=r"Llama.*meta.*CPU"):
        PagedCache(llama.to("meta"))


def test_attention_with_a_formula_of_its_own(llama, monkeypatch):
    eager = modeling_llama.eager_attention_forward

    def warmer(*args, scaling, **kwargs):
        return eager(*args, scaling=scaling / 2, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", warmer)
    with pytest.raises(UnsupportedError, match="softmax"):
        PagedCache(llama)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"attention_mask": torch.zeros(1, 1, 4, 14)}, "4-D"),
        ({"output_attentions": True}, "output_attentions"),
        ({"position_ids": torch.arange(4, device="meta")[None]}, "CPU"),
        ({"is_causal": False}, "bidirectional"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "cu_seq_lens_q"),
    ],
)
def test_inputs(llama, inputs, cause):
    cache = PagedCache(llama)
    logits(llama, random_ids(1, 10), cache)
    with pytest.raises(UnsupportedError, match=f"LlamaForCausalLM.*{cause}"):
        logits(llama, random_ids(1, 4), cache, **inputs)
    assert cache.stats()["cache_tokens"] == 10


def test_attention_dropout():
    model = tiny_model("gpt2").train()
    with pytest.raises(UnsupportedError, match="eval"):
        logits(model, random_ids(1, 4), PagedCache(model))


def test_a_model_that_gained_precision_since():
    model = tiny_model("llama", dtype=torch.bfloat16)
    cache = PagedCache(model)
    with pytest.raises(UnsupportedError, match="bfloat16"):
        logits(model.float(), random_ids(1, 4), cache)


def test_a_multimodal_model_is_served_text_but_no_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(
        text_config=tiny_config("gemma3_text"),
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=1,
    )
    model, ids = Gemma3ForConditionalGeneration(config).eval(), random_ids(1, 60)
    types = torch.zeros_like(ids)
    cache = PagedCache(model, chunk_tokens=16)
    assert_generates_alike(model, cache, ids, token_type_ids=types)

    ids[0, 5:9] = types[0, 5:9] = 1
    with pytest.raises(UnsupportedError, match=r"Gemma3.*images"):
        generate(model, ids, cache, token_type_ids=types, pixel_values=torch.rand(1, 3, 8, 8))
    with pytest.raises(UnsupportedError, match=r"Gemma3.*bidirectional"):
        logits(model, ids, PagedCache(model), token_type_ids=types)
    with pytest.raises(UnsupportedError, match=r"Gemma3.*bidirectional"):
        generate(model, ids, PagedCache(model, chunk_tokens=1), token_type_ids=types)


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_longrope_is_served_on_either_side_of_its_switch_but_not_across(family):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope |= {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    extra = {"original_max_position_embeddings": 64} if family == "phi3" else {}
    model = tiny_model(family, rope_parameters=rope, max_position_embeddings=256, **extra)
    ids, cache = random_ids(1, 130), PagedCache(model, chunk_tokens=16)
    for length in 40, 100, 130, 65, 40:
        actual = generate(model, ids[:, :length], cache, max_new_tokens=3)
        expected = logits(model, actual.sequences[:, :-1])[:, -3:]
        assert_close(torch.stack(actual.logits, 1), expected)
    with pytest.raises(UnsupportedError, match="LongRoPE"):
        generate(model, ids[:, :60], cache, max_new_tokens=10)
    assert cache.get_seq_length() == 64


def test_dynamic_rope_is_served_up_to_its_trained_length():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model = tiny_model("llama", rope_parameters=rope, max_position_embeddings=64)
    cache = PagedCache(model)
    assert_generates_alike(model, cache, random_ids(1, 57))
    with pytest.raises(UnsupportedError, match="dynamic RoPE"):
        generate(model, random_ids(1, 58), cache)


def test_a_window_that_only_the_dense_cache_would_apply():
    model = tiny_model("llama", sliding_window=40)
    cache = PagedCache(model)
    assert_generates_alike(model, cache, random_ids(1, 33))
    with pytest.raises(UnsupportedError, match="window of 40"):
        generate(model, random_ids(1, 34), cache)
