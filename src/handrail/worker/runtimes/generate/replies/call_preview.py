"""Streams the calls of a format that transformers reads, though its parser gives only whole ones.

It is shown the call so far, ended as if the string that is being written stopped at a mark. What precedes the
mark in the JSON that comes of this will also begin the JSON of the whole call.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.core.events import Event, MoreArguments
from handrail.core.requests import ToolCall

_MARK = "\U0010fffd"  # a character for private use
_HELD_CHARACTERS = 16  # more than the start of a closing tag or of an escape
_GROWTH = 1.03  # of a call between two looks, which keeps their total cost linear in its length
_MAY_BE_JSON = re.compile(rf"\s*(?:[-+.\d\[{{]|\w{{0,5}}\s*[<{_MARK}])")


class CallPreview:
    """Follows one region of a reply, which may hold several calls."""

    def __init__(
        self, parse: Callable[[str], list[ToolCall]], endings: Sequence[str], schemas: Mapping[str, Any]
    ) -> None:
        """`parse` finds no calls in a malformed region. Each of `endings` closes a string, and then that."""
        self._parse, self._endings, self._schemas = parse, endings, schemas
        self._sent: list[str] = []  # the arguments of each call that has been opened
        self._next_look = 0.0

    @property
    def has_begun(self) -> bool:
        return bool(self._sent)

    def look(self, region: str, *, last: bool = False) -> list[Event]:
        """last: the region will never be whole, so nothing is held back."""
        if len(region) < self._next_look and not last:
            return []
        self._next_look = len(region) * _GROWTH
        readings = (self._parse(region + _MARK + ending) for ending in self._endings)
        if not (calls := next(filter(None, readings), None)):
            return []
        *whole, open_call = calls
        start, mark, _ = open_call.arguments_json.partition(_MARK)
        if not mark:
            start = ""
        elif not last:
            start = "" if self._may_change_type(open_call) else start[:-_HELD_CHARACTERS]
        return self.advance([*whole, replace(open_call, arguments_json=start or "{")])

    def advance(self, calls: Sequence[ToolCall]) -> list[Event]:
        """What these add to all that was sent. A call that contradicts it is left unfinished."""
        events: list[Event] = []
        for index in range(max(len(self._sent) - 1, 0), len(calls)):
            arguments = calls[index].arguments_json
            if index == len(self._sent):
                self._sent.append(arguments)
                events.append(calls[index])
            elif arguments.startswith(sent := self._sent[index]) and arguments != sent:
                self._sent[index] = arguments
                events.append(MoreArguments(arguments[len(sent) :]))
        return events

    def _may_change_type(self, call: ToolCall) -> bool:
        """A value that is written as bare text takes its schema's type only once it is whole."""
        properties = self._schemas[call.name].get("properties", {})
        for key, value in json.loads(call.arguments_json).items():
            if isinstance(value, str) and _MARK in value and _MAY_BE_JSON.match(value):
                return isinstance(schema := properties.get(key), dict) and schema.get("type") != "string"
        return False
