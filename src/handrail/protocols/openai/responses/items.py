"""The items of a response's input, including output that a client sends back as its library left it."""

from collections.abc import Mapping
from typing import Any, Literal

from handrail.core.requests import Media, Message, ToolCall
from handrail.protocols.generation.fields import Relayed, Strict
from handrail.protocols.generation.media import Detail, read_image
from handrail.protocols.generation.turns import join_texts


class _InputText(Relayed, tag="input_text"):
    text: str


class _InputImage(Relayed, tag="input_image"):
    image_url: str
    detail: Detail | None = None


class _OutputText(Relayed, tag="output_text"):
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None  # the openai package's own reading of `text`


class _OutputRefusal(Relayed, tag="refusal"):
    refusal: str


class _ReasoningText(Strict):
    text: str
    type: Literal["reasoning_text", "summary_text"]


_Content = str | list[_InputText | _InputImage | _OutputText | _OutputRefusal]


class _Item(Relayed, kw_only=True):
    id: str = ""
    status: str = ""


class MessageItem(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str = ""


class _ReasoningItem(_Item, tag="reasoning"):
    content: tuple[_ReasoningText, ...] = ()
    summary: tuple[_ReasoningText, ...] = ()
    encrypted_content: str = ""  # only its provider can read it


class _CallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    caller: Any = None
    parsed_arguments: Any = None


class _ResultItem(_Item, tag="function_call_output"):
    call_id: str
    output: _Content
    name: str = ""
    caller: Any = None


class ItemReference(Strict, tag="item_reference"):
    id: str


InputItem = MessageItem | _ReasoningItem | _CallItem | _ResultItem | ItemReference


def with_type(item: Any) -> Any:
    """A message and a reference may leave theirs out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


def read_item(item: InputItem, stored: Mapping[str, Message]) -> Message:
    """As a part of a turn. `stored` has the items that are referred to."""
    match item:
        case MessageItem():
            return Message("system" if item.role == "developer" else item.role, _parts(item.content))
        case _ReasoningItem():
            thoughts = "\n\n".join(part.text for part in item.content or item.summary)
            return Message("assistant", (), reasoning=thoughts)
        case _CallItem():
            return Message("assistant", (), tool_calls=(ToolCall(item.call_id, item.name, item.arguments),))
        case _ResultItem():
            return Message("tool", _parts(item.output), item.name, tool_call_id=item.call_id)
        case ItemReference():
            return stored[item.id]


def _parts(content: _Content) -> tuple[str | Media, ...]:
    return (content,) if isinstance(content, str) else join_texts(map(_part, content))


def _part(part: _InputText | _InputImage | _OutputText | _OutputRefusal) -> str | Media:
    if isinstance(part, _InputImage):
        return read_image(part.image_url, part.detail)
    return part.refusal if isinstance(part, _OutputRefusal) else part.text
