"""With matching parameters, our policies keep what kvpress keeps. Run by `make test-oracle`."""

import kvpress
import pytest
import torch

import ours
import theirs
from theirs import NR_LAYERS, NR_TOKENS

# Relative. The two sides add up their single-precision weights in different orders.
TOLERANCE = 2e-4
BUDGET = 128
SNAPKV = "window=32,pool=avg,width=5"


def removed(budget):
    return 1 - budget / NR_TOKENS


def replay(record, policy):
    return ours.replay(record, theirs.model().model.rotary_emb.inv_freq.tolist(), policy)


def assert_same_but_for_ties(got, expected, scores):
    """Two sets of indices into `scores`."""
    assert len(got) == len(expected)
    lowest_kept = scores[list(expected)].min().item()
    for index in got ^ expected:
        assert scores[index].item() == pytest.approx(lowest_kept, rel=TOLERANCE), index


def assert_same_sets(layers, expected, record):
    assert len(layers) == NR_LAYERS
    for heads, sets, scores in zip(layers, expected, record.scores, strict=True):
        for head, kept, head_scores in zip(heads, sets, scores, strict=True):
            assert_same_but_for_ties(set(head.positions), kept, head_scores)


@pytest.mark.parametrize(
    ("press", "options", "policy"),
    [
        (kvpress.StreamingLLMPress, {}, "streaming:positions=original"),
        (kvpress.TOVAPress, {}, "tova:recent=1"),
        (kvpress.SnapKVPress, {}, "snapkv:window=64"),
        (kvpress.SnapKVPress, {"window_size": 8, "kernel_size": 7}, "snapkv:window=8,width=7"),
    ],
)
def test_kept_sets_agree(press, options, policy):
    record = theirs.prefill(press(removed(BUDGET), **options))
    layers = replay(record, f"{policy},budget={BUDGET}")
    assert_same_sets(layers, theirs.gathered_positions(record), record)


def test_positions_by_rank_give_the_rerotated_keys():
    record = theirs.prefill(kvpress.KeyRerotationPress(kvpress.StreamingLLMPress(removed(BUDGET))))
    layers = replay(record, f"streaming:budget={BUDGET}")
    for heads, kept_keys in zip(layers, record.kept_keys, strict=True):
        # kvpress moves the newest keys back. We move the oldest on, and queries stay as they are.
        expected = theirs.rotated(kept_keys, NR_TOKENS - BUDGET)
        got = torch.stack([head.keys for head in heads])
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-3)


# At the larger budget the first layer would get more than there is.
@pytest.mark.parametrize("budget", [BUDGET, 384])
def test_pyramid_agrees(budget):
    record = theirs.prefill(kvpress.PyramidKVPress(removed(budget), window_size=8, beta=4))
    expected = theirs.gathered_positions(record)
    # With other parameters it falls back to SnapKV without a word.
    assert len({len(sets[0]) for sets in expected}) == NR_LAYERS
    policy = f"pyramidkv:budget={budget},window=8,pool=avg,width=5,beta=4,schedule=kvpress"
    assert_same_sets(replay(record, policy), expected, record)


def flattened(sets):
    return {head * NR_TOKENS + position for head, kept in enumerate(sets) for position in kept}


def run_ada(alpha):
    snapkv = kvpress.SnapKVPress(removed(BUDGET), window_size=32)
    record = theirs.prefill(kvpress.AdaKVPress(snapkv, alpha_safeguard=alpha))
    layers = replay(record, f"ada-snapkv:budget={BUDGET},{SNAPKV},alpha={alpha}")
    return layers, theirs.unmasked_positions(), record


def test_ada_agrees_when_heads_compete_for_everything():
    layers, expected, record = run_ada(0)
    assert max(abs(len(kept) - BUDGET) for sets in expected for kept in sets) > 10
    for heads, sets, scores in zip(layers, expected, record.scores, strict=True):
        got = flattened(head.positions for head in heads)
        assert_same_but_for_ties(got, flattened(sets), scores.flatten())


def test_ada_agrees_when_each_head_has_its_share():
    assert_same_sets(*run_ada(1))


@pytest.fixture(scope="module")
def observed():
    return theirs.prefill(kvpress.ObservedAttentionPress(0.5), attention="eager")


def assert_same_scores(layers, expected):
    got = torch.stack([torch.stack([head.scores for head in heads]) for heads in layers])
    torch.testing.assert_close(got, expected, rtol=TOLERANCE, atol=1e-7)


def test_h2o_sums_agree(observed):
    nr_rows = torch.arange(NR_TOKENS, 0, -1)
    layers = replay(observed, f"h2o:budget={NR_TOKENS}")
    assert_same_scores(layers, torch.stack(observed.scores) * nr_rows)


def test_zipcache_ranks_alike_with_every_query_a_probe(observed):
    layers = replay(observed, "zipcache:probes=1")
    assert_same_scores(layers, torch.stack(observed.scores))
    for heads, scores in zip(layers, observed.scores, strict=True):
        for head, head_scores in zip(heads, scores, strict=True):
            bits = torch.tensor(head.key_bits)
            assert head_scores[bits == 2].max() <= head_scores[bits == 4].min() * (1 + TOLERANCE)
