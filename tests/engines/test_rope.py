"""Positions by cache rank, and the measurement of RoPE that they rest on."""

import pytest
import torch

from kvpager import PolicyTraits
from kvpager.transformers import PagedCache
from kvpager.transformers._description import describe
from support import assert_close, generate, logits, random_ids, tiny_model


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


def measured(model):
    return [layer.rope for layer in describe(model, PolicyTraits.USES_ROPE, None).geometry.layers]


# A family, its changes, and the pairs and interleaving that each layer has.
LAYOUTS = [
    ("llama", {}, [(8, False)] * 4),
    ("llama", {"dtype": torch.bfloat16}, [(8, False)] * 4),
    ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=1024), [(8, False)] * 4),
    ("gpt_neox", rope(partial_rotary_factor=0.25), [(2, False)] * 4),
    ("cohere", {}, [(8, True)] * 4),
    ("glm", {"head_dim": 16, "num_key_value_heads": 2}, [(4, True)] * 4),
    ("smollm3", {"num_key_value_heads": 2}, [(8, False)] * 3 + [None]),
]


@pytest.mark.parametrize(("family", "changes", "layouts"), LAYOUTS)
def test_layout_and_frequencies_are_measured(family, changes, layouts):
    model = tiny_model(family, **changes)
    ropes = measured(model)
    assert [x and (len(x.frequencies), x.interleaved) for x in ropes] == layouts
    expected = model.base_model.rotary_emb.inv_freq.float()
    assert_close(torch.tensor(ropes[0].frequencies), expected, 2e-7)


def test_each_layer_has_its_own_frequencies():
    sliding, full, *_ = measured(tiny_model("gemma3_text"))
    assert sliding.frequencies[-1] > 10 * full.frequencies[-1] > 0


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {}), ("llama", rope("dynamic", factor=2.0))]
)
def test_positions_that_cannot_be_shifted_stay_as_they_are(family, changes):
    model = tiny_model(family, **changes)
    assert measured(model) == [None] * 4
    cache = PagedCache(model, policy="streaming:budget=40")
    generate(model, random_ids(1, 100), cache)
    assert not cache.kept(0, 0).shifts.any()


@pytest.mark.parametrize("policy", ["streaming:budget=48", "cascade:budget=48,sinks=4,rings=2"])
@pytest.mark.parametrize(("family", "changes"), [layout[:2] for layout in LAYOUTS[2:6]])
def test_far_past_the_trained_length_survivors_count_as_neighbours(policy, family, changes):
    # One layer's keys depend on nothing but their token, and one head keeps one set of them.
    single = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model(family, **changes | single | {"max_position_embeddings": 64})
    ids, cache = random_ids(1, 1001), PagedCache(model, policy=policy)
    for chunk in ids[:, :-1].split(10, dim=1):
        logits(model, chunk, cache)
    positions = cache.kept(0, 0).positions.tolist()
    assert positions[:4] == [0, 1, 2, 3]
    expected = logits(model, ids[:, [*positions, 1000]])[:, -1:]
    assert_close(logits(model, ids[:, -1:], cache), expected, 5e-3)
