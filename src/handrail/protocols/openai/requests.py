"""The body of `/v1/chat/completions`."""

from typing import Any, Literal

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, Media, Message, Modality, Sampling
from handrail.protocols.generation import (
    RepetitionPenalty,
    Seed,
    StopString,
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

_DEFAULTS: dict[str, object] = {
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "n": 1,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "store": False,
    "tool_choice": "none",
    "tools": [],
}
# Clients send a reply back as they received it, with these fields empty.
_MESSAGE_DEFAULTS: dict[str, object] = {"annotations": [], "tool_calls": []}


class _Image(Strict):
    url: str
    detail: Literal["auto", "high"] | None = None


class _Video(Strict):
    url: str


class _TextPart(Strict, tag="text"):
    text: str


class _ImagePart(Strict, tag="image_url"):
    image_url: _Image


class _VideoPart(Strict, tag="video_url"):
    video_url: _Video


class _Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart | _ImagePart | _VideoPart]


class _StreamOptions(Strict):
    include_usage: bool = False


class ChatBody(Strict):
    messages: list[_Message]
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: RepetitionPenalty | None = None
    seed: Seed | None = None
    stop: StopString | StopStrings | None = None
    ignore_eos: bool = False
    user: str | None = None  # a label for the caller's own records; it asks for nothing


def parse_chat(data: Any) -> ChatBody:
    data = drop_defaults(data, _DEFAULTS)
    if isinstance(data, dict) and isinstance(data.get("messages"), list):
        data["messages"] = [drop_defaults(message, _MESSAGE_DEFAULTS) for message in data["messages"]]
    return convert(data, ChatBody)


def to_generation(body: ChatBody) -> GenerationRequest:
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise HandrailError("'max_tokens' and 'max_completion_tokens' disagree; send one of them.")
    asks_to_sample = (body.temperature, body.top_k) != (None, None) or body.top_p not in (None, 1)
    return GenerationRequest(
        check_chat(list(map(_message, body.messages))),
        Sampling(
            do_sample=asks_to_sample or None,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            repetition_penalty=body.repetition_penalty,
            seed=body.seed,
        ),
        max_new_tokens=body.max_completion_tokens or body.max_tokens,
        stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
        ignore_eos=body.ignore_eos,
    )


def _message(message: _Message) -> Message:
    role = "system" if message.role == "developer" else message.role
    if isinstance(message.content, str):
        return Message(role, (message.content,))
    return Message(role, tuple(map(_part, message.content)))


def _part(part: _TextPart | _ImagePart | _VideoPart) -> str | Media:
    match part:
        case _TextPart():
            return part.text
        case _ImagePart():
            return decode_media(Modality.IMAGE, part.image_url.url)
        case _VideoPart():
            return decode_media(Modality.VIDEO, part.video_url.url)
