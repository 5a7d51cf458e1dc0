"""The two forms in which states are cached: blocks that prompts share, and whole snapshots."""

import secrets
import struct
from collections.abc import Sequence

import numpy as np

from ..blocks import BlockStatus, Namespace, chain_keys
from ._layout import Layout

_PIECE_BYTES = 16 << 20
# A random id, and the state's size.
_MANIFEST = struct.Struct("=16sQ")

# A state, and how many tokens it holds.
Found = tuple[bytearray, int] | None


class Blocks:
    def __init__(self, space: Namespace, layout: Layout, block_tokens: int) -> None:
        self._space, self._layout, self._block_tokens = space, layout, block_tokens

    def contains(self, tokens: Sequence[int]) -> bool:
        keys = chain_keys(tokens[: self._block_tokens], self._block_tokens)
        return self._space.probe(keys, chain=True, peek=True).nr_leading > 0

    def load(self, tokens: Sequence[int], nr_held: int) -> Found:
        """The longest cached prefix, if it has more than `nr_held` tokens."""
        keys = chain_keys(tokens, self._block_tokens)
        nr_blocks = self._space.probe(keys, chain=True).nr_leading
        if nr_blocks * self._block_tokens <= nr_held:
            return None
        blocks = np.empty((nr_blocks, self._block_tokens * self._layout.token_bytes), np.uint8)
        nr_blocks = self._space.get(keys[:nr_blocks], list(blocks), chain=True).nr_leading
        nr_tokens = nr_blocks * self._block_tokens
        if nr_tokens <= nr_held:
            return None
        return self._layout.join(blocks[:nr_blocks], self._block_tokens), nr_tokens

    def store(self, tokens: Sequence[int], state: bytes, nr_held: int) -> None:
        """`tokens` are the first of the `nr_held` that the state has."""
        if not self._layout.fits(state, nr_held):
            return
        keys, size = chain_keys(tokens, self._block_tokens), self._block_tokens
        for index, status in enumerate(self._space.probe(keys, chain=True, peek=True).statuses):
            if status is BlockStatus.OK:
                continue
            block = self._layout.cut(state, nr_held, index * size, size)
            parent = keys[index - 1] if index else b""
            if not self._space.put([keys[index]], [block], chain=True, parent=parent).nr_leading:
                break


class Snapshots:
    """The tokens' key holds a manifest. Its id keeps two writers' pieces from being mixed."""

    def __init__(self, space: Namespace) -> None:
        self._space = space

    def contains(self, tokens: Sequence[int]) -> bool:
        return bool(self._candidates(tokens))

    def load(self, tokens: Sequence[int], nr_held: int) -> Found:
        for nr_tokens, key in reversed(self._candidates(tokens)):
            if nr_tokens > nr_held and (found := self._find(key)):
                state = bytearray(found[1])
                keys = _piece_keys(*found)
                if self._space.get(keys, _pieces(state)).nr_leading == len(keys):
                    return state, nr_tokens
        return None

    def store(self, tokens: Sequence[int], state: bytes, nr_held: int) -> None:
        if not tokens or len(tokens) != nr_held or self._find(key := chain_keys(tokens, 1)[-1]):
            return
        manifest = secrets.token_bytes(16), len(state)
        keys = _piece_keys(*manifest)
        if self._space.put(keys, _pieces(state)).nr_leading == len(keys):
            self._space.put([key], [_MANIFEST.pack(*manifest)])

    def _candidates(self, tokens: Sequence[int]) -> list[tuple[int, bytes]]:
        # A snapshot cannot be cut back, and the last token is needed for its logits.
        keys = chain_keys(tokens[:-1], 1)
        statuses = self._space.probe(keys, peek=True).statuses
        return [(i + 1, key) for i, key in enumerate(keys) if statuses[i] is BlockStatus.OK]

    def _find(self, key: bytes) -> tuple[bytes, int] | None:
        """The manifest, if it and all its pieces are cached."""
        value = bytearray(_MANIFEST.size)
        if not self._space.get([key], [value]).nr_leading:
            return None
        name, nr_bytes = _MANIFEST.unpack(value)
        keys = _piece_keys(name, nr_bytes)
        return (name, nr_bytes) if self._space.probe(keys).nr_leading == len(keys) else None


def _piece_keys(name: bytes, nr_bytes: int) -> list[bytes]:
    return [_MANIFEST.pack(name, at) for at in range(0, nr_bytes, _PIECE_BYTES)]


def _pieces(state: bytes | bytearray) -> list[memoryview]:
    memory = memoryview(state)
    return [memory[at : at + _PIECE_BYTES] for at in range(0, len(state), _PIECE_BYTES)]
