"""From a request's chat to the text that the model continues.

A template is the checkpoint's code, run by transformers in Jinja's immutable sandbox. A request gives it only
data, and what the template would not read is refused rather than lost.
"""

import hashlib
import inspect
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from jinja2 import Template, meta
from jinja2.sandbox import safe_range
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import chat_template_utils

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import ChatEnding, GenerationRequest, GrammarKind, Media, Message, ToolCall
from handrail.inputs.generation import ending_of
from handrail.worker.runtimes.generate.preparation import IsCancelled, check_cancelled
from handrail.worker.runtimes.generate.replies.formats import (
    HARMONY,
    MISTRAL,
    PHI_4_MINI,
    format_of,
    template_of,
)
from handrail.worker.runtimes.generate.replies.reasoning import THINK_TAGS, Thinking
from handrail.worker.runtimes.generate.replies.tools import ID_CHARACTERS, offered_tools

MAX_RENDERED_CHARACTERS = 16 * 2**20
RENDER_TIMEOUT_S = 5.0
_MOST_ERROR_CHARACTERS = 300
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and most others'; DeepSeek's and Granite's
_SCHEMA_NOTICE = "Give your final answer as JSON that fits this schema:\n"


class ChatTemplate:
    """`templater` is a tokenizer, or the processor of a model that sees. Any thread may use it."""

    def __init__(self, templater: Any, *, sees: bool) -> None:
        self._templater = templater
        self._sees = sees
        self._special_tokens = dict(getattr(templater, "tokenizer", templater).special_tokens_map)
        self._takes_parts = cache(self._probe_parts)

    def render(self, request: GenerationRequest, is_cancelled: IsCancelled = lambda: False) -> str:
        assert isinstance(request.prompt, tuple)
        tools = offered_tools(request)
        if not (source := template_of(self._templater, has_tools=bool(tools))):
            raise HandrailError(
                "This model has no chat template; send text to continue as 'inputs' to POST /, "
                "or from Python with chat=False."
            )
        try:
            return self._render(source, request, tools, is_cancelled)
        except HandrailError:
            raise
        except Exception as error:
            # Besides Jinja's own errors, a template raises whatever Python does for its operations.
            cause = str(error)[:_MOST_ERROR_CHARACTERS].rstrip(".")
            raise HandrailError(f"The model's chat template refused the messages: {cause}.") from error

    def _render(
        self, source: str, request: GenerationRequest, tools: list[Any], is_cancelled: IsCancelled
    ) -> str:
        assert isinstance(request.prompt, tuple)
        messages, arguments, variables = request.prompt, self._arguments(request), _variables_of(source)
        uses_tools = tools or any(message.tool_calls or message.role == "tool" for message in messages)
        if uses_tools and not _takes_tools(template_of(self._templater, has_tools=True)):
            raise HandrailError("This model's chat template has no place for tools.", ErrorCode.UNSUPPORTED)
        if tools and request.grammar and request.grammar.kind is GrammarKind.JSON_SCHEMA:
            # A model that means to answer in prose may not, and would call its tools again without end.
            messages = _with_instruction(messages, _SCHEMA_NOTICE + request.grammar.source)
        chat = [self._message(message, source) for message in messages]
        _suit_family(source, chat, tools)
        read = {name: value for name, value in arguments.items() if name in variables}
        effort = _effort_arguments(request, variables)
        options = {"tools": tools or None, **_ending_options(request), **effort, **read}
        # transformers renders without limits, but only it knows what each processor does to a chat first.
        self._render_bounded(source, chat, options, is_cancelled)
        text = str(self._templater.apply_chat_template(chat, tokenize=False, **options))
        text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
        for name, value in arguments.items():
            if name not in read and not _changes_nothing(name, value, source, text):
                raise HandrailError(
                    f"This model's chat template does not read '{name}'.", ErrorCode.UNSUPPORTED
                )
        if request.reasoning_effort == "none" and not effort and _may_think(source, text):
            message = "This model's chat template cannot turn thinking off, as 'reasoning_effort' asks."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        return text

    def _arguments(self, request: GenerationRequest) -> dict[str, Any]:
        try:
            arguments = json.loads(request.template_arguments_json)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise HandrailError("The chat template's arguments must be a JSON object.")
        if reserved := arguments.keys() & {*_renderer_options(), *self._special_tokens}:
            raise HandrailError(f"'{min(reserved)}' is set by the server, and is no template argument.")
        return arguments

    def _render_bounded(
        self,
        source: str,
        chat: list[dict[str, Any]],
        options: dict[str, Any],
        is_cancelled: IsCancelled = lambda: False,
    ) -> str:
        deadline = time.monotonic() + RENDER_TIMEOUT_S

        def check_time() -> None:
            check_cancelled(is_cancelled)
            if time.monotonic() > deadline:
                raise HandrailError(f"The model's chat template took over {RENDER_TIMEOUT_S:g} seconds.")

        def timed_range(*bounds: int) -> range:
            check_time()  # a loop need not write anything
            return safe_range(*bounds)

        given = {**self._special_tokens, "documents": None, **options, "messages": chat, "range": timed_range}
        pieces: Iterator[str] = _compile(source).generate(given)
        kept, characters = [], 0
        for piece in pieces:
            check_time()
            kept.append(piece)
            if (characters := characters + len(piece)) > MAX_RENDERED_CHARACTERS:
                message = f"The chat is longer than {MAX_RENDERED_CHARACTERS} characters once it is rendered."
                raise HandrailError(message)
        return "".join(kept)

    def _message(self, message: Message, source: str) -> dict[str, Any]:
        """Templates test for a key, so an empty one is left out."""
        parts, calls = message.parts, [_tool_call(call, source) for call in message.tool_calls]
        if calls and "tool_calls" not in source:
            if (form := format_of(source)) is None:
                message_text = "This model's chat template has no place for earlier tool calls."
                raise HandrailError(message_text, ErrorCode.UNSUPPORTED)
            spelled = form.spell(
                [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            )
            parts, calls = (*parts, spelled), []
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, source),
        }
        content = self._content(message.role, parts, source)
        return {"role": message.role, "content": content} | {key: one for key, one in optional.items() if one}

    def _content(self, role: str, parts: tuple[str | Media, ...], source: str) -> str | list[dict[str, str]]:
        texts = [part for part in parts if isinstance(part, str)]
        has_media = len(texts) < len(parts)
        if role != "user" and not has_media:
            parts = ("".join(texts),)  # some templates read only the first part of these
        if self._sees and (role == "user" or has_media or self._takes_parts(role == "system", source)):
            return [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality.value}
                for part in parts or ("",)
            ]
        return "".join(texts)

    def _probe_parts(self, is_system: bool, source: str) -> bool:
        """Some vision templates want a list of parts from every role, and some only from the user."""
        roles = ["system", "user"] if is_system else ["user", "assistant", "user"]
        chat = [{"role": role, "content": [{"type": "text", "text": f"({role} text)"}]} for role in roles]
        try:
            text = self._render_bounded(source, chat, {"tools": None, "add_generation_prompt": True})
        except Exception:
            return False
        return all(f"({role} text)" in text for role in roles) and "'type'" not in text


