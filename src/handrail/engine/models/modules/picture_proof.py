"""An image-text model must show that the engine's steps give it a picture as generate() would.

Like the proof for text, this runs on a copy with stand-ins for its weights. The decoder reads a few rows, or
is stopped before it begins.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.blocks import Span
from handrail.engine.models.decoder import PackedBatch, RowValues, positions_in
from handrail.engine.models.modules.attention import PAGED, TRACED, AttentionCall
from handrail.engine.models.modules.features import empty_like, join_features
from handrail.engine.models.modules.proof import distance
from handrail.engine.models.modules.seeing import SeeingDecoder, find_positions
from handrail.engine.models.modules.tiles import CUTTERS, Cutter, Inputs
from handrail.engine.models.modules.tower import ModuleTower, find_runs
from handrail.engine.models.modules.tower_layers import stand_in_attention
from handrail.engine.models.pictures import PictureError, PictureFacts, Processed, PromptLayout
from handrail.engine.models.refusals import refusing_faults

_TOLERANCE = 1e-3  # of the spread of logits or features
_ROWS = 8  # of the picture, and of the text after it


class _EarlyExit(Exception):  # noqa: N818
    """The run has shown what was wanted."""


def prove_pictures(make_copy: Callable[[], SeeingDecoder], tower: ModuleTower, sample: Processed) -> None:
    """Gives the tower and its decoder what was found, or raises an error with the code UNSUPPORTED."""
    own = tower.decoder
    # Some constructors draw numbers, and under --accelerate the generator is the user's.
    with refusing_faults(), torch.random.fork_rng(devices=[]), torch.inference_mode():
        copy = make_copy()
        stand_in_attention(copy.model)
        copy.form, dry = own.form, ModuleTower(copy, lambda *_: None)
        _prove(dry, {name: dry.place(value) for name, value in sample.items()})
    is_same = own.form is None or own.both_ways == copy.both_ways
    _require(is_same, "its images and videos attend in different ways")
    own.form, own.both_ways = copy.form, copy.both_ways
    tower.cutters = dry.cutters | tower.cutters


def prove_text_types(decoder: SeeingDecoder) -> None:
    """A step with no picture is given no token types, so those of zero must mean plain text."""
    rows = [0, 1, 2, 3]
    batch = PackedBatch([Span(0, len(rows), ())], [3, 4, 5, 6], rows, rows)
    names = [
        name
        for name in inspect.signature(decoder.model.forward).parameters
        if name.endswith("token_type_ids")
    ]
    if zeros := {name: torch.zeros(1, len(rows), dtype=torch.int64) for name in names}:
        typed = decoder.run_with("eager", batch, None, decoder.describe_step(batch) | zeros)
        is_same = distance(typed, decoder.score_plainly(batch.tokens)) < _TOLERANCE
        _require(is_same, "its token types also change how it reads text")


def _prove(tower: ModuleTower, sample: Processed) -> None:
    decoder, tokens, found = tower.decoder, sample["input_ids"][0].tolist(), tower.find_inputs(sample)
    places = [place for place, token in enumerate(tokens) if token in tower.placeholders]
    _require(bool(places and found), "its processor's output has no picture for its tower")
    _require(decoder.image_token is not None, "it has no placeholder for images")
    outputs = {modality: tower.run(modality, inputs) for modality, inputs in found.items()}
    tables = {modality: join_features(one) for modality, one in outputs.items()}
    if (count := sum(map(len, tables.values()))) != len(places):
        raise PictureError(f"The vision tower gives {count} embeddings for {len(places)} placeholders.")
    tower.cutters = {one: _find_cutter(tower, one, found[one], tables[one]) for one in found}
    (tiling,) = tower.cut(sample)
    decoder.form = decoder.form or empty_like(next(iter(outputs.values())))
    decoder.both_ways = _trace_masks(tower, tiling.facts, tokens[places[0]], tokens)
    table = torch.cat([*tables.values()])[tiling.layout]
    layout = tower.arrange(tokens, [(tiling.facts, len(tokens))])
    for name, types in layout.token_types.items():
        _require(torch.equal(types, sample[name][0].long()), f"its {name} do not follow from the tokens")

    batch, used = _pack(tokens, places, table, layout), {name for one in found.values() for name in one}
    stated = {name: value for name, value in sample.items() if name not in used}
    rest = {name: value for name, value in sample.items() if name != "input_ids"}
    stated |= {"position_ids": find_positions(decoder.model, sample["input_ids"], rest)}
    expected = _stop_at_decoder(decoder, batch, stated | {"mm_encoder_outputs": outputs})
    actual = _stop_at_decoder(decoder, batch, None)
    for name in sorted(expected.keys() | actual.keys()):
        _require(_is_same(expected.get(name), actual.get(name)), f"its decoder would get other {name}")
    _check_pieces(decoder, tokens, places, table, layout)


def _find_cutter(tower: ModuleTower, modality: str, inputs: Inputs, whole: Tensor) -> Cutter | None:
    for cutter in CUTTERS:
        if len(tiles := cutter(inputs, len(whole))) > 1:
            with suppress(RuntimeError, ValueError, IndexError, TypeError):
                rows = torch.cat([join_features(tower.run(modality, tile)) for tile in tiles])
                if rows.shape == whole.shape and (rows - whole).abs().max() < _TOLERANCE * whole.std():
                    return cutter
    return None


def _pack(tokens: list[int], places: list[int], table: Tensor | None, layout: PromptLayout) -> PackedBatch:
    pictures = [] if table is None else [RowValues(torch.tensor(places), table)]
    rows = list(range(len(tokens)))
    return PackedBatch([Span(0, len(rows), [0])], tokens, rows, [], pictures=pictures, layouts={0: layout})


def _stop_at_decoder(decoder: SeeingDecoder, batch: PackedBatch, inputs: Any) -> dict[str, Any]:
    """The arguments that the text decoder names. Masks are checked apart."""
    seen: dict[str, Any] = {}

    def stop(module: Any, arguments: Any, options: dict[str, Any]) -> None:
        seen.update(inspect.signature(module.forward).bind(*arguments, **options).arguments)
        raise _EarlyExit

    with decoder.model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_EarlyExit):
        decoder.run_with(PAGED, batch, None, inputs)
    _require(bool(seen), "its text decoder is not called")
    return {name: value for name, value in seen.items() if name != "attention_mask" and "kwargs" not in name}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool((one == other).all())
    if isinstance(one, dict) and isinstance(other, dict):
        return _is_same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return type(one) is type(other) and bool(one == other)


def _trace_masks(
    tower: ModuleTower, facts: PictureFacts, placeholder: int, tokens: list[int]
) -> frozenset[int]:
    """The numbers of the decoder's calls in which a picture attends both ways."""
    marked = {token for kinds in facts.token_types.values() for token in kinds} - tower.placeholders
    word, calls = min({0, 1, 2, *tokens} - marked - tower.placeholders), tower.decoder.calls

    def trace(length: int, count: int) -> list[bool]:
        ids = [word, word, *marked, *[placeholder] * length, *marked, word, placeholder, placeholder, word]
        types = {
            name: torch.tensor([kinds.get(token, 0) for token in ids])
            for name, kinds in facts.token_types.items()
        }
        runs, found = find_runs(ids, tower.placeholders), list[bool]()

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> Tensor:
            found.append(_match_mask(calls[len(found)], mask, runs, len(ids)))
            if len(found) == count:
                raise _EarlyExit
            return query.new_zeros(1, len(ids), query.shape[1], value.shape[3])

        batch = _pack(ids, [], None, PromptLayout(torch.arange(len(ids)), types, ()))
        with suppress(_EarlyExit):
            tower.decoder.run_with(TRACED, batch, attend)
        return found

    numbers = [number for number, is_both_ways in enumerate(trace(3, len(calls))) if is_both_ways]
    for number in numbers:
        if window := calls[number].layer.window:  # does a picture see further back than the window?
            trace(window + 1, number + 1)
            break
    return frozenset(numbers)


