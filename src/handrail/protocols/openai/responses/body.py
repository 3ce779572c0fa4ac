"""The request for a response, and the generation that it asks for."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_TOOLS
from handrail.core.requests import ChatEnding, GenerationRequest, Grammar, Message, ToolChoice, Tools
from handrail.protocols.generation.fields import Effort, Strict, TokenCount, convert
from handrail.protocols.generation.grammars import schema_grammar
from handrail.protocols.generation.media import check_chat
from handrail.protocols.generation.tools import FunctionName, check_offered, offer_tools
from handrail.protocols.generation.turns import check_results, join_turns
from handrail.protocols.http import Json
from handrail.protocols.openai.options import Options
from handrail.protocols.openai.responses.items import InputItem, with_type


class _FunctionTool(Strict):
    type: Literal["function"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None
    defer_loading: Literal[False] = False


class _FunctionChoice(Strict, tag="function"):
    name: str


class _AllowedTools(Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_FunctionChoice], Meta(max_length=MAX_TOOLS)]


class _FreeText(Strict, tag="text"):
    pass


class _AnyObject(Strict, tag="json_object"):
    pass


class _SchemaFormat(Strict, tag="json_schema"):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class _TextOptions(Strict):
    format: _FreeText | _AnyObject | _SchemaFormat = field(default_factory=_FreeText)
    verbosity: str | None = None  # a hint that only OpenAI's own models were trained to take


class _ReasoningOptions(Strict):
    effort: Effort | None = None
    summary: str | None = None  # this and the next: the thinking is sent whole
    generate_summary: str | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponseBody(Options, kw_only=True):
    input: str | list[InputItem] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    n: Literal[1] = 1
    max_output_tokens: TokenCount | None = None
    text: _TextOptions = field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = field(default_factory=_ReasoningOptions)
    tools: Annotated[list[_FunctionTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _FunctionChoice | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    include: tuple[str, ...] = ()
    max_tool_calls: int | None = None  # counts only calls to a provider's own tools
    # Options that we lack, each at the value that asks for nothing.
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0


def parse_response(data: Json) -> ResponseBody:
    if isinstance(items := data.get("input"), list):
        data = data | {"input": list(map(with_type, items))}
    body = convert(data, ResponseBody)
    if "message.output_text.logprobs" in body.include:
        message = "'include' asks for log-probabilities, which only /v1/chat/completions gives."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    return body


def response_generation(
    body: ResponseBody, conversation: tuple[Message, ...], adapter: str | None
) -> GenerationRequest:
    instructions = [Message("system", (body.instructions,))] if body.instructions else []
    chat = check_chat(join_turns([*instructions, *conversation]))
    check_results(chat)
    return replace(
        body.generation(chat),
        adapter=adapter,
        max_new_tokens=body.max_output_tokens,
        grammar=_grammar(body.text),
        tools=_tools(body),
        chat_ending=ChatEnding.NEW_TURN,
        reasoning_effort=body.reasoning.effort,
        separate_reasoning=True,
    )


def _grammar(text: _TextOptions) -> Grammar | None:
    if isinstance(text.format, _FreeText):
        return None
    return schema_grammar(text.format.schema if isinstance(text.format, _SchemaFormat) else None)


def _tools(body: ResponseBody) -> Tools | None:
    tools, choice, only = body.tools, body.tool_choice, None
    if isinstance(choice, _FunctionChoice):
        only, choice = choice.name, "required"
    elif isinstance(choice, _AllowedTools):
        allowed, names = [one.name for one in choice.tools], [tool.name for tool in tools]
        for name in allowed:
            check_offered(name, names)
        tools, choice = [tool for tool in tools if tool.name in allowed], choice.mode
    functions = list(map(_function, tools))
    return offer_tools(functions, ToolChoice(choice), only=only, parallel=body.parallel_tool_calls)


def _function(tool: _FunctionTool) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "return": tool.output_schema,
        "strict": tool.strict,
    }
