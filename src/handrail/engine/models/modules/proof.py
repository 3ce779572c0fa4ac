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
from handrail.engine.models.decoder import Decoder, PackedBatch, RowValues, positions_in
from handrail.engine.models.modules.dry_run import DryOps
from handrail.engine.ops.devices import upload

_TOKENS = 66  # past two blocks, and past the chunks in which recurrent layers scan
_FIRST = 6  # of them, that a step computes between two neighbours
_NEAR, _WIDE = 2, 130  # tokens of a neighbour
_TOLERANCE = 1e-4  # of the logits' spread


class _Texts:
    """The first is the one that is checked. The others are its neighbours."""

    def __init__(self, decoder: Decoder) -> None:
        random, self._decoder = Random(0), decoder
        self.count = min(_TOKENS, decoder.context_tokens)
        self.tokens = [random.choices(range(decoder.vocabulary_size), k=_WIDE) for _ in range(5)]
        self._forward = decoder.start(len(self.tokens) + blocks_for(self.count), 0, len(self.tokens))

    def pack(self, *pieces: tuple[int, int, int]) -> PackedBatch:
        """Each piece is a text, which has the state of the same number, a start and an end.

        Only the first text's logits are wanted. All of a neighbour's blocks are the same one.
        """
        own = range(len(self.tokens), len(self.tokens) + blocks_for(self.count))
        spans = [
            Span(start, end - start, [text] * blocks_for(end) if text else own, text, text)
            for text, start, end in pieces
        ]
        places = [(text, at) for text, start, end in pieces for at in range(start, end)]
        tokens = [self.tokens[text][at] for text, at in places]
        wanted = [row for row, (text, at) in enumerate(places) if not text and at in self.checked]
        lengths = [end if text else self.count for text, _, end in pieces]
        return PackedBatch(spans, tokens, positions_in(spans), wanted, lengths=lengths)

    @property
    def checked(self) -> list[int]:
        """The logits of all positions would outweigh a small model, and later ones depend on the rest."""
        return sorted({*range(_FIRST + 1), *range(0, self.count, 16), self.count - 1})

    def run(self, batch: PackedBatch) -> Tensor:
        return torch.stack(list(self._forward(batch)))

    def run_among_nans(self, count: int) -> Tensor:
        """NaN survives any weight, so the least leak shows. The neighbour in front has `count` tokens."""
        poison = self._decoder.ops.place(torch.full((count + _NEAR, self._decoder.width), torch.nan))
        rows = upload([*range(count), *range(count + _FIRST, count + _FIRST + _NEAR)], poison.device)
        between = self.pack((1, 0, count), (0, 0, _FIRST), (2, 0, _NEAR))
        logits = self.run(replace(between, pictures=[RowValues(rows, poison)]))
        _require(not logits.isnan().any(), "a layer mixes tokens outside attention")
        return logits


@torch.inference_mode()
def prove(decoder: Decoder, score_plainly: Callable[[list[int]], Tensor]) -> None:
    """For a decoder on stand-ins. Raises an error with the code UNSUPPORTED."""
    texts = _Texts(decoder)
    count, plain = texts.count, score_plainly(texts.tokens[0][: texts.count])[texts.checked]
    first = _run_among_others(decoder, texts)

    def require(logits: Tensor, rows: slice, otherwise: str) -> None:
        _require(distance(logits[:, : plain.shape[1]], plain[rows]) < _TOLERANCE, otherwise)

    whole = texts.run(texts.pack((0, 0, count)))
    require(whole, slice(None), "its attention is not the one that it asks transformers for")
    for logits in (first, texts.run_among_nans(min(_WIDE, decoder.context_tokens))):
        require(logits, slice(_FIRST), "a token's result depends on its place in the step")
    in_pieces = "a prompt that is read in pieces gets other logits"
    require(texts.run(texts.pack((0, _FIRST, count - 1), (3, 0, 3))), slice(_FIRST, -1), in_pieces)
    require(texts.run(texts.pack((0, count - 1, count))), slice(-1, None), in_pieces)


@torch.inference_mode()
def prove_no_leak(decoder: Decoder) -> None:
    """The part that rounding cannot upset, for code that takes another path on a device or in a type."""
    _Texts(decoder).run_among_nans(_NEAR)


def _run_among_others(decoder: Decoder, texts: _Texts) -> Tensor:
    """NaN does not pass through a comparison or a token's number, so the neighbours are also exchanged."""
    assert isinstance(decoder.ops, DryOps)
    routes, far = decoder.ops.routes, decoder.context_tokens
    others, last = texts.pack((3, 0, _NEAR), (0, 0, _FIRST), (4, 0, _NEAR)), range(far - _NEAR, far)
    others = replace(others, positions=[*last, *range(_FIRST), *last], lengths=[far, texts.count, far])
    routes.clear()
    first = texts.run_among_nans(_NEAR)
    is_same = float(_distances(texts.run(others), first).max()) < _TOLERANCE
    _require(is_same, "a token's result depends on the others' tokens, or on the others' positions")
    own = [one[others.wanted] for one in routes if len(one) == len(others.tokens)]
    is_same = all(map(torch.equal, own, own[len(own) // 2 :]))
    _require(is_same, "a token's experts depend on the others' tokens")
    return first


def distance(logits: Tensor, expected: Tensor) -> float:
    """The median of the rows', as rounding may send a row to another expert. NaN is within no bound."""
    return float(_distances(logits, expected).nan_to_num(torch.inf).median())


def _distances(logits: Tensor, expected: Tensor) -> Tensor:
    logits, expected = (one - one.mean(1, keepdim=True) for one in (logits, expected))
    return ((logits - expected).square().sum(1) / expected.square().sum(1).clamp(min=1e-30)).sqrt()


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise HandrailError(f"This model cannot be batched: {otherwise}.", ErrorCode.UNSUPPORTED)
