"""The engine's `POST /` body: a chat as video handlers take it, or a string as TGI takes it."""

from typing import Annotated, Any

from msgspec import Meta

from handrail.core.requests import GenerationRequest, Media, Message, Modality, Sampling
from handrail.protocols.generation import (
    RepetitionPenalty,
    Seed,
    StopStrings,
    Strict,
    Temperature,
    TokenCount,
    TopK,
    TopP,
    check_chat,
    convert,
    decode_media,
    drop_defaults,
)

_BODY_DEFAULTS: dict[str, object] = {"stream": False}
_PARAMETER_DEFAULTS: dict[str, object] = {
    "best_of": 1,
    "decoder_input_details": False,
    "details": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "watermark": False,
}


class _TextPart(Strict, tag="text"):
    text: str


class _ImagePart(Strict, tag="image"):
    data: str


class _VideoPart(Strict, tag="video"):
    data: str


class _Message(Strict):
    role: str
    content: str | list[_TextPart | _ImagePart | _VideoPart]


class _Parameters(Strict):
    max_new_tokens: TokenCount | None = None
    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    seed: Seed | None = None
    stop: StopStrings | None = None
    return_full_text: bool | None = None


class _Body(Strict):
    inputs: Annotated[str, Meta(min_length=1)] | list[_Message]
    parameters: _Parameters | None = None


def parse_generation(data: Any) -> GenerationRequest:
    data = drop_defaults(data, _BODY_DEFAULTS)
    if isinstance(data, dict):
        data["parameters"] = drop_defaults(data.get("parameters"), _PARAMETER_DEFAULTS)
    body = convert(data, _Body)
    given = body.parameters or _Parameters()
    prompt = body.inputs if isinstance(body.inputs, str) else check_chat(list(map(_message, body.inputs)))
    follows_tgi = isinstance(prompt, str)
    # In TGI a sampling option turns sampling on; in transformers, only do_sample does.
    implies_sampling = follows_tgi and (given.temperature, given.top_k, given.top_p) != (None, None, None)
    return GenerationRequest(
        prompt,
        Sampling(
            do_sample=implies_sampling or given.do_sample,
            temperature=given.temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            repetition_penalty=given.repetition_penalty,
            seed=given.seed,
        ),
        max_new_tokens=given.max_new_tokens,
        stop=tuple(given.stop or ()),
        echo_prompt=follows_tgi if given.return_full_text is None else given.return_full_text,
    )


def _message(message: _Message) -> Message:
    if isinstance(message.content, str):
        return Message(message.role, (message.content,))
    return Message(message.role, tuple(map(_part, message.content)))


def _part(part: _TextPart | _ImagePart | _VideoPart) -> str | Media:
    if isinstance(part, _TextPart):
        return part.text
    return decode_media(Modality.IMAGE if isinstance(part, _ImagePart) else Modality.VIDEO, part.data)
