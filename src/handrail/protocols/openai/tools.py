"""The functions that a chat offers to the model."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_TOOLS
from handrail.core.requests import ToolChoice, Tools
from handrail.protocols.generation.fields import Relayed, Strict, dump_document

_FunctionName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]


class _Function(Relayed):
    name: _FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    result: dict[str, Any] | None = field(default=None, name="return")  # from transformers' get_json_schema


class _Tool(Relayed):
    type: Literal["function"]
    function: _Function


class _Name(Strict):
    name: str


class _NamedChoice(Strict):
    function: _Name
    type: Literal["function"] = "function"


ToolList = Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]
Choice = Literal["none", "auto", "required"] | _NamedChoice


def to_tools(tools: list[_Tool], choice: Choice, parallel: bool) -> Tools | None:
    names = [tool.function.name for tool in tools]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise HandrailError(f"'tools' has more than one function named '{repeated[0]}'.")
    if not tools:
        if choice in ("none", "auto"):
            return None
        raise HandrailError("'tool_choice' asks for a call, but the request has no 'tools'.")
    definitions = dump_document(list(map(_definition, tools)), "'tools'")
    if isinstance(choice, str):
        return Tools(definitions, ToolChoice(choice), parallel=parallel)
    if (only := choice.function.name) not in names:
        raise HandrailError(f"'tool_choice' names '{only}', but 'tools' has only: {', '.join(names)}.")
    return Tools(definitions, ToolChoice.REQUIRED, only, parallel)


def _definition(tool: _Tool) -> dict[str, object]:
    """A template prints this into the prompt, so it holds only what the client gave."""
    function = tool.function
    fields = {
        "name": function.name,
        "description": function.description,
        "parameters": function.parameters,
        "return": function.result,
        "strict": function.strict,
    }
    return {"type": tool.type, "function": {name: one for name, one in fields.items() if one is not None}}
