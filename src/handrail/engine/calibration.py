"""Fits a model's 4-bit matrices to short texts that the model writes itself, so it needs no data.

The plainly rounded model writes them. One step then reads them all, and each matrix is fitted in its place
as the step reaches it: nothing is held twice, and later matrices see the rows that fitted ones give.
"""

from collections.abc import Sequence

import torch

from handrail.engine.blocks import Span, blocks_for
from handrail.engine.models.decoder import Decoder, PackedBatch, positions_in
from handrail.engine.models.fused import FusedDecoder
from handrail.engine.ops.fitting import FittableMatrix
from handrail.system.memory import trim_heap

# For the same number of tokens, many short texts vary more than a few long ones, and take fewer steps.
_TEXT_TOKENS = 64
_FEWEST_TEXTS, _MOST_TEXTS = 4, 32
_MEMORY_SHARE, _LEAST_MEMORY_BYTES = 0.15, 2**26  # the share is of the 4-bit matrices' bytes


@torch.inference_mode()
def calibrate(decoder: Decoder, matrices: Sequence[FittableMatrix], first_token: object) -> None:
    """first_token: the config's `bos_token_id`, if it has one."""
    if all(one.is_cached for one in matrices):
        return
    for one in matrices:
        if one.is_cached:  # or the result would depend on what the cache happened to hold
            one.round_plainly()
    length = min(_TEXT_TOKENS, decoder.context_tokens)
    count = _count_texts(decoder, matrices, length)
    tokens = _write_texts(decoder, count, length, first_token)
    trim_heap()
    for one in matrices:
        one.before_next_product.extend((lambda _: trim_heap(), one.fit))
    spans = _make_spans(count, length, range(length))
    decoder.call_each_layer(PackedBatch(spans, tokens, positions_in(spans), []))
    for one in matrices:
        one.before_next_product.clear()  # of a layer that no text reaches
        one.save()
    trim_heap()


def _count_texts(decoder: Decoder, matrices: Sequence[FittableMatrix], length: int) -> int:
    """As many as fit in the memory that loading may take beside the weights."""
    room = _MEMORY_SHARE * sum(one.lazy.outputs * one.lazy.inputs for one in matrices) / 2
    # A layer holds about four float32 rows of each of its two widths.
    rows = 16 * length * (decoder.width + max(one.lazy.inputs for one in matrices))
    caches = decoder.state_bytes + length * decoder.token_bytes
    # Fused layers read the texts with one layer's cache at a time. Modules keep all, and more rows.
    text_bytes = max(rows, caches) if isinstance(decoder, FusedDecoder) else 2 * rows + caches
    return min(max(int(max(room, _LEAST_MEMORY_BYTES)) // text_bytes, _FEWEST_TEXTS), _MOST_TEXTS)


def _write_texts(decoder: Decoder, count: int, length: int, first_token: object) -> list[int]:
    """End to end. Each opens with a random token, which sets its subject."""
    generator, rows = torch.Generator().manual_seed(0), list(range(count))
    texts = torch.randint(decoder.vocabulary_size, (count, length), generator=generator)
    given = [1] * count
    # Some models make no sense without their first token, and others mostly run without it.
    if isinstance(first_token, int) and 0 <= first_token < decoder.vocabulary_size:
        given = [2 if row % 2 else 1 for row in rows]
        texts[torch.tensor(given) == 2, 0] = first_token
    forward = decoder.start(count * blocks_for(length), 0, count)
    for at in range(length - 1):
        spans = _make_spans(count, length, range(at, at + 1))
        for row, logits in enumerate(forward(PackedBatch(spans, texts[:, at].tolist(), [at] * count, rows))):
            if at + 1 >= given[row]:
                sums = logits.softmax(0).cumsum(0)
                texts[row, at + 1] = torch.searchsorted(sums[:-1], torch.rand((), generator=generator))
    return texts.flatten().tolist()


def _make_spans(count: int, length: int, part: range) -> list[Span]:
    blocks = blocks_for(length)
    return [Span(part.start, len(part), range(at * blocks, (at + 1) * blocks), at, at) for at in range(count)]
