"""Unknown code must show at load that packing changes no answer.

A layer that mixes tokens where the engine does not see it would mix the prompts of two users.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import Span, blocks_for
from handrail.engine.models.decoder import Decoder, Forward, PackedBatch, RowValues, positions_in
from handrail.engine.ops.devices import upload

_TOKENS = 66  # past two blocks, and past the chunks in which recurrent layers scan
_FIRST = 6  # of them, that a step computes between two neighbours
_OWN_ROWS = slice(2, 2 + _FIRST)
_TOLERANCE = 2e-4  # of the logits' spread


class _Texts:
    """The first is the one that is checked. The others are its neighbours."""

    def __init__(self, decoder: Decoder) -> None:
        count, random = min(_TOKENS, decoder.context_tokens), Random(0)
        self.tokens = [random.choices(range(decoder.vocabulary_size), k=count) for _ in range(5)]
        self.forward = decoder.start(len(self.tokens) + blocks_for(count), 0, len(self.tokens))

    def pack(self, *pieces: tuple[int, int, int]) -> PackedBatch:
        """Each piece is a text, which has the state of the same number, a start and an end."""
        own = range(len(self.tokens), len(self.tokens) + blocks_for(len(self.tokens[0])))
        spans = [Span(start, end - start, [text] if text else own, text, text) for text, start, end in pieces]
        tokens = [token for text, start, end in pieces for token in self.tokens[text][start:end]]
        lengths = [len(self.tokens[0]) if text == 0 else end for text, _, end in pieces]
        return PackedBatch(spans, tokens, positions_in(spans), list(range(len(tokens))), lengths=lengths)


@torch.inference_mode()
def prove(decoder: Decoder, score_plainly: Callable[[list[int]], Tensor]) -> None:
    """For a decoder that computes in float32. Raises an error with the code UNSUPPORTED."""
    texts = _Texts(decoder)
    count, plain = len(texts.tokens[0]), score_plainly(texts.tokens[0])

    def run(batch: PackedBatch) -> Tensor:
        return _run(texts.forward, batch)[:, : plain.shape[1]]

    first = _run_among_nans(decoder, texts)[:, : plain.shape[1]]
    is_same = distance(run(texts.pack((0, 0, count))), plain) < _TOLERANCE
    _require(is_same, "its attention is not the one that it asks transformers for")

    # NaN does not pass through a comparison or a token's number. Only the rows at the edges may be changed.
    others, far = texts.pack((3, 0, 2), (0, 0, _FIRST), (4, 0, 2)), decoder.context_tokens
    positions = [far - 2, far - 1, *range(_FIRST), far - 2, far - 1]
    among_others = run(replace(others, positions=positions, lengths=[far, count, far]))[_OWN_ROWS]
    is_same = float(_distances(among_others, first).max()) < _TOLERANCE
    _require(is_same, "a token's result depends on the others' tokens, or on the others' positions")
    _require(
        distance(first, plain[:_FIRST]) < _TOLERANCE, "a token's result depends on its place in the step"
    )

    middle = run(texts.pack((0, _FIRST, count - 1), (3, 2, 5)))[:-3]
    last = run(texts.pack((0, count - 1, count)))
    is_same = max(distance(middle, plain[_FIRST:-1]), distance(last, plain[-1:])) < _TOLERANCE
    _require(is_same, "a prompt that is read in pieces gets other logits")


@torch.inference_mode()
def prove_no_leak(decoder: Decoder) -> None:
    """The part that rounding cannot upset, for code that takes another path on a device or in a type."""
    _run_among_nans(decoder, _Texts(decoder))


def distance(logits: Tensor, expected: Tensor) -> float:
    """The median of the rows', as rounding may send a row to another expert. NaN is within no bound."""
    return float(_distances(logits, expected).nan_to_num(torch.inf).median())


def _run_among_nans(decoder: Decoder, texts: _Texts) -> Tensor:
    """NaN survives any weight, so the least leak from a neighbour shows."""
    poison = decoder.ops.place(torch.full((4, decoder.width), torch.nan))
    rows = upload([0, 1, _OWN_ROWS.stop, _OWN_ROWS.stop + 1], poison.device)
    between = texts.pack((1, 0, 2), (0, 0, _FIRST), (2, 0, 2))
    logits = _run(texts.forward, replace(between, pictures=[RowValues(rows, poison)]))[_OWN_ROWS]
    _require(not logits.isnan().any(), "a layer mixes tokens outside attention")
    return logits


def _run(forward: Forward, batch: PackedBatch) -> Tensor:
    return torch.stack(list(forward(batch)))


def _distances(logits: Tensor, expected: Tensor) -> Tensor:
    logits, expected = (one - one.mean(1, keepdim=True) for one in (logits, expected))
    return ((logits - expected).square().sum(1) / expected.square().sum(1).clamp(min=1e-30)).sqrt()


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise HandrailError(f"This model cannot be batched: {otherwise}.", ErrorCode.UNSUPPORTED)
