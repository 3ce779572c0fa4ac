"""A chat's messages, including replies that a client sends back as its library left them."""

from typing import Any, Literal

from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Message, ToolCall
from handrail.protocols.generation.fields import Strict, drop_defaults, either
from handrail.protocols.generation.media import Detail, FrameCount, FrameRate, read_image, read_video


class _Image(Strict):
    url: str
    detail: Detail | None = None


class _Video(Strict):
    url: str
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None


class _TextPart(Strict, tag="text"):
    text: str


class _ImagePart(Strict, tag="image_url"):
    image_url: _Image


class _VideoPart(Strict, tag="video_url"):
    video_url: _Video
    fps: FrameRate | None = None
    max_frames: FrameCount | None = None


class _Invocation(Strict):
    name: str
    arguments: str
    # Client libraries add these two to a call that they hand back. Neither says anything new.
    parsed_arguments: Any = None
    description: None = None


class _Call(Strict):
    id: str
    function: _Invocation
    type: Literal["function"] = "function"
    index: int | None = None  # left over from joining a stream's chunks


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _ImagePart | _VideoPart] | None = None
    name: str = ""
    reasoning_content: str = ""
    tool_calls: tuple[_Call, ...] = ()
    tool_call_id: str = ""
    parsed: Any = None  # the openai package's own reading of `content`


def drop_empty_fields(message: Any) -> Any:
    return drop_defaults(message, {"annotations": []})


def to_message(message: ChatMessage) -> Message:
    role = "system" if message.role == "developer" else message.role
    if role != "assistant" and message.content is None:
        raise HandrailError(f"A message with the role '{message.role}' needs 'content'.")
    if role != "assistant" and (message.tool_calls or message.reasoning_content):
        raise HandrailError("Only an assistant's message may have 'tool_calls' or 'reasoning_content'.")
    if role != "tool" and message.tool_call_id:
        raise HandrailError("Only a tool's message may have 'tool_call_id'.")
    content = message.content
    parts = (content,) if isinstance(content, str) else tuple(map(_part, content or ()))
    calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
    return Message(role, parts, message.name, message.reasoning_content, tuple(calls), message.tool_call_id)


def _part(part: _TextPart | _ImagePart | _VideoPart) -> str | Media:
    match part:
        case _TextPart():
            return part.text
        case _ImagePart():
            return read_image(part.image_url.url, part.image_url.detail)
        case _VideoPart(video_url=video):
            fps = either(video.fps, part.fps, "The two values of a video's 'fps'")
            most = either(video.max_frames, part.max_frames, "The two values of a video's 'max_frames'")
            return read_video(video.url, fps, most)
