"""The two operations of recurrent layers, and both in plain torch.

Each takes a layer's states, float32 [slots, ...], in a layout of its own. A span goes on from the state in
its source slot, or from zeros if it starts a sequence, and leaves the new state in its target slot.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from handrail.engine.blocks import Span
from handrail.engine.ops.devices import upload

# Tokens that are scanned at once. With a decay for each number of a key, every pair of them takes a vector.
_CHUNK_TOKENS, _CHUNK_TOKENS_BY_KEY = 64, 16
_NORM_EPSILON = 1e-6


class ScanInputs(NamedTuple):
    """Consecutive heads share the query and the key of a group."""

    query: Tensor  # [rows, groups, key size]
    key: Tensor
    value: Tensor  # [rows, heads, value size]
    log_decay: Tensor  # [rows, heads, 1 or key size]
    strength: Tensor  # [rows, heads]


class Recurrence(Protocol):
    """Inputs may have any floating type and any strides."""

    def convolve(
        self, states: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        """Causal, and each channel by itself. The weights are contiguous float32.

        states: [slots, taps - 1, channels]. rows: [rows, channels]. weight: [taps, channels], oldest first.
        """

    def scan(self, states: Tensor, inputs: ScanInputs, *, is_delta: bool) -> Tensor:
        """Token by token: state = decay * state + outer(key, strength * value), and query @ state comes out.

        The delta rule first takes key @ (decay * state) from the value. It gives a key the length 1, and a
        query that of one over the root of its size. states: [slots, heads, key size, value size].
        """


class _EqualSpans(NamedTuple):
    """Spans of one length, which are computed as one batch. All is on the device."""

    rows: Tensor  # [spans, length]
    sources: Tensor
    targets: Tensor
    is_new: Tensor


class TorchRecurrence:
    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        by_length = defaultdict(list)
        for span, row in zip(spans, accumulate((span.length for span in spans), initial=0), strict=False):
            by_length[span.length].append((row, span.source, span.target, span.start))
        self._batches = []
        for length, entries in by_length.items():
            first_rows, sources, targets, starts = upload(entries, device).unbind(1)
            rows = first_rows[:, None] + torch.arange(length, device=device)
            self._batches.append(_EqualSpans(rows, sources, targets, starts == 0))

    def convolve(
        self, states: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool
    ) -> Tensor:
        def convolve(state: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
            seen = torch.cat([state, own], dim=1)
            return (seen.unfold(1, len(weight), 1) * weight.T).sum(3), seen[:, own.shape[1] :]

        result = self._apply(convolve, states, [rows], rows.shape)
        if bias is not None:
            result += bias
        return (functional.silu(result) if silu else result).to(rows.dtype)

    def scan(self, states: Tensor, inputs: ScanInputs, *, is_delta: bool) -> Tensor:
        value = inputs.value
        return self._apply(partial(_scan, is_delta), states, inputs, value.shape).to(value.dtype)

    def _apply(
        self,
        compute: Callable[..., tuple[Tensor, Tensor]],
        states: Tensor,
        inputs: Sequence[Tensor],
        shape: torch.Size,
    ) -> Tensor:
        result = states.new_empty(shape)
        for rows, sources, targets, is_new in self._batches:
            state = states[sources].masked_fill_(is_new.view(-1, *[1] * (states.dim() - 1)), 0)
            result[rows], states[targets] = compute(state, *(one[rows].float() for one in inputs))
        return result


def _scan(is_delta: bool, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, strength = (one.transpose(1, 2) for one in inputs)  # heads before tokens
    if is_delta:
        query, key = (one * (one.square().sum(3, True) + _NORM_EPSILON).rsqrt() for one in (query, key))
        query = query * key.shape[3] ** -0.5
    query, key = (one.repeat_interleave(value.shape[1] // one.shape[1], 1) for one in (query, key))
    size, outputs = _CHUNK_TOKENS if log_decay.shape[3] == 1 else _CHUNK_TOKENS_BY_KEY, []
    parts = (query, key, value, log_decay, strength[..., None])
    for chunk in zip(*(one.split(size, 2) for one in parts), strict=True):
        output, state = _scan_chunk(is_delta, state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 2).transpose(1, 2), state


def _scan_chunk(is_delta: bool, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """All tokens at once: each reads the state from before the chunk, and what the earlier ones wrote."""
    query, key, value, log_decay, strength = inputs  # [spans, heads, tokens, ...]
    tokens, total = key.shape[2], log_decay.cumsum(2)
    is_later = torch.ones(tokens, tokens, dtype=torch.bool, device=key.device).triu(1)[..., None]
    between = (total[:, :, :, None] - total[:, :, None]).masked_fill(is_later, -torch.inf).exp()
    since_start = total.exp()

    def overlap(reader: Tensor) -> Tensor:
        """[spans, heads, reading token, writing token]"""
        if between.shape[4] == 1:
            return reader @ key.mT * between[..., 0]
        return (reader[:, :, :, None] * key[:, :, None] * between).sum(4)

    written = strength * (value - key * since_start @ state if is_delta else value)
    if is_delta and tokens > 1:
        system = strength * overlap(key)
        written = torch.linalg.solve_triangular(system, written, upper=False, unitriangular=True)
    output = query * since_start @ state + overlap(query) @ written
    return output, state * since_start[:, :, -1, :, None] + (key * between[:, :, -1]).mT @ written