def _match_mask(call: AttentionCall, mask: Any, runs: Sequence[range], length: int) -> bool:
    keys = torch.arange(length)
    queries, seen = keys[:, None], keys <= keys[:, None]
    allowed = mask.allows(keys[:1], keys[:1], queries, keys)
    near = (
        keys >= queries - queries % call.chunk
        if call.chunk
        else keys > queries - (call.layer.window or length)
    )
    if bool((allowed == seen & near).all()):
        return False
    for run in runs:
        seen[run.start : run.stop, run.start : run.stop] = True
    is_known = bool((allowed == seen & near).all()) and not call.chunk
    _require(is_known, "its tokens attend to later ones outside a picture")
    return True


def _check_pieces(
    decoder: SeeingDecoder, tokens: list[int], places: list[int], table: Tensor, layout: PromptLayout
) -> None:
    """The picture's last rows and what follows, in two steps and beside a text, against plain runs."""
    count = min(len(find_runs(tokens, frozenset(tokens[at] for at in places))[-1]), _ROWS)
    kept = [*places[-count:], *range(places[-1] + 1, len(tokens))][: 2 * _ROWS]
    ids, text, table = [tokens[at] for at in kept], [0, 1, 2, 1], table[-count:]
    types = {name: one[kept] for name, one in layout.token_types.items()}
    runs = [range(count)] if layout.both_ways else []
    short = PromptLayout(layout.positions[..., kept], types, runs)
    whole = _pack(ids, list(range(count)), table, short)
    plain = decoder.run_with("eager", replace(whole, wanted=whole.positions), None)
    forward, cut, rows = decoder.start(2, 0, 2), count if runs else count // 2 + 1, []
    for start, end in [(0, cut), (cut, len(ids))][: 1 + (cut < len(ids))]:
        spans, inside = [Span(0, len(text), [1], 1, 1), Span(start, end - start, [0])], table[start:end]
        pictures = [RowValues(torch.arange(len(inside)) + len(text), inside)] if len(inside) else []
        packed = text + ids[start:end]
        batch = PackedBatch(spans, packed, positions_in(spans), list(range(len(packed))))
        rows.append(torch.stack(list(forward(replace(batch, pictures=pictures, layouts={1: short})))))
    width = plain.shape[1]
    errors = (
        distance(torch.cat([one[len(text) :, :width] for one in rows]), plain),
        distance(rows[0][: len(text), :width], decoder.score_plainly(text)),
    )
    is_alike = all(error < _TOLERANCE for error in errors)
    _require(is_alike, "a picture that is read in pieces, or the text beside it, gets other logits")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise HandrailError(f"This model's pictures cannot be batched: {otherwise}.", ErrorCode.UNSUPPORTED)
