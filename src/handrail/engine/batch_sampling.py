"""From a batch's logits to its tokens on the device, with one small copy to the host.

The rules are `Sampler`'s, and so is the token, up to rounding in double precision. Nothing here reads
a tensor's values or makes a shape depend on them, since either would wait for the device.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from handrail.engine.batch_filters import BLOCK, Filters, sample_rows
from handrail.engine.ops.devices import upload
from handrail.engine.sampling import Draw, Drawn, Sampler, Score, compute_logprobs

_Key = TypeVar("_Key", bound=Hashable)

_WIDE_LOGITS = 10**7  # sampled at once without top-k; sorting them takes some 40 bytes each


@dataclass(frozen=True, slots=True)
class _Logprobs:
    rows: list[int]
    columns: tuple[Tensor, Tensor, Tensor]  # as `compute_logprobs` gives them


class PendingDraws:
    """Tokens that the device may still be drawing."""

    def __init__(
        self, draws: Sequence[Draw], tokens: Tensor, best: Tensor, logprobs: list[_Logprobs]
    ) -> None:
        self.tokens = tokens  # int64 [rows], on the device; each is within its row's vocabulary
        self._draws = draws
        self._scored_rows = [group.rows for group in logprobs]
        parts = [tokens, best, *(column for group in logprobs for column in group.columns)]
        self._shapes = [part.shape for part in parts]
        # From a GPU, this copy goes to pinned memory.
        self._results = torch.cat([part.double().flatten() for part in parts]).to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def wait(self) -> list[Drawn]:
        """Does not wait for work that the device was given later."""
        if self._copied is not None:
            self._copied.synchronize()
        flat = self._results.split([shape.numel() for shape in self._shapes])
        parts = (part.view(shape).tolist() for part, shape in zip(flat, self._shapes, strict=True))
        tokens, best = next(parts), next(parts)
        scores = [Score()] * len(tokens)
        for rows in self._scored_rows:
            for row, own, ids, values in zip(rows, next(parts), next(parts), next(parts), strict=True):
                others = zip(map(int, ids[: self._draws[row].alternatives]), values, strict=False)
                scores[row] = Score(own, tuple(others))
        return [
            Drawn(int(token), score, draw.allowed is not None and not peak > -np.inf)
            for token, score, peak, draw in zip(tokens, scores, best, self._draws, strict=True)
        ]


def draw_tokens(logits: Sequence[Tensor], draws: Sequence[Draw]) -> PendingDraws:
    """logits: float32 [vocabulary] for each draw, which are left as they are. Their widths may differ."""
    samplers = [draw.sampler for draw in draws]
    widths = [row.shape[0] for row in logits]
    scores = _stack(logits, widths)
    _forbid(scores, draws)
    if any(sampler.changes_scores for sampler in samplers):
        scores = scores.double()
        _add_biases(scores, samplers)
        _penalise_history(scores, draws)
        _penalise_generated(scores, draws)
    best, tokens = scores.max(1)
    filters = [Filters.of(*row) if row[0].temperature else None for row in zip(samplers, widths, strict=True)]
    for kind, rows in _group(one and one.kind for one in filters).items():
        count = len(rows) if kind.has_top_k else max(_WIDE_LOGITS // scores.shape[1], 1)
        for first in range(0, len(rows), count):
            some = rows[first : first + count]
            own = [one for row in some if (one := filters[row])]
            at = _index(some, scores)
            tokens[at] = sample_rows(scores[at], tokens[at], own)
    return PendingDraws(draws, tokens, best, _score(logits, draws, tokens))


def _stack(logits: Sequence[Tensor], widths: list[int]) -> Tensor:
    """[rows, whole blocks]. The last column is always padding, which takes what is meant for no token."""
    padded = (max(widths) // BLOCK + 1) * BLOCK
    paddings = {width: logits[0].new_full((padded - width,), -torch.inf) for width in set(widths)}
    pieces = [piece for row, width in zip(logits, widths, strict=True) for piece in (row, paddings[width])]
    return torch.cat(pieces).view(len(logits), padded)


def _forbid(scores: Tensor, draws: Sequence[Draw]) -> None:
    masks = {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}
    if not masks:
        return
    allowed = np.zeros((len(masks), scores.shape[1] // 8), np.uint8)
    for own, mask in zip(allowed, masks.values(), strict=True):
        own[: len(mask)] = mask[: len(own)]
    places = upload(1 << np.arange(8, dtype=np.uint8), scores.device)
    forbidden = (upload(allowed, scores.device)[:, :, None] & places).flatten(1) == 0
    at = _index(list(masks), scores)
    scores[at] = scores[at].masked_fill_(forbidden, -torch.inf)


def _add_biases(scores: Tensor, samplers: list[Sampler]) -> None:
    if biases := {row: one.logit_bias for row, one in enumerate(samplers) if one.logit_bias}:
        _, places = _locate(scores, {row: list(own) for row, own in biases.items()})
        values = np.array([value for own in biases.values() for value in own.values()], np.float64)
        _change(scores, places, lambda old: old + upload(values, scores.device))


def _penalise_history(scores: Tensor, draws: Sequence[Draw]) -> None:
    if seen := {row: one.history for row, one in enumerate(draws) if one.sampler.repetition_penalty != 1}:
        rows, places = _locate(scores, seen)
        penalties = np.array([one.sampler.repetition_penalty for one in draws], np.float64)
        penalty = upload(penalties, scores.device)[rows]
        _change(scores, places, lambda old: old * torch.where(old < 0, penalty, 1 / penalty))


def _penalise_generated(scores: Tensor, draws: Sequence[Draw]) -> None:
    if seen := {row: one.generated for row, one in enumerate(draws) if one.sampler.counts_tokens}:
        rows, places = _locate(scores, seen)
        penalties = [(one.sampler.presence_penalty, one.sampler.frequency_penalty) for one in draws]
        presence, frequency = upload(np.array(penalties, np.float64), scores.device)[rows].unbind(1)
        counts = scores.new_zeros(scores.numel(), dtype=torch.int32)
        counts.index_add_(0, places, torch.ones_like(places, dtype=torch.int32))
        _change(scores, places, lambda old: old - (presence + frequency * counts[places]))


def _locate(scores: Tensor, tokens: dict[int, Sequence[int]]) -> tuple[Tensor, Tensor]:
    """The row of each of these rows' tokens, and its place in the flattened scores."""
    joined, counts = array("i"), np.zeros(len(scores), np.int64)
    for row, own in tokens.items():
        joined.extend(own)
        counts[row] = len(own)
    rows = torch.repeat_interleave(upload(counts, scores.device), output_size=len(joined))
    width = scores.shape[1]
    # An image's placeholder may have no logit.
    return rows, rows * width + upload(np.asarray(joined), scores.device).clamp(max=width - 1)


def _change(scores: Tensor, places: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """A place that is named twice is changed once."""
    flat = scores.view(-1)
    flat.scatter_(0, places, change(flat[places]))


def _score(logits: Sequence[Tensor], draws: Sequence[Draw], tokens: Tensor) -> list[_Logprobs]:
    widths = (None if draw.alternatives is None else len(logits[row]) for row, draw in enumerate(draws))
    groups = []
    for rows in _group(widths).values():
        most = max(draws[row].alternatives or 0 for row in rows)
        own = torch.stack([logits[row] for row in rows])
        groups.append(_Logprobs(rows, compute_logprobs(own, tokens[_index(rows, tokens)], most)))
    return groups


def _group(keys: Iterable[_Key | None]) -> dict[_Key, list[int]]:
    """The rows that have each key."""
    groups: dict[_Key, list[int]] = {}
    for row, key in enumerate(keys):
        if key is not None:
            groups.setdefault(key, []).append(row)
    return groups


def _index(rows: list[int], tensor: Tensor) -> slice | Tensor:
    """Selects these rising rows, without a copy if they are neighbours."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return slice(rows[0], rows[-1] + 1)
    return upload(np.array(rows, np.int64), tensor.device)
