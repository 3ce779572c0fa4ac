"""Unknown code must show at load that packing changes no answer.

A layer that mixes tokens where the engine does not see it would mix the prompts of two users.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.blocks import Span
from handrail.engine.models.decoder import Decoder, Forward, PackedBatch, RowValues, positions_in
from handrail.engine.ops.devices import upload

_TOKENS = 12
_MOST_ROUNDING = 0.3  # of the logits' spread; a fault of ours is near 1
_LEAST_TOLERANCES = {True: 1e-3, False: 0.02}  # for exact float32, and for all else


@torch.inference_mode()
def prove(decoder: Decoder, score_plainly: Callable[[list[int]], Tensor]) -> None:
    """Raises an error with the code UNSUPPORTED."""
    forward, random = decoder.start(3, 3 * _TOKENS, 3), Random(0)
    texts = [random.choices(range(decoder.vocabulary_size), k=_TOKENS) for _ in range(3)]

    def pack(*pieces: tuple[int, int, int]) -> PackedBatch:
        """Each piece is a text, which has the block and the state of the same number, a start and an end."""
        spans = [Span(start, end - start, [text], text, text) for text, start, end in pieces]
        tokens = [token for text, start, end in pieces for token in texts[text][start:end]]
        return PackedBatch(spans, tokens, positions_in(spans), list(range(len(tokens))))

    plain = score_plainly(texts[0])
    rounding = _distance(_run(forward, pack((0, 0, _TOKENS))), plain)
    _require(rounding < _MOST_ROUNDING, "its attention is not the one that it asks transformers for")
    is_exact = decoder.ops.weights is Weights.EXACT and decoder.ops.place(plain).dtype is torch.float32
    tolerance = max(3 * rounding, _LEAST_TOLERANCES[is_exact])

    # NaN survives any weight, so the least leak from a neighbour shows.
    between = pack((1, 0, 2), (0, 0, 6), (2, 0, 2))
    poison = decoder.ops.place(torch.full((4, decoder.width), torch.nan))
    poisoned = replace(between, pictures=[RowValues(upload([0, 1, 8, 9], poison.device), poison)])
    _require(bool(_run(forward, poisoned)[2:8].isfinite().all()), "a layer mixes tokens outside attention")

    far = replace(between, positions=[*between.positions[:-1], decoder.context_tokens - 1])
    is_alike = _distance(_run(forward, far)[2:8], plain[:6]) < tolerance
    _require(is_alike, "a token's result depends on its place in the step, or on the others' positions")

    later = [
        _run(forward, pack((0, 6, _TOKENS - 1), (1, 2, 5)))[:5],
        _run(forward, pack((0, _TOKENS - 1, _TOKENS))),
    ]
    _require(
        _distance(torch.cat(later), plain[6:]) < tolerance,
        "a prompt that is read in pieces gets other logits",
    )


def _run(forward: Forward, batch: PackedBatch) -> Tensor:
    return torch.stack(list(forward(batch)))


def _distance(logits: Tensor, expected: Tensor) -> float:
    """The median of the rows', as rounding may send a row to another expert. NaN is within no bound."""
    logits, expected = (one - one.mean(1, keepdim=True) for one in (logits, expected))
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).median())


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise HandrailError(f"This model cannot be batched: {otherwise}.", ErrorCode.UNSUPPORTED)
