"""What a request says ends its reply: strings, which may name special tokens, and token ids."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from handrail.core.requests import GenerationRequest

_FIRST_SURROGATE = 0xD800


@dataclass(frozen=True, slots=True)
class Stops:
    """A special token has no text. One that is part of a stop string has a stand-in while text is searched.

    The stand-ins are surrogates, which no decoded text holds. Other special tokens stay unseen, so that
    the stop string "s" does not find `<s>`.
    """

    tokens: frozenset[int]  # each ends the reply, and is no part of it
    strings: tuple[str, ...]  # as given, since a model may also spell a special token out; and with stand-ins
    stand_ins: dict[int, str]

    def visible(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self.stand_ins.values()))) if self.stand_ins else text


def read_stops(request: GenerationRequest, special_ids: Mapping[str, int]) -> Stops:
    tokens = {*request.stop_token_ids, *(special_ids[stop] for stop in request.stop if stop in special_ids)}
    longer = [stop for stop in request.stop if stop not in special_ids]
    named = sorted({name for stop in longer for name in special_ids if name in stop}, key=len, reverse=True)
    marks = {name: chr(_FIRST_SURROGATE + place) for place, name in enumerate(named)}
    pattern = "|".join(map(re.escape, named))
    marked = [re.sub(pattern, lambda found: marks[found[0]], stop) for stop in longer if named]
    stand_ins = {special_ids[name]: mark for name, mark in marks.items()}
    return Stops(frozenset(tokens), (*request.stop, *marked), stand_ins)
