"""What every route into a checkpoint allows of a generation, and how it reads its chat and media."""

import re

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_PROMPT_CHARACTERS, RequestLimits, past_limit
from handrail.core.requests import (
    ChatEnding,
    GenerationRequest,
    MarkedText,
    Media,
    Modality,
    TokenIds,
)
from handrail.inputs.base64_text import decode_base64

_URL_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,15}):")
_FETCHED_SCHEMES = ("http", "https", "file")


def choose_ending(
    continue_final_message: bool | None, add_generation_prompt: bool | None
) -> ChatEnding | None:
    """From the two options of transformers' `apply_chat_template`."""
    if continue_final_message and add_generation_prompt:
        raise HandrailError("'continue_final_message' and 'add_generation_prompt' cannot both be true.")
    if continue_final_message:
        return ChatEnding.OPEN
    if add_generation_prompt is False:
        return ChatEnding.CLOSED
    return ChatEnding.NEW_TURN if add_generation_prompt or continue_final_message is False else None


def ending_of(request: GenerationRequest) -> ChatEnding | None:
    """None for what is no chat. By default the assistant's text is continued, as in transformers and TGI."""
    if not isinstance(request.prompt, tuple):
        return None
    is_unfinished = any(last.role == "assistant" and not last.tool_calls for last in request.prompt[-1:])
    return request.chat_ending or (ChatEnding.OPEN if is_unfinished else ChatEnding.NEW_TURN)


def continued_text(request: GenerationRequest) -> str:
    """Of the message that the reply continues, if there is one."""
    if not isinstance(request.prompt, tuple) or ending_of(request) is not ChatEnding.OPEN:
        return ""
    return "".join(part for part in request.prompt[-1].parts if isinstance(part, str))


def needs_template(request: GenerationRequest) -> bool:
    """Whether it has an option that only a chat's template can honour."""
    return bool(request.template_arguments_json != "{}" or request.chat_ending or request.reasoning_effort)


def is_fetched(source: str) -> bool:
    scheme = _URL_SCHEME.match(source)
    return scheme is not None and scheme[1].lower() in _FETCHED_SCHEMES


def read_media(modality: Modality, source: str) -> Media:
    """A URL, or base64 with or without a data URL's header, line breaks, padding or URL-safe letters."""
    if is_fetched(source):
        return Media(modality, b"", url=source.strip())
    if scheme := _URL_SCHEME.match(source):
        header, _, source = source.partition(",")
        if scheme[1].lower() != "data" or not header.lower().endswith(";base64"):
            message = f"The {modality.value} must be a base64 data URL, or an http, https or file URL."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
    try:
        return Media(modality, decode_base64(source))
    except ValueError as error:
        raise HandrailError(f"The {modality.value} is neither a URL nor valid base64.") from error


def media_of(request: GenerationRequest) -> list[Media]:
    if isinstance(request.prompt, MarkedText):
        return list(request.prompt.media)
    messages = request.prompt if isinstance(request.prompt, tuple) else ()
    return [part for message in messages for part in message.parts if isinstance(part, Media)]


def count_characters(request: GenerationRequest) -> int:
    """Of all the text in the prompt, with the URLs of its media."""
    match request.prompt:
        case str(text) | MarkedText(text):
            count = len(text)
        case TokenIds():
            count = 0
        case messages:
            texts: list[str] = []
            for message in messages:
                texts += (message.role, message.name, message.reasoning, message.tool_call_id)
                texts += [part for part in message.parts if isinstance(part, str)]
                for call in message.tool_calls:
                    texts += (call.id, call.name, call.arguments_json)
            count = sum(map(len, texts))
    return count + sum(len(item.url) for item in media_of(request))


def check_limits(request: GenerationRequest, limits: RequestLimits) -> None:
    """Those that need neither a tokenizer nor a decoder."""
    if (count := count_characters(request)) > MAX_PROMPT_CHARACTERS:
        message = f"The prompt has {count} characters; the limit is {MAX_PROMPT_CHARACTERS}."
        raise HandrailError(message, ErrorCode.TOO_LONG)
    media = media_of(request)
    if len(media) > limits.max_media_items:
        found = f"The request has {len(media):,} images and videos"
        raise past_limit(found, limits.max_media_items, "--max-media-items", ErrorCode.INVALID)
    if (frames := max((item.max_frames or 0 for item in media), default=0)) > limits.max_frames:
        found = f"A video's 'max_frames' is {frames:,}"
        raise past_limit(found, limits.max_frames, "--max-frames", ErrorCode.INVALID)
    grammar = request.grammar.source if request.grammar else ""
    tools = request.tools.definitions_json if request.tools else ""
    arguments = "" if request.template_arguments_json == "{}" else request.template_arguments_json
    for subject, size in (
        ("The schema, regex and tools", len(grammar) + len(tools)),
        ("The template's arguments", len(arguments)),
    ):
        if size > limits.max_schema_characters:
            found = f"{subject} have {size:,} characters"
            raise past_limit(found, limits.max_schema_characters, "--max-schema-size", ErrorCode.INVALID)
