"""The messages of a request, including replies that a client sends back as its library left them."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Message, ToolCall
from handrail.protocols.generation.fields import Relayed, Strict, dump_document
from handrail.protocols.generation.media import read_image
from handrail.protocols.generation.turns import join_texts

_SIGNATURE_HEAD = "handrail:"  # some clients drop thinking that has no signature


class TextBlock(Relayed, tag="text"):
    text: str
    citations: Any = None
    parsed_output: Any = None  # the anthropic package's own reading of `text`


class _Base64Source(Strict, tag="base64"):
    data: str
    media_type: str = ""  # the file itself says what it is


class _UrlSource(Strict, tag="url"):
    url: str


class _ImageBlock(Relayed, tag="image"):
    source: _Base64Source | _UrlSource


class _ThinkingBlock(Relayed, tag="thinking"):
    thinking: str
    signature: str = ""


class _RedactedThinkingBlock(Relayed, tag="redacted_thinking"):
    data: str  # only its provider can read it


class _ToolUseBlock(Relayed, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]
    caller: Any = None


class _ToolResultBlock(Relayed, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | _ImageBlock] = ""
    is_error: bool = False


_ContentBlock = (
    TextBlock | _ImageBlock | _ThinkingBlock | _RedactedThinkingBlock | _ToolUseBlock | _ToolResultBlock
)


class AnthropicMessage(Relayed):
    role: Literal["user", "assistant", "system"]
    content: str | list[_ContentBlock]


def sign(omitted_thinking: str) -> str:
    """It proves nothing. Thinking that is not displayed travels in it, so that a client can send it back."""
    return _SIGNATURE_HEAD + base64.b64encode(omitted_thinking.encode()).decode()


def read_message(message: AnthropicMessage) -> Iterator[Message]:
    """As parts of turns."""
    blocks = [TextBlock(message.content)] if isinstance(message.content, str) else message.content
    for block in blocks or [TextBlock("")]:
        if isinstance(block, TextBlock | _ImageBlock):
            yield Message(message.role, (_part(block),))
            continue
        role = "user" if isinstance(block, _ToolResultBlock) else "assistant"
        if message.role != role:
            kind = block.__struct_config__.tag
            raise HandrailError(f"A '{kind}' block belongs in a message with the role '{role}'.")
        yield _result(block) if isinstance(block, _ToolResultBlock) else _reply_part(block)


def _part(block: TextBlock | _ImageBlock) -> str | Media:
    if isinstance(block, TextBlock):
        return block.text
    return read_image(block.source.url if isinstance(block.source, _UrlSource) else block.source.data)


def _reply_part(block: _ThinkingBlock | _RedactedThinkingBlock | _ToolUseBlock) -> Message:
    if isinstance(block, _ToolUseBlock):
        call = ToolCall(block.id, block.name, dump_document(block.input, "A call's 'input'"))
        return Message("assistant", (), tool_calls=(call,))
    thinking = block.thinking or _unsign(block.signature) if isinstance(block, _ThinkingBlock) else ""
    return Message("assistant", (), reasoning=thinking)


def _unsign(signature: str) -> str:
    if not signature.startswith(_SIGNATURE_HEAD):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE_HEAD), validate=True).decode()
    except ValueError as error:
        raise HandrailError("A thinking block's 'signature' has been changed.") from error


def _result(block: _ToolResultBlock) -> Message:
    parts = [block.content] if isinstance(block.content, str) else list(map(_part, block.content))
    notice = "The tool failed." if block.is_error else ""  # no template has a place of its own for this
    return Message("tool", join_texts([notice, *parts]), tool_call_id=block.tool_use_id)
