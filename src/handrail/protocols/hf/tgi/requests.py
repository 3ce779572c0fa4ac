"""TGI's body: one string, and parameters."""

from dataclasses import dataclass, replace

from msgspec import field

from handrail.core.errors import HandrailError
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, Sampling
from handrail.protocols.generation.fields import (
    ChoiceCount,
    NonEmpty,
    Strict,
    TokenCount,
    TopTokenCount,
    convert,
    drop_defaults,
)
from handrail.protocols.hf.parameters import Parameters, drop_idle_parameters
from handrail.protocols.http import Json


class _TgiParameters(Parameters):
    best_of: ChoiceCount = 1
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: TopTokenCount = 0
    truncate: TokenCount | None = None


class TgiBody(Strict):
    inputs: NonEmpty
    parameters: _TgiParameters = field(default_factory=_TgiParameters)


@dataclass(frozen=True, slots=True)
class TextRequest:
    generation: GenerationRequest
    characters: int
    best_of: int
    with_details: bool


def is_text(inputs: object) -> bool:
    return isinstance(inputs[0] if isinstance(inputs, list) and inputs else inputs, str)


def parse_text(model: Model, data: Json, *, stream: bool = False, echo: bool = False) -> TextRequest:
    """`echo` is the route's default for `return_full_text`."""
    data = drop_idle_parameters(drop_defaults(data, {"stream": stream}), {})
    if isinstance(inputs := data.get("inputs"), list) and is_text(inputs):
        if len(inputs) > 1:
            raise HandrailError(f"'inputs' has {len(inputs)} items; send one request for each text.")
        data["inputs"] = inputs[0]
    body = convert(data, TgiBody)
    given = body.parameters
    generation = given.generation(model, body.inputs, echo_by_default=echo)
    _check_combination(given, generation.sampling, stream)
    with_details = given.details or given.decoder_input_details or given.top_n_tokens > 0
    needs_tokens = stream or with_details or given.best_of > 1
    generation = replace(
        generation,
        truncate=given.truncate,
        top_tokens=given.top_n_tokens if needs_tokens else None,
        score_prompt=given.decoder_input_details,
    )
    return TextRequest(generation, len(body.inputs), given.best_of, with_details)


def _check_combination(given: _TgiParameters, sampling: Sampling, stream: bool) -> None:
    if stream and given.decoder_input_details:
        raise HandrailError("'decoder_input_details' cannot be streamed.")
    if given.best_of == 1:
        return
    if stream:
        raise HandrailError("'best_of' above 1 cannot be streamed.")
    if given.seed is not None:
        raise HandrailError("'best_of' above 1 takes no 'seed'.")
    if not sampling.do_sample or sampling.temperature == 0:
        raise HandrailError("'best_of' above 1 needs sampling: set 'do_sample', or a 'temperature' above 0.")
