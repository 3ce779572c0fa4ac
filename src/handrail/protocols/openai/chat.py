"""`/v1/chat/completions`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import field
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Accepted, Event, Finished, MoreArguments, Reasoning, Text, Token
from handrail.core.model import Model
from handrail.core.requests import GenerationRequest, ToolCall
from handrail.inputs.generation import choose_ending
from handrail.protocols.generation.blocks import BlockKind, ReplyBlock, ends_with_calls, extend
from handrail.protocols.generation.fields import (
    Effort,
    TokenCount,
    TopTokenCount,
    convert,
    drop_defaults,
    dump_document,
    either,
    interpret,
)
from handrail.protocols.generation.grammars import Format, to_grammar
from handrail.protocols.generation.media import check_chat
from handrail.protocols.generation.names import select
from handrail.protocols.generation.replies import CollectedReply
from handrail.protocols.http import Json
from handrail.protocols.openai.answers import Style, answer, finish_reason, spelling
from handrail.protocols.openai.messages import ChatMessage, to_message
from handrail.protocols.openai.options import IDLE_OPTIONS, Options
from handrail.protocols.openai.tools import Choice, ToolList, to_tools

# These may also stand among the template's arguments, where vLLM's clients put them.
_ENDING_OPTIONS = ("continue_final_message", "add_generation_prompt")


class ChatBody(Options, kw_only=True):
    messages: list[ChatMessage]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopTokenCount = 0
    response_format: Format | None = None
    tools: ToolList = field(default_factory=list)
    tool_choice: Choice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    verbosity: str | None = None  # a hint that only OpenAI's own models were trained to take


async def answer_chat(models: Sequence[Model], data: Json) -> Response:
    body = await interpret(data, lambda: parse_chat(data))
    selection = select(models, body.model)
    style = Style("chatcmpl", "chat.completion", "chat.completion.chunk", _ChatChoice)
    generation = await interpret(data, lambda: chat_generation(body, selection.adapter))
    return await answer(selection, [generation], body, style)


def parse_chat(data: Json) -> ChatBody:
    data = drop_defaults(data, IDLE_OPTIONS | {"echo": False, "modalities": ["text"]})
    if isinstance(arguments := data.get("chat_template_kwargs"), dict):
        data["chat_template_kwargs"] = others = dict(arguments)
        for name in _ENDING_OPTIONS:
            names = f"'{name}' and its value in 'chat_template_kwargs'"
            data[name] = either(data.get(name), others.pop(name, None), names)
    return convert(data, ChatBody)


def chat_generation(body: ChatBody, adapter: str | None) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise HandrailError("'top_logprobs' needs 'logprobs' to be true.")
    limit = either(body.max_tokens, body.max_completion_tokens, "'max_tokens' and 'max_completion_tokens'")
    return replace(
        body.generation(check_chat(list(map(to_message, body.messages)))),
        adapter=adapter,
        max_new_tokens=limit,
        grammar=to_grammar(body.response_format),
        tools=to_tools(body.tools, body.tool_choice, body.parallel_tool_calls),
        template_arguments_json=dump_document(_template_arguments(body), "'chat_template_kwargs'"),
        chat_ending=choose_ending(body.continue_final_message, body.add_generation_prompt),
        reasoning_effort=body.reasoning_effort,
        separate_reasoning=True,
        top_tokens=body.top_logprobs if body.logprobs else None,
    )


def _template_arguments(body: ChatBody) -> Json:
    arguments = body.chat_template_kwargs
    names = "'enable_thinking' and its value in 'chat_template_kwargs'"
    thinks = either(body.enable_thinking, arguments.get("enable_thinking"), names)
    return arguments if thinks is None else {**arguments, "enable_thinking": thinks}


class _ChatChoice:
    def __init__(self, generation: GenerationRequest) -> None:
        self._with_logprobs = generation.top_tokens is not None
        self._unsent_tokens: list[Token] = []
        self._blocks: list[ReplyBlock] = []
        self._sent_calls = 0

    def whole(self, reply: CollectedReply) -> Json:
        for event in reply.events:
            extend(self._blocks, event)
        message: Json = {"role": "assistant", "content": reply.text}
        if thoughts := [event.text for event in reply.events if isinstance(event, Reasoning)]:
            message["reasoning_content"] = "".join(thoughts)
        if calls := [_call(block) for block in self._blocks if block.kind is BlockKind.CALL]:
            message |= {"content": reply.text or None, "tool_calls": calls}
        reason = self._reason(reply.finished)
        return {"message": message, "logprobs": self._logprobs(reply.tokens), "finish_reason": reason}

    def piece(self, event: Event) -> Json | None:
        if isinstance(event, Token):
            self._unsent_tokens.append(event)
            return None
        tokens, self._unsent_tokens = self._unsent_tokens, []
        extend(self._blocks, event)
        return {
            "delta": self._delta(event),
            "logprobs": self._logprobs(tokens) if tokens else None,
            "finish_reason": self._reason(event) if isinstance(event, Finished) else None,
        }

    def _delta(self, event: Event) -> Json:
        match event:
            case Accepted():
                return {"role": "assistant", "content": ""}
            case Text():
                return {"content": event.text}
            case Reasoning():
                return {"reasoning_content": event.text}
            case ToolCall():
                self._sent_calls += 1
                return {"tool_calls": [{"index": self._sent_calls - 1, **_call(self._blocks[-1])}]}
            case MoreArguments():
                return {
                    "tool_calls": [{"index": self._sent_calls - 1, "function": {"arguments": event.text}}]
                }
        return {}

    def _reason(self, finished: Finished) -> str:
        return "tool_calls" if ends_with_calls(self._blocks, finished) else finish_reason(finished)

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        if not self._with_logprobs:
            return None
        scores = [{**_score(one), "top_logprobs": list(map(_score, one.alternatives))} for one in tokens]
        return {"content": scores}


def _call(call: ReplyBlock) -> Json:
    return {"id": call.call_id, "type": "function", "function": {"name": call.name, "arguments": call.text}}


def _score(token: Token) -> Json:
    return {"token": spelling(token), "logprob": token.logprob, "bytes": list(bytes(token.utf8))}
