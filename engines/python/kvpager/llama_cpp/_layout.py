"""Cuts llama.cpp's state of plain attention into blocks of tokens, and joins them again.

`Llama` makes its context with one sequence, so llama.cpp itself cannot be asked for a range. The
format is llama.cpp's own: a layout is used only if it reproduces a state that llama.cpp wrote.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class _Tensor:
    """[nr_rows][token][width] bytes after a header. Only a transposed V has several rows."""

    header: bytes
    nr_rows: int
    width: int


def _cells(nr_tokens: int) -> bytes:
    """Their count, and of each its position, that it is in one sequence, and in which."""
    cells = np.zeros((nr_tokens, 3), np.int32)
    cells[:, 0], cells[:, 1] = np.arange(nr_tokens), 1
    return struct.pack("I", nr_tokens) + cells.tobytes()


class Layout:
    def __init__(self, state: bytes, nr_tokens: int) -> None:
        """Raises struct.error, or learns nonsense, from another kind of state."""
        (name_bytes,) = struct.unpack_from("I", state)
        self._preamble = state[: 4 + name_bytes + 4]
        start = len(self._preamble) + len(_cells(nr_tokens))
        is_transposed, nr_layers = struct.unpack_from("II", state, start)
        self._tensors: list[_Tensor] = []
        at = start + 16
        while at < len(state) and len(self._tensors) < 2 * nr_layers:
            if is_transposed and len(self._tensors) >= nr_layers:
                _, width, nr_rows = struct.unpack_from("=iII", state, at)
            else:
                (_, width), nr_rows = struct.unpack_from("=iQ", state, at), 1
            self._tensors.append(_Tensor(state[start : at + 12], nr_rows, width))
            start = at = at + 12 + nr_rows * nr_tokens * width
        self.token_bytes = sum(x.nr_rows * x.width for x in self._tensors)

    @classmethod
    def learn(cls, states: list[bytes]) -> "Layout | None":
        """From the states after each of some tokens. None unless the last gives all of them."""
        try:
            layout = cls(states[-1], len(states))
        except struct.error:
            return None
        if not layout.token_bytes or not layout.fits(states[-1], len(states)):
            return None
        tokens = np.stack([layout.cut(states[-1], len(states), i, 1) for i in range(len(states))])
        joined = [layout.join(tokens[: i + 1], 1) for i in range(len(states))]
        return layout if joined == states else None

    def fits(self, state: bytes, nr_tokens: int) -> bool:
        """Whether it has exactly the positions below `nr_tokens`, in order."""
        head = self._preamble + _cells(nr_tokens)
        return len(state) == self._size(nr_tokens) and state.startswith(head)

    def cut(self, state: bytes, nr_tokens: int, first: int, count: int) -> Bytes:
        views = self._views(np.frombuffer(state, np.uint8), nr_tokens)
        parts = [rows[:, first * x.width : (first + count) * x.width] for x, _, rows in views]
        return np.concatenate(parts, axis=None)

    def join(self, blocks: Bytes, block_tokens: int) -> bytearray:
        """`blocks` is [block][bytes], from the first token on."""
        nr_tokens, at = len(blocks) * block_tokens, 0
        state = bytearray(self._size(nr_tokens))
        head = self._preamble + _cells(nr_tokens)
        state[: len(head)] = head
        for tensor, header, rows in self._views(np.frombuffer(state, np.uint8), nr_tokens):
            header[:] = np.frombuffer(tensor.header, np.uint8)
            end = at + tensor.nr_rows * block_tokens * tensor.width
            source = blocks[:, at:end].reshape(len(blocks), tensor.nr_rows, -1)
            rows.reshape(tensor.nr_rows, len(blocks), -1)[:] = source.swapaxes(0, 1)
            at = end
        return state

    def _size(self, nr_tokens: int) -> int:
        headers = sum(len(x.header) for x in self._tensors)
        return self._start(nr_tokens) + headers + nr_tokens * self.token_bytes

    def _start(self, nr_tokens: int) -> int:
        return len(self._preamble) + 4 + 12 * nr_tokens

    def _views(self, state: Bytes, nr_tokens: int) -> Iterator[tuple[_Tensor, Bytes, Bytes]]:
        at = self._start(nr_tokens)
        for tensor in self._tensors:
            start = at + len(tensor.header)
            end = start + tensor.nr_rows * nr_tokens * tensor.width
            yield tensor, state[at:start], state[start:end].reshape(tensor.nr_rows, -1)
            at = end
