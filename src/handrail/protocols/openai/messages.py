"""A chat's messages, including replies that a client sends back as its library left them."""

from typing import Any, Literal

from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Message, ToolCall
from handrail.protocols.generation.fields import Relayed, Strict, dump_document, either
from handrail.protocols.generation.media import Detail, FrameCount, FrameRate, read_image, read_video


class _ImageUrl(Strict):
    url: str
    detail: Detail | None = None
    format: str | None = None  # LiteLLM's hint; the file itself says what it is


class _VideoUrl(Strict):
    url: str
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None


class _TextPart(Relayed, tag="text"):
    text: str


class _RefusalPart(Relayed, tag="refusal"):
    refusal: str


class _ImagePart(Relayed, tag="image_url"):
    image_url: _ImageUrl | str


class _VideoPart(Relayed, tag="video_url"):
    video_url: _VideoUrl
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None


_Part = _TextPart | _RefusalPart | _ImagePart | _VideoPart


class _Invocation(Relayed):
    name: str
    arguments: str | dict[str, Any] = ""  # transformers and TGI write an object
    # Client libraries add these two to a call that they hand back. Neither says anything new.
    parsed_arguments: Any = None
    description: str | None = None


class _ToolCallBody(Relayed):
    function: _Invocation
    id: str = ""
    type: Literal["function"] = "function"
    index: int | None = None  # left over from joining a stream's chunks


class ChatMessage(Relayed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str = ""
    refusal: str = ""  # what the assistant said in place of content
    reasoning_content: str = ""
    reasoning: str = ""  # the same, as vLLM and InferenceClient spell it
    tool_calls: tuple[_ToolCallBody, ...] = ()
    tool_call_id: str = ""
    parsed: Any = None  # the openai package's own reading of `content`
    # Other providers' citations, and their signed copies of the reasoning.
    annotations: Any = None
    thinking_blocks: Any = None
    reasoning_details: Any = None


def to_message(message: ChatMessage) -> Message:
    role = "system" if message.role == "developer" else message.role
    reasoning = message.reasoning_content or message.reasoning
    if role != "assistant" and message.content is None:
        raise HandrailError(f"A message with the role '{message.role}' needs 'content'.")
    if role != "assistant" and (message.tool_calls or reasoning):
        raise HandrailError("Only an assistant's message may have 'tool_calls' or 'reasoning_content'.")
    if role != "tool" and message.tool_call_id:
        raise HandrailError("Only a tool's message may have 'tool_call_id'.")
    content = message.content or message.refusal or message.content
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content or ()))
    calls = tuple(map(_call, message.tool_calls))
    return Message(role, parts, message.name, reasoning, calls, message.tool_call_id)


def _call(call: _ToolCallBody) -> ToolCall:
    given = call.function.arguments
    arguments = given if isinstance(given, str) else dump_document(given, "A call's 'arguments'")
    return ToolCall(call.id, call.function.name, arguments)


def _part(part: _Part) -> str | Media:
    match part:
        case _TextPart():
            return part.text
        case _RefusalPart():
            return part.refusal
        case _ImagePart(image_url=image):
            return read_image(image) if isinstance(image, str) else read_image(image.url, image.detail)
        case _VideoPart(video_url=video):
            fps = either(video.fps, part.fps, "The two values of a video's 'fps'")
            most = either(video.max_frames, part.max_frames, "The two values of a video's 'max_frames'")
            return read_video(video.url, fps, most)
