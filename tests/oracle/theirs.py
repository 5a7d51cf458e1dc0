"""Runs kvpress on the first layers of a real model, and records what it saw and kept."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[2] / "docs" / "architecture.md"
NR_LAYERS = 6
NR_TOKENS = 512


@dataclass
class Prefill:
    """Each list has one [head][token][dim] tensor for each layer, after RoPE."""

    queries: list[torch.Tensor] = field(default_factory=list)
    keys: list[torch.Tensor] = field(default_factory=list)
    values: list[torch.Tensor] = field(default_factory=list)
    scores: list[torch.Tensor] = field(default_factory=list)  # [head][token]
    kept_keys: list[torch.Tensor] = field(default_factory=list)


class _RecordingCache(DynamicCache):
    """Rounds to bf16, as a quantizing policy does, so that both sides see the same numbers."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def update(self, keys, values, *args, **kwargs):
        keys, values = keys.bfloat16().float(), values.bfloat16().float()
        self._record.keys.append(keys[0])
        self._record.values.append(values[0])
        return super().update(keys, values, *args, **kwargs)


@cache
def model():
    return AutoModelForCausalLM.from_pretrained(
        MODEL, num_hidden_layers=NR_LAYERS, dtype=torch.float32
    )


@cache
def _token_ids():
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text()).input_ids
    assert len(ids) >= NR_TOKENS
    return torch.tensor([ids[:NR_TOKENS]])


def _attention_modules():
    return [layer.self_attn for layer in model().model.layers]


def rotated(rows, by):
    """Applies the model's RoPE for position `by` to all of [head][token][dim]."""
    cos, sin = model().model.rotary_emb(rows, torch.tensor([[by]]))
    return apply_rotary_pos_emb(rows[None], rows[None], cos, sin)[0][0]


def _record_scores(press, record):
    scorer = getattr(press, "press", press)
    score = scorer.score

    def recording(*args):
        scores = score(*args)
        record.scores.append(scores[0].clone())
        return scores

    scorer.score = recording


@torch.no_grad()
def prefill(press, attention="sdpa"):
    record = Prefill()

    def record_queries(module, _args, kwargs):
        rows = module.q_proj(kwargs["hidden_states"]).view(1, NR_TOKENS, -1, module.head_dim)
        rows = rows.transpose(1, 2)
        record.queries.append(
            apply_rotary_pos_emb(rows, rows, *kwargs["position_embeddings"])[0][0]
        )

    _record_scores(press, record)
    model().set_attn_implementation(attention)
    past = _RecordingCache(record)
    hooks = [
        module.register_forward_pre_hook(record_queries, with_kwargs=True)
        for module in _attention_modules()
    ]
    try:
        with press(model()):
            model().model(_token_ids(), past_key_values=past)
    finally:
        for hook in hooks:
            hook.remove()
    record.kept_keys = [layer.keys[0] for layer in past.layers]
    return record


def gathered_positions(record):
    """The kept sets, [layer][head], found by looking the surviving keys up."""
    sets = []
    for keys, kept_keys in zip(record.keys, record.kept_keys, strict=True):
        nearest = torch.cdist(kept_keys, keys, p=float("inf")).min(dim=-1)
        assert not nearest.values.any()
        sets.append([set(head.tolist()) for head in nearest.indices])
    return sets


def unmasked_positions():
    """The same after a prefill with AdaKVPress, which masks and does not gather."""
    sets = []
    for module in _attention_modules():
        _, heads, positions = module.masked_key_indices
        sets.append(
            [
                set(range(NR_TOKENS)) - set(positions[heads == head].tolist())
                for head in range(module.config.num_key_value_heads)
            ]
        )
    return sets
