"""The functions that a chat offers to the model."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_TOOLS
from handrail.core.requests import ToolChoice, Tools
from handrail.protocols.generation.fields import Strict, dump_document

_FunctionName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]


class _Function(Strict):
    name: _FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Strict):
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
    fields = msgspec.structs.asdict(tool.function).items()
    return {"type": tool.type, "function": {name: value for name, value in fields if value is not None}}
