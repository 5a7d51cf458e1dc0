"""One forward pass as one transaction on every row's sequence.

With the model on a GPU, nothing that a layer does here waits for the device: whatever the host
must know is read before the first layer.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _abi
from .._abi import check, lib
from .._torch import DTYPES, HOST, MEMORIES, attend_call, check_tensor, current_stream
from ..errors import BudgetError, InvalidArgumentError, UnsupportedError
from . import _dispatch, _history
from ._history import History
from ._placeholders import PagedMask, PagedStates, check_placeholders
from ._store import Store

# A mask, and the window of the layer that it is given to.
_LayerMask = tuple[PagedMask, int]

_CHANGED = "its layers have changed since the cache was made"


def _address(array: torch.Tensor | None, index: int) -> int | None:
    return None if array is None else array.data_ptr() + index * array.itemsize


class _NoGradient(torch.autograd.Function):
    """Ties the output to its inputs, so that backward fails where it would skip attention."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise UnsupportedError("gradients do not flow through a PagedCache; train without one")


def run_step(
    store: Store,
    forward: _dispatch.Function,
    inputs: Mapping[str, Any],
    make_step: "Callable[[Store, History, int], Step] | None" = None,
) -> Any:
    """Calls `forward()`. If that raises anything at all, the cache stays as it was."""
    with store.use():
        start = store.committed_length()
        padding = _history.read_padding(inputs)
        new = _history.describe(inputs, padding, start, store.geometry.device)
        long_rope = store.rope.is_long(_history.positions(inputs, start, new.nr_columns))
        if (window := store.geometry.unmasked_window) and start + new.nr_columns > window:
            raise UnsupportedError(
                f"its configuration has a sliding window of {window} tokens that its mask lacks, "
                "so beyond that its results depend on the cache"
            )
        if not start:
            store.reset(len(new))
        elif len(new) != len(store.history):
            raise InvalidArgumentError(
                f"the cache holds {len(store.history)} rows, but the input has {len(new)}"
            )
        elif long_rope != store.long_rope:
            raise store.rope.switch_error()
        _history.check_padding(store.history, padding)
        history = store.history.join(new, axis=1)
        if store.batch.projects and any(shape.rope for shape in store.geometry.layers):
            _history.check_positions(inputs, history, start)
        watch = store.reuse and store.reuse.before_step(store, inputs, new.nr_columns, long_rope)
        store.before_step()
        step = (make_step or Step)(store, history, start)
        step.has_padding_mask, step.may_publish = padding is not None, watch is not None
        try:
            store.unsettled, store.step_columns = True, new.nr_columns
            step.begin()
            with watch.installed() if watch else contextlib.nullcontext():
                outputs = _dispatch.run(step, forward)
            step.commit()
            store.history, store.long_rope, store.unsettled = history, long_rope, False
        finally:
            store.step_columns = 0
            store.updated.clear()
            store.settle()
        if store.reuse and watch:
            store.reuse.after_step(store, watch, step.has_pruned)
        store.after_step()
        return outputs


