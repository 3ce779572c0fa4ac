"""The tools of a request, and the ways in which models write calls to them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest, ToolChoice

ID_CHARACTERS = 9  # Mistral's templates take no other length


@dataclass(frozen=True, slots=True)
class ToolFormat:
    opener: str  # without one, a call is the whole of a reply
    closer: str
    listed: bool  # one opener comes before a JSON list of calls
    arguments_key: str = "arguments"
    prelude: str = ""  # a token that may come before a call with no opener

    def call_head(self, name: str) -> str:
        """A call, up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def spell(self, calls: list[tuple[str, Any]]) -> str:
        """As the model would have written these names and arguments."""
        texts = [f"{self.call_head(name)}{json.dumps(given, ensure_ascii=False)}}}" for name, given in calls]
        if self.listed:
            return f"{self.opener}[{', '.join(texts)}]{self.closer}"
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}".strip() for text in texts)


HERMES = ToolFormat("<tool_call>", "</tool_call>", listed=False)
HERMES_LIST = ToolFormat("<tool_call>", "</tool_call>", listed=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", listed=True)
LLAMA = ToolFormat("", "", listed=False, arguments_key="parameters", prelude="<|python_tag|>")


def template_of(templater: Any, *, has_tools: bool) -> str:
    """The source that transformers would choose, or "". A checkpoint may keep another for tools."""
    templates = getattr(templater, "chat_template", None) or ""
    if not isinstance(templates, dict):
        return str(templates)
    return str((has_tools and templates.get("tool_use")) or templates.get("default", ""))


def format_of(template: str) -> ToolFormat | None:
    """Later models put XML or a bare name after the same markers; those formats are unknown here."""
    text = template.replace("\\n", "\n").replace('\\"', '"')
    if any(sign in text for sign in ("<function=", "<arg_key>", "[ARGS]")):
        return None
    if MISTRAL.opener in text:
        return MISTRAL
    if HERMES.opener in text and '"arguments"' in text:
        return HERMES_LIST if re.search(r"<tool_call>\s*\[", text) else HERMES
    return LLAMA if "<|start_header_id|>" in text and '"parameters"' in text else None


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

    format: ToolFormat
    schemas: dict[str, dict[str, Any]]  # of the arguments, by the function's name
    strict: frozenset[str]  # the functions whose arguments must fit
    required: bool
    parallel: bool
    enforced: bool  # by a grammar; otherwise the model writes freely, and its calls are recognised


def tool_set_for(request: GenerationRequest, template: str) -> ToolSet | None:
    if not (functions := [tool["function"] for tool in offered_tools(request)]):
        return None
    assert request.tools is not None
    if not isinstance(request.prompt, tuple):
        raise HandrailError("Tools need a chat, since it is the chat template that tells the model of them.")
    if (form := format_of(template)) is None:
        known = "JSON in <tool_call> tags, Mistral's [TOOL_CALLS] list and Llama 3's JSON"
        message = f"This model's format for tool calls is unknown; those supported are {known}."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    only, required = request.tools.only, request.tools.choice is ToolChoice.REQUIRED
    schemas = {one["name"]: _arguments_schema(one) for one in functions if only in ("", one["name"])}
    strict = frozenset(one["name"] for one in functions if one.get("strict"))
    enforced = required or not request.tools.parallel or bool(strict)
    # Naming a function asks for one call to it.
    return ToolSet(form, schemas, strict, required, request.tools.parallel and not only, enforced)


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    return (function.get("parameters") or {"additionalProperties": False}) | {"type": "object"}
