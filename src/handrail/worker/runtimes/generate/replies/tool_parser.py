"""Finds the calls in JSON in an answer as it streams. What is no valid call is passed on as text."""

import json
import secrets
import string
from collections.abc import Container
from typing import Any

from handrail.core.requests import ToolCall
from handrail.worker.runtimes.generate.replies.text import undecided_from
from handrail.worker.runtimes.generate.replies.tools import ID_CHARACTERS, ToolSet

_ID_ALPHABET = string.ascii_letters + string.digits


class ToolCallParser:
    """White space next to a call belongs to it."""

    def __init__(self, tool_set: ToolSet) -> None:
        assert tool_set.format is not None
        self._format = tool_set.format
        self._names = tool_set.schemas.keys()
        self._held = ""
        self._body_start: int | None = None  # in `_held`, while a call is open
        self._searched = 0  # how much of `_held` is known not to close it
        self._after_call = False
        self._has_begun = False

    def push(self, text: str, *, last: bool = False) -> list[str | ToolCall]:
        self._held += text
        found: list[str | ToolCall] = []
        while True:
            if self._after_call and self._body_start is None:
                self._held = self._held.lstrip()
            if self._body_start is None:
                found.append(self._read_text(last) if self._format.opener else self._read_start(last))
            if self._body_start is None or (end := self._find_end(last)) is None:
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

    def _find_end(self, last: bool) -> int | None:
        """Where the open call's body ends. A closer inside one of its strings does not count."""
        closer = self._format.closer
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            body = self._held[self._body_start : end]
            if body.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 0:
                return end
        return len(self._held) if last else None

    def _read_calls(self, end: int) -> list[str | ToolCall]:
        body = self._held[self._body_start : end].lstrip()
        closed = end + len(self._format.closer)
        self._body_start = None
        try:
            value, used = json.JSONDecoder().raw_decode(body)
            calls = [
                make_call(item, self._names)
                for item in (value if value and isinstance(value, list) else [value])
            ]
        except (ValueError, RecursionError):
            return [self._release(closed)]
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
    return ToolCall("".join(secrets.choice(_ID_ALPHABET) for _ in range(ID_CHARACTERS)), name, text)