def _with_instruction(messages: tuple[Message, ...], text: str) -> tuple[Message, ...]:
    if messages[0].role != "system":
        return Message("system", (text,)), *messages
    return replace(messages[0], parts=(*messages[0].parts, f"\n\n{text}")), *messages[1:]


def _takes_tools(source: str) -> bool:
    return "tools" in _variables_of(source) or format_of(source) is PHI_4_MINI


def _suit_family(source: str, chat: list[dict[str, Any]], tools: list[Any]) -> None:
    """Changes what two families' templates would lose or refuse."""
    form = format_of(source)
    if form is PHI_4_MINI and tools and "tools" not in _variables_of(source):
        if chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": ""})
        chat[0]["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    if form is HARMONY:
        for tool in tools:
            tool["function"]["description"] = tool["function"].get("description") or ""
        for message in chat:
            if len(message.get("tool_calls", ())) > 1:
                raise HandrailError("This model's chat template has a place for one tool call in a message.")
            if "tool_calls" in message and message["content"] and "reasoning_content" in message:
                message["content"] = f"{message.pop('reasoning_content')}\n{message['content']}"


def _ending_options(request: GenerationRequest) -> dict[str, bool]:
    assert isinstance(request.prompt, tuple)
    if (ending := ending_of(request)) is not ChatEnding.OPEN:
        return {"add_generation_prompt": ending is ChatEnding.NEW_TURN}
    last = request.prompt[-1]
    if last.tool_calls or any(isinstance(part, Media) for part in last.parts[-1:]):
        raise HandrailError("The last message cannot be continued, as it does not end with text.")
    return {"add_generation_prompt": False, "continue_final_message": True}


def _effort_arguments(request: GenerationRequest, variables: frozenset[str]) -> dict[str, Any]:
    """A template takes a level, or has a switch, or belongs to a model that has no choice."""
    effort, thinks = request.reasoning_effort, request.prefers_reasoning
    if effort and (thinks is None or effort == "none"):
        thinks = effort != "none"
    known = {"reasoning_effort": effort, **dict.fromkeys(_THINKING_SWITCHES, thinks)}
    return {name: value for name, value in known.items() if value is not None and name in variables}


def _may_think(source: str, text: str) -> bool:
    markers = form.thinking if (form := format_of(source)) else THINK_TAGS
    is_known = markers.open in source or markers.close in source
    return is_known and Thinking.after(text, markers) is not Thinking.OVER


def _changes_nothing(name: str, value: Any, source: str, text: str) -> bool:
    """Whether the model does what an argument asks, though its template never reads it."""
    if name == "enable_thinking" and value is True:
        return Thinking.after(text) is Thinking.BEGUN
    if name == "enable_thinking" and value is False:
        return not _may_think(source, text)
    return value is None


def _tool_call(call: ToolCall, source: str) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments_json or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()
    except ValueError:
        # An agent sends back the call that its model got wrong, and many templates take only an object.
        arguments = {"invalid_json": call.arguments_json}
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, source), "type": "function", "function": function}


def _call_id(given: str, source: str) -> str:
    """A chat may have begun with another model, whose ids Mistral's templates would refuse."""
    if format_of(source) is not MISTRAL or (len(given) == ID_CHARACTERS and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:ID_CHARACTERS]


def _compile(source: str) -> Template:
    template: Template = chat_template_utils._compile_jinja_template(source)
    return template


@lru_cache
def _variables_of(source: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(_compile(source).environment.parse(source)))


@cache
def _renderer_options() -> frozenset[str]:
    renderers = (
        PreTrainedTokenizerBase.apply_chat_template,
        ProcessorMixin.apply_chat_template,
        chat_template_utils.render_jinja_template,
    )
    return frozenset(["messages", *(name for one in renderers for name in inspect.signature(one).parameters)])
