"""A stand-in must show at load that it answers as the model does, before any weight is rounded.

The trace has shown already that the layers mix tokens only in attention.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handrail.engine.encoders.stack import LayerStack
from handrail.engine.encoders.texts import TextCall, call_padded, list_packed_calls, takes
from handrail.engine.models.lowering.graph import LoweringError

_LENGTHS = (11, 3, 6)
_MOST_LEARNED_POSITIONS = 8194
_TOLERANCE = 1e-3  # of a result's length; the deepest models add up rounding to a tenth of this


class Example(NamedTuple):
    arguments: Mapping[str, Any]
    answer: Any


def run_examples(model: Any) -> list[Example]:
    """The first is the one to trace."""
    text = {name: one[None] for name, one in _make_text(model, _LENGTHS[0]).items()}
    if not takes(model, "pixel_values"):
        return [Example(text, model(**text))]
    config, random = getattr(model.config, "vision_config", model.config), torch.Generator().manual_seed(0)

    def run(*sides: int) -> Example:
        given = {**text, "pixel_values": torch.randn(1, config.num_channels, *sides, generator=random)}
        return Example(given, model(**given))

    # Small pictures are quicker, if any size will do. Of two sizes, as some layers are told theirs.
    with suppress(ValueError, RuntimeError, TypeError):
        return [run(*[patches * config.patch_size] * 2) for patches in (3, 2)]
    return [run(*([config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size))]


def prove_answer(answer: Any, expected: Any) -> None:
    if not all(_is_close(*pair) for pair in zip(_list_results(answer), _list_results(expected), strict=True)):
        raise LoweringError("computes something else than its trace")


def prove_texts(base: Any, stand_in: Any, stacks: Sequence[LayerStack]) -> TextCall:
    """Several texts in one step, against separate runs. Returns the quickest way to pass them that holds."""
    texts = [_make_text(base, length) for length in _LENGTHS]
    expected = torch.cat([base(**{name: one[None] for name, one in text.items()})[0][0] for text in texts])
    joined = {name: torch.cat([text[name] for text in texts]) for name in texts[0]}
    if not _is_close(call_padded(stand_in, joined, _LENGTHS), expected):
        raise LoweringError("gives a text another result beside padding")
    for call in list_packed_calls(stacks[0]):
        with suppress(Exception):  # it may not take positions, or count them in a way of its own
            if _is_close(call(stand_in, joined, _LENGTHS), expected):
                _pass_long_step(call, stand_in, texts[0], stacks)
                return call
    return call_padded


def _pass_long_step(
    call: TextCall, stand_in: Any, text: dict[str, Tensor], stacks: Sequence[LayerStack]
) -> None:
    """Raises if the embeddings take a step's rows for one text that is too long. The layers are left out."""
    positions = getattr(stand_in.config.get_text_config(), "max_position_embeddings", 0)
    count = positions // _LENGTHS[0] + 1 if positions <= _MOST_LEARNED_POSITIONS else 1
    for stack in stacks:
        stack.run = lambda sequences: [one.inputs[0] for one in sequences]
    try:
        call(stand_in, {name: one.repeat(count) for name, one in text.items()}, [_LENGTHS[0]] * count)
    finally:
        for stack in stacks:
            stack.run = stack.compute


def _make_text(model: Any, length: int) -> dict[str, Tensor]:
    if not takes(model, "input_ids"):
        return {}
    config, random = model.config.get_text_config(), Random(length)
    tokens = random.choices(range(config.vocab_size), k=length)
    for at, name in enumerate(("pad_token_id", "mask_token_id"), 1):  # a user can write these
        if getattr(config, name, None) in range(config.vocab_size):
            tokens[at] = getattr(config, name)
    text = {"input_ids": torch.tensor(tokens)}
    if takes(model, "token_type_ids") and (kinds := getattr(config, "type_vocab_size", 0)):
        text["token_type_ids"] = torch.tensor(random.choices(range(kinds), k=length))
    return text


def _list_results(answer: Any) -> Iterator[Tensor]:
    if isinstance(answer, Tensor):
        yield answer
    elif isinstance(answer, Mapping | tuple):
        for one in answer.values() if isinstance(answer, Mapping) else answer:
            yield from _list_results(one)


def _is_close(rows: Tensor, expected: Tensor) -> bool:
    """Row by row. NaN is within no bound."""
    errors, lengths = (torch.linalg.vector_norm(one.float(), dim=-1) for one in (rows - expected, expected))
    return rows.shape == expected.shape and bool((errors <= _TOLERANCE * lengths.clamp(min=1)).all())
