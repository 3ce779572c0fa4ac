"""The functions that a request offers to the model."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from handrail.core.errors import HandrailError
from handrail.core.requests import ToolChoice, Tools
from handrail.protocols.generation.fields import dump_document
from handrail.protocols.http import Json

FunctionName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]


def offer_tools(
    functions: Sequence[Json], choice: ToolChoice, *, only: str | None = None, parallel: bool = True
) -> Tools | None:
    """`functions` are spelled as in OpenAI's chats. `only` names the one that must be called."""
    names = [function["name"] for function in functions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise HandrailError(f"'tools' has more than one function named '{repeated[0]}'.")
    if not functions:
        if choice is not ToolChoice.REQUIRED:
            return None
        raise HandrailError("'tool_choice' asks for a call, but the request has no 'tools'.")
    if only is not None:
        check_offered(only, names)
    return Tools(dump_document(list(map(_definition, functions)), "'tools'"), choice, only or "", parallel)


def check_offered(chosen: str, names: Sequence[str]) -> None:
    if chosen not in names:
        offered = ", ".join(names) or "none"
        raise HandrailError(f"'tool_choice' names '{chosen[:256]}', but 'tools' has only: {offered}.")


def _definition(function: Json) -> Json:
    """A template prints this into the prompt, so it holds only what the client gave."""
    return {"type": "function", "function": {name: one for name, one in function.items() if one is not None}}
