"""The tools of a request."""

import json
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest, ToolChoice
from handrail.worker.runtimes.generate.replies.formats import ToolFormat, format_of

ID_CHARACTERS = 9  # Mistral's templates take no other length


def offered_tools(request: GenerationRequest) -> list[dict[str, Any]]:
    """Those that the model is told of. It is told of none if it may call none."""
    if request.tools is None or request.tools.choice is ToolChoice.NONE:
        return []
    try:
        tools = json.loads(request.tools.definitions_json)
    except (ValueError, RecursionError) as error:
        raise HandrailError(f"The tools are not valid JSON: {error}.") from error
    if not isinstance(tools, list) or not all(map(_is_function, tools)):
        raise HandrailError(
            "Each tool must have a 'function' with a 'name', and any 'parameters' as an object."
        )
    names = {tool["function"]["name"] for tool in tools}
    if len(names) < len(tools):
        raise HandrailError("Two tools have the same name.")
    if request.tools.only and request.tools.only not in names:
        raise HandrailError(
            f"The function '{request.tools.only}' must be called, but is not among the tools."
        )
    if request.tools.choice is ToolChoice.REQUIRED and not tools:
        raise HandrailError("A tool call is required, but the request has no tools.")
    return tools


def _is_function(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("parameters"), dict | None)
    )


@dataclass(frozen=True, slots=True)
class ToolSet:
    """What one reply may call."""

    format: ToolFormat | None  # None: only the checkpoint's response template knows it
    schemas: dict[str, dict[str, Any]]  # of the arguments, by the function's name
    strict: frozenset[str]  # the functions whose arguments must fit
    required: bool
    parallel: bool
    enforced: bool  # by a grammar; otherwise the model writes freely, and its calls are recognised


def tool_set_for(
    request: GenerationRequest, template: str, *, has_own_parser: bool = False
) -> ToolSet | None:
    if not (functions := [tool["function"] for tool in offered_tools(request)]):
        return None
    assert request.tools is not None
    if not isinstance(request.prompt, tuple):
        raise HandrailError("Tools need a chat, since it is the chat template that tells the model of them.")
    only, required = request.tools.only, request.tools.choice is ToolChoice.REQUIRED
    schemas = {one["name"]: _arguments_schema(one) for one in functions if only in ("", one["name"])}
    strict = frozenset(one["name"] for one in functions if one.get("strict"))
    enforced = required or not request.tools.parallel or bool(strict)
    if (form := format_of(template)) is None and (enforced or not has_own_parser):
        lack = (
            "so calls cannot be required, strict or limited to one"
            if has_own_parser
            else "and its tokenizer has no response_template for them"
        )
        raise HandrailError(f"This model's format for tool calls is unknown, {lack}.", ErrorCode.UNSUPPORTED)
    # Naming a function asks for one call to it.
    return ToolSet(form, schemas, strict, required, request.tools.parallel and not only, enforced)


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    return (function.get("parameters") or {"additionalProperties": False}) | {"type": "object"}
