"""A prompt or a chat for a checkpoint. Messages and options are OpenAI's, and are checked by its code."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import RequestLimits
from handrail.core.model import ModelInfo
from handrail.core.requests import GenerationRequest, MarkedText, Media, Message, Modality
from handrail.inputs.generation import needs_template, read_media
from handrail.inputs.json_text import parse_json
from handrail.protocols.generation.fields import Strict, TokenCount, convert, either
from handrail.protocols.openai.chat import chat_generation, parse_chat
from handrail.protocols.python.values import check_options, read_file, write_json

# Those of a chat completion that make sense when the answer is one text.
_OPENAI_OPTIONS = (
    *("max_tokens", "stop", "stop_token_ids", "ignore_eos", "response_format", "cache_salt"),
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("chat_template_kwargs", "enable_thinking", "reasoning_effort"),
    *("continue_final_message", "add_generation_prompt"),
)
_URL = re.compile("(https?|file|data):", re.IGNORECASE)


class _OwnOptions(Strict):
    images: Any = ()
    videos: Any = ()
    adapter: str | None = None
    chat: bool = True
    max_new_tokens: TokenCount | None = None


def read_generation(
    info: ModelInfo, prompt: object, options: dict[str, Any], limits: RequestLimits
) -> GenerationRequest:
    check_options(options, (*_OwnOptions.__struct_fields__, *_OPENAI_OPTIONS), "A checkpoint")
    if not isinstance(prompt, str | list | tuple):
        raise HandrailError(
            f"'{info.name}' takes a prompt or a list of messages, not {type(prompt).__name__}."
        )
    own = convert({name: options[name] for name in options.keys() - _OPENAI_OPTIONS}, _OwnOptions)
    if own.adapter not in (None, *info.adapters):
        names = ", ".join(info.adapters) or "none"
        raise HandrailError(
            f"'{info.name}' has no adapter '{own.adapter}'; it has: {names}.", ErrorCode.NOT_FOUND
        )
    body = {name: options[name] for name in options.keys() & _OPENAI_OPTIONS}
    body["messages"] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    request = chat_generation(parse_chat(parse_json(write_json(body), limits.max_json_depth)), own.adapter)
    images, videos = _read_all(Modality.IMAGE, own.images), _read_all(Modality.VIDEO, own.videos)
    most = either(own.max_new_tokens, request.max_new_tokens, "'max_new_tokens' and 'max_tokens'")
    request = replace(request, max_new_tokens=most)
    if not own.chat:
        return _as_continuation(request, prompt, images + videos)
    assert isinstance(request.prompt, tuple)
    chat = list(request.prompt)
    asking = max((at for at, message in enumerate(chat) if message.role != "assistant"), default=-1)
    chat[asking] = _with_media(chat[asking], images, videos)
    return replace(request, prompt=tuple(chat))


def _with_media(message: Message, images: tuple[Media, ...], videos: tuple[Media, ...]) -> Message:
    """In the order that `handrail run` gives them."""
    return replace(message, parts=(*images, *message.parts, *videos))


def _as_continuation(request: GenerationRequest, text: object, media: tuple[Media, ...]) -> GenerationRequest:
    if not isinstance(text, str) or needs_template(request):
        raise HandrailError("chat=False continues a string; it takes no messages and no template's options.")
    return replace(request, prompt=MarkedText(text, media) if media else text, separate_reasoning=False)


def _read_all(modality: Modality, sources: object) -> tuple[Media, ...]:
    listed = sources if isinstance(sources, list | tuple) else [sources]
    return tuple(_read_one(modality, source) for source in listed)


def _read_one(modality: Modality, source: object) -> Media:
    if isinstance(source, str) and _URL.match(source):
        return read_media(modality, source)
    if (data := read_file(Path(source) if isinstance(source, str) else source)) is None:
        forms = (
            "a path, a URL, bytes or a PIL image" if modality is Modality.IMAGE else "a path, a URL or bytes"
        )
        raise HandrailError(f"Each of the {modality.value}s is {forms}, not {type(source).__name__}.")
    return Media(modality, data)
