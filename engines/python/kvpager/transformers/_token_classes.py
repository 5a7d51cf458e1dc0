"""Sorts a vocabulary into special tokens, punctuation and the rest, as FastGen needs."""

import functools
import string
import unicodedata
import weakref
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .. import _abi
from ..errors import InvalidArgumentError, first_line

_known: "weakref.WeakKeyDictionary[Any, bytes]" = weakref.WeakKeyDictionary()


def check_tokenizer(tokenizer: object) -> None:
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InvalidArgumentError(
            f"tokenizer must be a transformers tokenizer, not {type(tokenizer).__name__}"
        )


def token_classes(model: PreTrainedModel, tokenizer: Any) -> bytes:
    """The `enum kvp_token_class` of each id. Without a tokenizer, the model's own is loaded."""
    classes = _load(model.name_or_path) if tokenizer is None else _classify(tokenizer)
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return classes.ljust(vocabulary, bytes([_abi.TOKEN_ORDINARY]))


@functools.cache
def _load(name: str) -> bytes:
    try:
        if not name:
            raise ValueError("the model was not loaded by name")
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # A folder without a tokenizer's files may give an empty one.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{name} holds no vocabulary")
    except MemoryError:
        raise
    # A bad name raises whatever the hub client or a file parser happens to.
    except Exception as error:
        raise InvalidArgumentError(
            "this policy tells special tokens and punctuation from others, and the model's "
            f"tokenizer could not be loaded ({first_line(error)}); "
            "pass PagedCache(..., tokenizer=tokenizer)"
        ) from error
    return _classify(tokenizer)


def _classify(tokenizer: Any) -> bytes:
    if len(_known.get(tokenizer, b"")) != len(tokenizer):
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        special = {token for token, x in tokenizer.added_tokens_decoder.items() if x.special}
        special.update(tokenizer.all_special_ids)
        _known[tokenizer] = bytes(
            _abi.TOKEN_SPECIAL if token in special else _class_of(text)
            for token, text in enumerate(texts)
        )
    return _known[tokenizer]


def _class_of(text: str) -> int:
    marks = text.strip()
    if marks and all(c in string.punctuation or unicodedata.category(c)[0] == "P" for c in marks):
        return _abi.TOKEN_PUNCTUATION
    return _abi.TOKEN_ORDINARY
