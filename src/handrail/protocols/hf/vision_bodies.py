"""The bodies that handlers for vision models take on `POST /`: a chat, or a prompt with one image."""

from dataclasses import replace

from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, MarkedText, Media, Message
from handrail.protocols.generation.fields import (
    NonEmpty,
    Strict,
    TokenCount,
    convert,
    drop_defaults,
    either,
    interpret,
)
from handrail.protocols.generation.media import (
    Detail,
    FrameCount,
    FrameRate,
    check_chat,
    read_image,
    read_video,
)
from handrail.protocols.generation.replies import collect
from handrail.protocols.hf.parameters import Parameters, drop_idle_parameters, generated_text
from handrail.protocols.http import Json, json_response

_TGI_ONLY: Json = {"best_of": 1, "decoder_input_details": False, "details": False, "top_n_tokens": 0}
_DEFAULT_MAX_TOKENS = 100


class _HfTextPart(Strict, tag="text"):
    text: str


class _MediaPart(Strict):
    data: str | None = None
    url: str | None = None

    @property
    def source(self) -> str:
        sources = [source for source in (self.data, self.url) if source is not None]
        if len(sources) != 1:
            raise HandrailError("An image or a video needs exactly one of 'data' and 'url'.")
        return sources[0]


class _HfImagePart(_MediaPart, tag="image"):
    detail: Detail | None = None


class _HfVideoPart(_MediaPart, tag="video"):
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None


class _HfMessage(Strict):
    role: str
    content: str | list[_HfTextPart | _HfImagePart | _HfVideoPart]


class _ImagePrompt(Strict):
    prompt: NonEmpty
    url: str | None = None
    image_data: str | None = None
    max_tokens: TokenCount | None = None


class _VisionBody(Strict):
    inputs: list[_HfMessage] | _ImagePrompt
    parameters: Parameters


async def answer_question(model: Model, data: Json) -> Response:
    if not isinstance(data.get("inputs"), list | dict):
        raise HandrailError("'inputs' must be a string, a list of messages, or an object with a 'prompt'.")
    body, generation = await interpret(data, lambda: _parse(model, data))
    [reply] = await collect(model, [generation])
    if isinstance(body.inputs, _ImagePrompt):
        return json_response({"input_prompt": body.inputs.prompt, "model_output": generated_text(reply)})
    return json_response({"generated_text": generated_text(reply)})


def _parse(model: Model, data: Json) -> tuple[_VisionBody, GenerationRequest]:
    body = convert(drop_idle_parameters(drop_defaults(data, {"stream": False}), _TGI_ONLY), _VisionBody)
    if isinstance(body.inputs, _ImagePrompt):
        return body, _image_generation(model, body.inputs, body.parameters)
    chat = check_chat(list(map(_message, body.inputs)))
    return body, body.parameters.generation(model, chat, echo_by_default=False)


def _image_generation(model: Model, inputs: _ImagePrompt, parameters: Parameters) -> GenerationRequest:
    if not (source := inputs.url or inputs.image_data):
        raise HandrailError("'inputs' needs an image, as 'url' or as 'image_data'.")
    limit = either(inputs.max_tokens, parameters.max_new_tokens, "'max_tokens' and 'max_new_tokens'")
    prompt = MarkedText(inputs.prompt, (read_image(source),))
    generation = parameters.generation(model, prompt, echo_by_default=True)
    return replace(generation, max_new_tokens=limit or _DEFAULT_MAX_TOKENS)


def _message(message: _HfMessage) -> Message:
    if isinstance(message.content, str):
        return Message(message.role, (message.content,))
    return Message(message.role, tuple(map(_part, message.content)))


def _part(part: _HfTextPart | _HfImagePart | _HfVideoPart) -> str | Media:
    match part:
        case _HfTextPart():
            return part.text
        case _HfImagePart():
            return read_image(part.source, part.detail)
        case _HfVideoPart():
            return read_video(part.source, part.fps, part.max_frames)
