"""Finds the calls in JSON in an answer as it streams.

A call that names its function first is sent as it is written. Any other is sent whole, and what is no call
is passed on as text.
"""

import json
import re
import secrets
import string
from collections.abc import Container
from typing import Any

from handrail.core.events import MoreArguments
from handrail.core.requests import ToolCall
from handrail.worker.runtimes.generate.replies.text import undecided_from
from handrail.worker.runtimes.generate.replies.tools import ID_CHARACTERS, ToolSet

_ID_ALPHABET = string.ascii_letters + string.digits
_HEAD = r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]{1,128})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
_FIRST_HEAD, _NEXT_HEAD = re.compile(rf"\s*(?P<list>\[\s*)?{_HEAD}"), re.compile(rf"\s*\}}\s*,\s*{_HEAD}")

_Found = str | ToolCall | MoreArguments


class _ArgumentReader:
    """Spaces a JSON object as `json.dumps` does, up to its end or the tag at which the model has left it."""

    def __init__(self) -> None:
        self.has_ended = False
        self._depth = 0
        self._in_string = self._is_escaped = False
        self._previous = self._space = ""

    def read(self, text: str) -> tuple[str, str]:
        """The object's part of the text, and the rest."""
        kept = ""
        for place, character in enumerate(text):
            if character == "<" and not self._in_string:
                self.has_ended = True
                return kept, text[place:]
            kept += self._read_string(character) if self._in_string else self._read_syntax(character)
            if not self._depth:
                self.has_ended = True
                return kept, text[place + 1 :]
        return kept, ""

    def _read_string(self, character: str) -> str:
        self._in_string = self._is_escaped or character != '"'
        self._is_escaped = character == "\\" and not self._is_escaped
        return json.dumps(character)[1:-1] if character < " " else character  # models write bare line breaks

    def _read_syntax(self, character: str) -> str:
        if character.isspace():
            self._space = " "  # two numbers must not become one
            return ""
        space = "" if self._previous in "{[,:" or character in ",:]}" else self._space
        self._previous, self._space, self._in_string = character, "", character == '"'
        self._depth += (character == "{") - (character == "}")
        return space + character + (" " if character in ",:" else "")


class ToolCallParser:
    """White space next to a call belongs to it."""

    def __init__(self, tool_set: ToolSet) -> None:
        assert tool_set.format is not None
        self._format = tool_set.format
        self._names = tool_set.schemas.keys()
        self._held = ""
        self._body_start: int | None = None  # in `_held`, while a call is open
        self._searched = 0  # how much of `_held` is known not to close it
        self._arguments: _ArgumentReader | None = None  # while they stream
        self._stand_in = ""  # JSON in place of the part of the body that has been sent
        self._after_call = False
        self._has_begun = False

    def push(self, text: str, *, last: bool = False) -> list[_Found]:
        self._held += text
        found: list[_Found] = []
        while True:
            if self._after_call and self._body_start is None:
                self._held = self._held.lstrip()
            if self._body_start is None:
                found.append(self._read_text(last) if self._format.opener else self._read_start(last))
            if self._body_start is not None:
                found += self._stream_calls()
            if self._body_start is None or self._arguments or (end := self._find_end(last)) is None:
                return [item for item in found if item]
            found += self._read_calls(end)

    def _read_text(self, last: bool) -> str:
        held, opener = self._held, self._format.opener
        if (start := held.find(opener)) >= 0:
            text = self._release(len(held[:start].rstrip()))
            self._searched = self._body_start = start - len(text) + len(opener)
            return text
        return self._release(len(held) if last else len(held[: undecided_from(held, opener)].rstrip()))

    def _read_start(self, last: bool) -> str:
        if not self._has_begun:
            start = self._held.lstrip()
            body = start.removeprefix(self._format.prelude).lstrip()
            if not last and (not body or self._format.prelude.startswith(start)):
                return ""
            self._has_begun = True
            if body.startswith("{"):
                self._body_start = len(self._held) - len(body)
                return ""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self._after_call &= not text
        return text

    def _stream_calls(self) -> list[_Found]:
        found: list[_Found] = []
        while (name := None if self._arguments else self._read_head()) or self._arguments:
            self._arguments = self._arguments or _ArgumentReader()
            text, self._held = self._arguments.read(self._held)
            if text:
                found.append(ToolCall(_new_id(), name, text) if name else MoreArguments(text))
            if not self._arguments.has_ended:
                break
            self._arguments = None
        return found

    def _read_head(self) -> str | None:
        """The function's name, once the arguments of a call to one of the tools begin."""
        head = (_NEXT_HEAD if self._stand_in else _FIRST_HEAD).match(self._held, self._body_start or 0)
        if head is None or head["name"] not in self._names:
            return None
        self._stand_in = self._stand_in or f'{head["list"] or ""}{{"arguments": {{}}'
        self._held, self._body_start, self._searched = self._held[head.end() :], 0, 0
        return head["name"]

    def _find_end(self, last: bool) -> int | None:
        """Where the open call's body ends. A closer inside one of its strings does not count."""
        closer = self._format.closer
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            body = self._held[self._body_start : end]
            if body.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
                return end
        return len(self._held) if last else None

    def _read_calls(self, end: int) -> list[_Found]:
        sent, self._stand_in = self._stand_in, ""
        body = sent + self._held[self._body_start : end].lstrip()
        closed = end + len(self._format.closer)
        self._body_start = None
        try:
            value, used = json.JSONDecoder().raw_decode(body)
            items = value if value and isinstance(value, list) else [value]
            calls = [make_call(item, self._names) for item in items[bool(sent) :]]
        except (ValueError, RecursionError):
            if not sent:
                return [self._release(closed)]
            calls, used = [], len(body) - len(body[len(sent) :].lstrip("}], \n"))
        self._held, self._after_call = body[used:].lstrip() + self._held[closed:], True
        return [*calls]


def make_call(item: Any, names: Container[str]) -> ToolCall:
    """Raises ValueError unless it is a valid call to one of these functions."""
    if not isinstance(item, dict) or not isinstance(name := item.get("name"), str) or name not in names:
        raise ValueError("not a call to one of the tools")
    arguments = item.get("arguments", item.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    # Both steps refuse what Python's parser lets through: infinities, and halves of surrogate pairs.
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
    return ToolCall(_new_id(), name, text)


def _new_id() -> str:
    return "".join(secrets.choice(_ID_ALPHABET) for _ in range(ID_CHARACTERS))
