"""Stands in for a model's layers. The code around them, from embeddings to head, stays the model's own.

Each layer but the last only notes its arguments. The last unpads, runs the program and pads again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.encoders.attention import PaddedMask
from handrail.engine.encoders.calls import LayerCall, Place
from handrail.engine.encoders.layout import current_layout
from handrail.engine.encoders.program import LayerProgram, SequenceRows
from handrail.engine.models.lowering.graph import LoweringError


def refuse(reason: object) -> HandrailError:
    return HandrailError(f"The encoder cannot be packed: the model {reason}.", ErrorCode.UNSUPPORTED)


class _NotedCalls(list[dict[str, Any]]):
    """Passes from one layer to the next in place of the hidden states."""


class LayerStack:
    def __init__(
        self,
        program: LayerProgram,
        calls: Sequence[LayerCall],
        places: Sequence[tuple[int, Place]],
        *,
        is_eager: bool,
    ) -> None:
        """places: where each of the program's inputs is among the calls' arguments."""
        self.program, self._calls, self._places = program, calls, places
        self._forms, self._is_eager = [one.form for one in program.attentions], is_eager
        self._uses_distances = any(one.uses_distances for one in self._forms)
        # A server puts its own here, which waits until a step that many callers share has been computed.
        self.run: Callable[[list[SequenceRows]], list[Tensor]] = self.compute

    @torch.inference_mode()
    def compute(self, sequences: list[SequenceRows]) -> list[Tensor]:
        """[length, width] for each. They may come from any callers, and none changes another's result."""
        return self.program(sequences)

    def take_call(self, *args: Any, **kwargs: Any) -> object:
        hidden = args[0] if args else kwargs[self._calls[0].names[0]]
        noted = hidden if isinstance(hidden, _NotedCalls) else _NotedCalls()
        call = self._calls[len(noted)]
        try:
            noted.append(call.bind(args, kwargs))
            if len(noted) < len(self._calls):
                return call.answer(noted)
            calls, noted[:] = [*noted], ()  # the list holds itself
            return call.answer(self._run_padded(calls))
        except LoweringError as error:
            raise refuse(error) from None

    def _run_padded(self, calls: Sequence[dict[str, Any]]) -> Tensor:
        given = (
            calls[at][name] if index is None else calls[at][name][index] for at, (name, index) in self._places
        )
        count, length, _ = calls[0][self._calls[0].names[0]].shape
        inputs = [one.detach().reshape(len(one), length, -1).expand(count, -1, -1) for one in given]
        if (is_real := self._find_padding(calls[0], count, length)) is None:
            lengths = [*(current_layout().lengths or [length] * count)]
            rows = self.run_rows([one.flatten(0, 1) for one in inputs], lengths, lengths)
            return rows.view(count, length, rows.shape[1])
        places: tuple[Tensor, ...]  # of the rows to compute, in the batch and in their texts
        if current_layout().computes_padding:
            order, lengths, key_counts = self._place_padding(is_real)
            places = (torch.arange(count).repeat_interleave(length), order.flatten())
        else:
            lengths = key_counts = is_real.sum(1).tolist()
            places = torch.where(is_real)
        rows = self.run_rows([one[places] for one in inputs], lengths, key_counts)
        return rows.new_zeros(count, length, rows.shape[1]).index_put_(places, rows)

    def run_rows(self, inputs: Sequence[Tensor], lengths: Sequence[int], key_counts: Sequence[int]) -> Tensor:
        parts = zip(*(one.split_with_sizes(lengths) for one in inputs), strict=True)
        sequences = [one for one in map(SequenceRows, parts, lengths, key_counts) if one.length]
        return torch.cat(self.run(sequences)) if sequences else torch.empty(0, self.program.width)

    def _find_padding(self, arguments: dict[str, Any], count: int, length: int) -> Tensor | None:
        """Which tokens are real, unless all are."""
        mask = next((one for one in arguments.values() if isinstance(one, PaddedMask)), None)
        if mask is None or current_layout().lengths:
            return None
        if mask.is_real is None:
            if not mask.joins_neighbours(count, length):
                raise LoweringError("was given positions that start again within a row")
            return None
        if mask.is_real.shape != (count, length):
            raise LoweringError("was given a mask of another shape than its tokens")
        if mask.is_real.all():
            return None
        if self._uses_distances and _has_gaps(mask.is_real):
            raise LoweringError("was given padding between tokens")
        return mask.is_real

    def _place_padding(self, is_real: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The order of each row's tokens; lengths; and counts of keys, which come first in a sequence."""
        length, counts, firsts = is_real.shape[1], is_real.sum(1).tolist(), is_real.byte().argmax(1).tolist()
        is_causal = all(one.causal for one in self._forms)
        # A query that sees no key gets zeros, as from `sdpa`. `eager` spreads it over all the keys.
        window = min(one.layer.window or length for one in self._forms)
        if self._is_eager and (length - min(counts) >= window or (is_causal and any(firsts))):
            raise LoweringError("has eager attention, and was given padding that sees no token")
        if is_causal and not _has_gaps(is_real):  # padding on the left is a sequence with no keys
            lengths = [size for first in firsts for size in (first, length - first)]
            key_counts = [size for count in counts for size in (0, count)]
            return torch.arange(length).expand_as(is_real), lengths, key_counts
        uses_order = self._uses_distances or any(one.causal for one in self._forms)
        if uses_order and (any(firsts) or _has_gaps(is_real)):
            raise LoweringError("was given padding on the left or between tokens")
        return (~is_real).argsort(dim=1, stable=True), [length] * len(counts), counts


def _has_gaps(is_real: Tensor) -> bool:
    starts = (is_real[:, 1:] > is_real[:, :-1]).sum(1) + is_real[:, 0]
    return bool((starts > 1).any())
