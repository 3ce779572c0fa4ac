"""The request for a message, and the generation that it asks for."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, field, structs

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_TOOLS
from handrail.core.requests import GenerationRequest, Message, ToolChoice, Tools
from handrail.protocols.anthropic.content import AnthropicMessage, TextBlock, read_message
from handrail.protocols.anthropic.errors import ThreadsUnsupportedError
from handrail.protocols.generation.fields import Effort, Relayed, Strict, TokenCount, convert, drop_defaults
from handrail.protocols.generation.grammars import schema_grammar
from handrail.protocols.generation.media import check_chat
from handrail.protocols.generation.sampling import (
    SamplingOptions,
    StopStrings,
    TopKOrNoLimit,
    imply_sampling,
    read_sampling,
)
from handrail.protocols.generation.tools import FunctionName, offer_tools
from handrail.protocols.generation.turns import check_results, join_turns
from handrail.protocols.http import Json

_IDLE_OPTIONS: dict[str, object] = {
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
}
_CHOICES = {
    "none": ToolChoice.NONE,
    "auto": ToolChoice.AUTO,
    "any": ToolChoice.REQUIRED,
    "tool": ToolChoice.REQUIRED,
}


class _CustomTool(Relayed):
    name: FunctionName
    input_schema: dict[str, Any]
    type: Literal["custom"] = "custom"
    description: str | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None
    defer_loading: Literal[False] = False
    eager_input_streaming: bool = True  # arguments always stream as they are written


class _ToolUseChoice(Strict):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingOff(Strict, tag="disabled"):
    pass


class _AdaptiveThinking(Strict, tag="adaptive", kw_only=True):
    display: Literal["summarized", "omitted"] = "summarized"


class _BudgetedThinking(_AdaptiveThinking, tag="enabled"):
    budget_tokens: TokenCount


class _OutputFormat(Strict):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Strict):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class CountTokensBody(SamplingOptions, kw_only=True):
    model: str | None = None
    messages: Annotated[list[AnthropicMessage], Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    max_tokens: TokenCount | None = None
    top_k: TopKOrNoLimit | None = None
    stop_sequences: StopStrings = field(default_factory=list)
    tools: Annotated[list[_CustomTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: _ToolUseChoice = field(default_factory=_ToolUseChoice)
    thinking: _ThinkingOff | _AdaptiveThinking | _BudgetedThinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    # Labels for the caller's records, and hints about a provider's routing, billing and speed.
    metadata: dict[str, Any] | None = None
    cache_control: Any = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None

    @property
    def omits_thinking(self) -> bool:
        return isinstance(self.thinking, _AdaptiveThinking) and self.thinking.display == "omitted"


class MessageBody(CountTokensBody, kw_only=True):
    max_tokens: TokenCount
    stream: bool = False


_Body = TypeVar("_Body", bound=CountTokensBody)


def parse_message(data: Json, shape: type[_Body]) -> _Body:
    if data.get("thread") is not None:
        raise ThreadsUnsupportedError
    return convert(drop_defaults(data, _IDLE_OPTIONS), shape)


def message_generation(body: CountTokensBody, adapter: str | None) -> GenerationRequest:
    thinking, output = body.thinking, body.output_config
    return GenerationRequest(
        _chat(body),
        imply_sampling(read_sampling(structs.asdict(body))),
        body.max_tokens,
        stop=tuple(body.stop_sequences),
        stop_token_ids=body.stop_token_ids,
        adapter=adapter,
        grammar=schema_grammar(output.format.schema) if output.format else None,
        tools=_tools(body),
        reasoning_effort="none" if isinstance(thinking, _ThinkingOff) else output.effort,
        reasoning_budget=thinking.budget_tokens if isinstance(thinking, _BudgetedThinking) else None,
        prefers_reasoning=isinstance(thinking, _AdaptiveThinking),
        separate_reasoning=True,
    )


def _chat(body: CountTokensBody) -> tuple[Message, ...]:
    texts = (body.system,) if isinstance(body.system, str) else tuple(block.text for block in body.system)
    system = [Message("system", texts)] if any(texts) else []
    chat = check_chat(join_turns([*system, *(one for each in body.messages for one in read_message(each))]))
    check_results(chat)
    return chat


def _tools(body: CountTokensBody) -> Tools | None:
    choice = body.tool_choice
    if (choice.type == "tool") != (choice.name is not None):
        raise HandrailError("'tool_choice' has a 'name' if its type is 'tool', and not otherwise.")
    functions, parallel = list(map(_function, body.tools)), not choice.disable_parallel_tool_use
    return offer_tools(functions, _CHOICES[choice.type], only=choice.name, parallel=parallel)


def _function(tool: _CustomTool) -> Json:
    examples = {"examples": tool.input_examples} if tool.input_examples else {}
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema | examples,
        "strict": tool.strict,
    }