class Step(_dispatch.ForwardPass):
    """Appends and attends for each layer in turn. The structs are filled once and reused."""

    # Whether the pass was given an attention_mask.
    has_padding_mask = False
    # Blocks are named by their token ids, so then those are read from the device.
    may_publish = False
    # Whether a layer went without some tokens, so that the later ones' keys are not the model's.
    has_pruned = False

    def __init__(self, store: Store, history: History, start: int) -> None:
        self._store = store
        self._geometry = store.geometry
        self._device = store.geometry.device
        self._layer = 0
        self._stored = history.stored
        self._start = start
        self._tokens = history.fields[:, start:, _history.TOKEN]
        self._nr_rows = len(history)
        kept = self._stored[:, start:]
        # The rows that have new tokens.
        self._rows = [row for row, has_any in enumerate(kept.any(1).tolist()) if has_any]
        self._seqs = [store.batch.seqs[row] for row in self._rows]

        self._call = attend_call(store.batch.pager.threads, self._device)
        self._items = (_abi.AttendItem * len(self._rows))(
            *(_abi.AttendItem(seq=seq) for seq in self._seqs)
        )
        self._queries = [item.queries for item in self._items]
        self._outputs = [item.output for item in self._items]
        self._appends = (_abi.AppendItem * len(self._rows))(
            *(_abi.AppendItem(seq=seq) for seq in self._seqs)
        )
        self._keys = [item.keys for item in self._appends]
        self._values = [item.values for item in self._appends]
        memory = MEMORIES[self._device.type]
        for view in (*self._queries, *self._outputs, *self._keys, *self._values):
            view.memory = memory
        self._stream: int | None = None
        self._mask: _LayerMask | None = None
        self._first_visible: dict[_LayerMask, torch.Tensor | None] = {}
        self._lay_out(kept)

    def _lay_out(self, kept: torch.Tensor) -> None:
        """Sets the columns of the layers' tensors: bool [row, column], false for pads."""
        self._nr_columns = kept.shape[1]
        counts: list[int] = kept.sum(1).tolist()
        # With pads among the columns, tensors are packed into [token, head, dim] first.
        self._kept = None if min(counts) == self._nr_columns else kept
        # By rows and columns, since indexing by a mask would wait for the device to count it.
        self._kept_at = () if self._kept is None else kept.nonzero().to(self._device).unbind(1)
        # Where each row's first token lies among all the tokens.
        firsts = list(itertools.accumulate(counts, initial=0))
        self._firsts = [firsts[row] for row in self._rows]
        self._spans = [(seq, counts[row]) for seq, row in zip(self._seqs, self._rows, strict=True)]
        for item, append, row in zip(self._items, self._appends, self._rows, strict=True):
            item.nr_queries = append.nr_tokens = counts[row]

    def begin(self) -> None:
        tokens = None
        if self._device == HOST or self._store.batch.reads_token_ids or self.may_publish:
            tokens = self._per_token(self._tokens.cpu())
        try:
            self._begin_rows(tokens)
        except BudgetError:
            if not self._store.batch.is_lossy or len(self._spans) == 1:
                raise
            # Rows that had begun could not be compressed. Now they can, and the pager knows to.
            for seq, _ in self._spans:
                check(lib.kvp_step_abort(seq))
            self._begin_rows(tokens)

    def _begin_rows(self, tokens: torch.Tensor | None) -> None:
        for (seq, count), first in zip(self._spans, self._firsts, strict=True):
            check(lib.kvp_step_begin(seq, count, _address(tokens, first)))

    def commit(self) -> None:
        if self._layer != len(self._geometry.layers):
            raise UnsupportedError(_CHANGED)
        for seq, _ in self._spans:
            check(lib.kvp_step_commit_deferred(seq))

    def build_mask(self, **arguments: Any) -> object:
        padding = arguments.get("attention_mask")
        if isinstance(padding, PagedMask):
            return padding
        if padding is not None and not self._is_our_padding(padding):
            raise UnsupportedError("it changes the padding mask that it is given")
        return PagedMask(**arguments)

    def _is_our_padding(self, padding: torch.Tensor) -> bool:
        # A model that changes a given mask shows that on its prompt. Decoding reads it only once.
        if self._device != HOST and self.has_padding_mask and self._start and self._nr_columns == 1:
            return padding.shape == self._stored.shape
        return torch.equal(padding.cpu(), self._stored)

    def attention_function(self, eager: _dispatch.Function) -> _dispatch.Function:
        return self._attend

    def _attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: PagedStates,
        value: PagedStates,
        attention_mask: PagedMask,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        check_placeholders(key, value, attention_mask)
        if dropout and module.training:
            raise UnsupportedError("it is in training mode, with dropout; call model.eval()")
        layer, geometry = self._layer, self._geometry
        if layer >= len(geometry.layers) or geometry.sources[layer] != key.layer_idx:
            raise UnsupportedError(_CHANGED)
        shape = geometry.layers[layer]
        self._layer += 1
        if self._device != HOST and (stream := current_stream(self._device)) != self._stream:
            self._store.batch.set_stream(stream)
            self._stream = stream
        if not shape.shares_back:
            self._append(layer, key.new, value.new)

        call = self._call
        call.layer, call.scale, call.softcap = layer, scaling or 0.0, softcap or 0.0
        sinks = (
            None if s_aux is None else self._store.sink_logits(layer, s_aux).view(shape.nr_q_heads)
        )
        call.sink_logits = _address(sinks, 0)
        self._use_mask((attention_mask, shape.window))
        queries = self._point(self._queries, query, shape.nr_q_heads, shape.key_dim)
        output = self._attend_rows(queries, shape.nr_q_heads, shape.value_dim)
        if torch.is_grad_enabled():
            sources = [x for x in (query, key.new, value.new, s_aux) if x is not None]
            output = _NoGradient.apply(output, *sources)
        return output, None

    def _append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        shape, dtype = self._geometry.layers[layer], self._geometry.dtype
        if dtype != torch.float32 and not keys.dtype == values.dtype == dtype:
            raise UnsupportedError(f"it now computes in {keys.dtype}, but the cache holds {dtype}")
        keys = self._point(self._keys, keys, shape.nr_kv_heads, shape.key_dim)
        values = self._point(self._values, values, shape.nr_kv_heads, shape.value_dim)
        if self._rows:
            check(lib.kvp_append(layer, self._appends, len(self._rows)))

    def _attend_rows(self, queries: torch.Tensor, nr_heads: int, dim: int) -> torch.Tensor:
        dense = (self._nr_rows, self._nr_columns, nr_heads, dim)
        output = queries.new_empty(dense if self._kept is None else (len(queries), nr_heads, dim))
        address, dtype = output.data_ptr(), DTYPES[output.dtype]
        token_bytes = nr_heads * dim * output.itemsize
        for view, first in zip(self._outputs, self._firsts, strict=True):
            view.data, view.dtype = address + first * token_bytes, dtype
        if self._rows:
            self._call_attend(queries)
        if self._kept is None:
            return output
        return output.new_zeros(dense).index_put_(self._kept_at, output)

    def _call_attend(self, queries: torch.Tensor) -> None:
        check(lib.kvp_attend(self._call, self._items, len(self._rows)))

    def _point(
        self, views: list[_abi.Tensor], tensor: torch.Tensor, nr_heads: int, dim: int
    ) -> torch.Tensor:
        """Aims each row's view at [batch, head, token, dim]. The result owns the memory."""
        check_tensor("activations", tensor, self._device)
        if tensor.shape != (self._nr_rows, nr_heads, self._nr_columns, dim):
            raise UnsupportedError(f"{_CHANGED}, or it adds tokens of its own to the input")
        if self._kept is not None:
            tensor = tensor.transpose(1, 2)[self._kept_at].contiguous()
            outer, head_stride, token_stride = nr_heads * dim, dim, nr_heads * dim
            indices = self._firsts
        else:
            outer, head_stride, token_stride, dim_stride = tensor.stride()
            if dim_stride != 1 or not (head_stride and token_stride):
                tensor = tensor.clone(memory_format=torch.contiguous_format)
                outer, head_stride, token_stride, _ = tensor.stride()
            indices = self._rows
        address, dtype, outer_bytes = (
            tensor.data_ptr(),
            DTYPES[tensor.dtype],
            outer * tensor.itemsize,
        )
        for view, index in zip(views, indices, strict=True):
            view.data, view.dtype = address + index * outer_bytes, dtype
            view.token_stride, view.head_stride = token_stride, head_stride
        return tensor

    def _use_mask(self, mask: _LayerMask) -> None:
        if mask == self._mask:
            return
        if mask not in self._first_visible:
            self._first_visible[mask] = self._first_positions(*mask)
        firsts = self._first_visible[mask]
        for item, first in zip(self._items, self._firsts, strict=True):
            item.first_visible = _address(firsts, first)
        self._mask = mask

    def _first_positions(self, mask: PagedMask, window: int) -> torch.Tensor | None:
        """Each new token's first visible position; None if the layer's window says as much."""
        columns = mask.first_columns()
        if columns is None:
            if window:
                raise UnsupportedError(_CHANGED)
            return None
        # Masks count columns, pads included. Positions count stored tokens.
        positions = self._stored.cumsum(1) - self._stored.long()
        firsts = self._per_token(positions.gather(1, columns))
        own = self._per_token(positions[:, self._start :])
        implied = (own + 1 - window).clamp(min=0) if window else torch.zeros_like(own)
        if (firsts < implied).any():
            raise UnsupportedError("its attention mask reaches beyond its sliding window")
        return None if torch.equal(firsts, implied) else firsts.int()

    def _per_token(self, per_column: torch.Tensor) -> torch.Tensor:
        """[batch, new column] without its pads, flat and contiguous."""
        flat = per_column.flatten() if self._kept is None else per_column[self._kept]
        return flat.contiguous()
