"""Checks of prefix reuse, which count the tokens that really go through the model."""

import contextlib
from unittest import mock

import torch

from kvpager.transformers import PagedCache
from support import assert_same_generation, generate

PAGE = 32
NEW_TOKENS = 3


@contextlib.contextmanager
def computed_tokens(model):
    """A list that gains each pass's rows times columns. It is no hook, which a cache would see."""
    counts, table, embedding = [], model.get_input_embeddings(), torch.nn.functional.embedding
    depth = 0

    def count(ids, weight, *args, **kwargs):
        # Under a torch function mode, the function calls itself once more by its name.
        nonlocal depth
        if weight is table.weight and not depth:
            counts.append(ids.numel())
        depth += 1
        try:
            return embedding(ids, weight, *args, **kwargs)
        finally:
            depth -= 1

    with mock.patch("torch.nn.functional.embedding", count):
        yield counts


def generate_counting(model, cache, ids, **options):
    """Compares with DynamicCache. Returns the text, the tokens computed and those said reused."""
    # Without a mask, generate would take a generated pad token for padding.
    mask = None if ids is None else torch.ones_like(ids)
    options = {"max_new_tokens": NEW_TOKENS, "attention_mask": mask} | options
    before = cache.stats()
    with computed_tokens(model) as counts:
        actual = generate(model, ids, cache, **options)
    assert_same_generation(actual, generate(model, ids, **options))
    after = cache.stats()
    reused = after["tokens_reused"] - before["tokens_reused"]
    assert reused == after["cache_tokens_reused"] - before["cache_tokens_reused"]
    return actual.sequences, sum(counts), reused


def reused(model, pager, ids, **settings):
    """How many of one row's tokens a new cache skips. Its output must be right."""
    with PagedCache(model, pager=pager, **settings) as cache:
        _, nr_computed, nr_reused = generate_counting(model, cache, ids)
    assert nr_computed == ids.numel() - nr_reused + NEW_TOKENS - 1
    return nr_reused


def published(pager):
    return pager.stats()["blocks_published"]
