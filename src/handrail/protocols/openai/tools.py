"""The functions that a chat offers to the model."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from handrail.core.limits import MAX_TOOLS
from handrail.core.requests import ToolChoice, Tools
from handrail.protocols.generation.fields import Relayed, Strict
from handrail.protocols.generation.tools import FunctionName, offer_tools
from handrail.protocols.http import Json


class _Function(Relayed):
    name: FunctionName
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
    functions = [_function(tool.function) for tool in tools]
    if isinstance(choice, str):
        return offer_tools(functions, ToolChoice(choice), parallel=parallel)
    return offer_tools(functions, ToolChoice.REQUIRED, only=choice.function.name, parallel=parallel)


def _function(function: _Function) -> Json:
    return {
        "name": function.name,
        "description": function.description,
        "parameters": function.parameters,
        "return": function.result,
        "strict": function.strict,
    }
