"""The options that choose a reply's tokens and end it. Every protocol spells them as `Sampling` does."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any

from msgspec import Meta

from handrail.core.limits import MAX_STOP_STRINGS
from handrail.core.requests import Sampling
from handrail.protocols.generation.fields import Strict, TokenId

MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopKOrNoLimit = Annotated[int, Meta(ge=-1)]  # vLLM's clients send -1 for no limit
Probability = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
AdditivePenalty = Annotated[float, Meta(ge=-2, le=2)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
StopString = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)]
StopTokens = Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKENS)]

_NAMES = frozenset(field.name for field in fields(Sampling))


class SamplingOptions(Strict, kw_only=True):
    """Those that OpenAI's and Hugging Face's bodies both have."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: AdditivePenalty | None = None
    seed: Seed | None = None
    stop_token_ids: StopTokens = ()


def read_sampling(options: Mapping[str, Any]) -> Sampling:
    """From a request's checked options, of which the others are passed over."""
    return Sampling(**{name: options[name] for name in options.keys() & _NAMES})


def imply_sampling(given: Sampling) -> Sampling:
    """For clients that have no `do_sample`: a temperature, or a narrower choice of tokens, turns it on."""
    narrows = given.top_k not in (None, -1) or given.top_p not in (None, 1) or bool(given.min_p)
    return replace(
        given,
        do_sample=given.temperature is not None or narrows or None,
        top_k=given.top_k and max(given.top_k, 0),
    )
