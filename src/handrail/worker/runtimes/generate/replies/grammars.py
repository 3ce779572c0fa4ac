"""Writes what a request demands of its reply as one grammar, in llguidance's dialect of Lark.

The front bounds a grammar's length, and llguidance most of its own effort. The limits here cover the rest:
its time is quadratic in the number of properties, and a long chain of references overflows its stack, which
would kill the worker.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Grammar, GrammarKind
from handrail.worker.runtimes.generate.replies.formats import ToolFormat
from handrail.worker.runtimes.generate.replies.reasoning import Thinking, ThinkingMarkers
from handrail.worker.runtimes.generate.replies.tools import ToolSet

MAX_SCHEMA_DEPTH = 64
MAX_SCHEMA_VALUES = 5000
MAX_REFERENCE_DEPTH = 2048  # summed over every $ref

# These replace any options in the schema itself, which could turn its checks off.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,32}"}
_LENIENT_OPTIONS = _JSON_OPTIONS | {"lenient": True}  # passes over the keywords that it cannot enforce
_ANY_TEXT = "/(?s:.*)/"
_TAG = re.compile(r"(<[^<>]+>)")
# Forcing looks ahead through every byte that has no alternative, which a short regex can make millions.
_HEADER = '%llguidance {"no_forcing": true}'


class GrammarWriter:
    """Writes one grammar. `special_id` finds a marker that is a token which no text in a grammar matches."""

    def __init__(self, special_id: Callable[[str], int | None], markers: ThinkingMarkers) -> None:
        self._markers = markers
        self._special_id = special_id
        self._rules: list[str] = []
        self._demands, self._guides = _SchemaBudget(), _SchemaBudget()

    def write(self, grammar: Grammar | None, tool_set: ToolSet | None, thinking: Thinking) -> str:
        if tool_set is None:
            assert grammar is not None
            answer = f"{self._marker(self._markers.answer_head)} {self._answer(grammar)}"
        else:
            answer = self._answer_or_calls(grammar, tool_set)
        return "\n".join([_HEADER, f"start: {self._thought(thinking)} {answer}", *self._rules])

    def _thought(self, thinking: Thinking) -> str:
        if thinking is Thinking.OVER:
            return ""
        markers, gap = self._markers, self._marker(self._markers.gap)
        if thinking is Thinking.BEGUN:
            return f"{self._until(markers.close)} {gap}"
        if (opening := self._marker(markers.open)).startswith("<["):
            return f"({opening} {self._until(markers.close)} {gap})?"
        return f"({self._until(markers.close, opening)} {gap})?"

    def _answer(self, grammar: Grammar) -> str:
        if grammar.kind is GrammarKind.REGEX:
            if (len(grammar.source) - len(grammar.source.rstrip("\\"))) % 2:
                raise HandrailError("The regex ends in an incomplete escape.")  # which `regex_to_lark` hides
            return self._rule(f"/{regex_to_lark(grammar.source or '(?:)', 'd')}/")
        try:
            schema = json.loads(grammar.source)
        except (ValueError, RecursionError) as error:
            raise HandrailError(f"The schema is not valid JSON: {error}.") from error
        return self._json(schema)

    def _answer_or_calls(self, grammar: Grammar | None, tool_set: ToolSet) -> str:
        form, head = tool_set.format, self._marker(self._markers.answer_head)
        assert form is not None
        if tool_set.required:
            return self._calls(tool_set, self._marker(form.opener))
        if grammar is None:
            if not form.opener:
                return self._rule(rf"/\s*([^{{\s](?s:.*))?/ | {self._calls(tool_set, '')}")
            opening = self._marker(form.opener) if head else self._until(form.opener)
            return self._rule(f"{head} {_ANY_TEXT} | {self._calls(tool_set, opening)}")
        if not form.opener:
            message = (
                "This model's tool calls are bare JSON, so optional tools and a grammar cannot be combined."
            )
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        return self._rule(
            f"{head} {self._answer(grammar)} | {self._calls(tool_set, self._marker(form.opener))}"
        )

    def _calls(self, tool_set: ToolSet, opening: str) -> str:
        form = tool_set.format
        assert form is not None
        choices = (self._call(form, name, self._arguments(tool_set, name)) for name in tool_set.schemas)
        call, closer = self._rule(" | ".join(choices)), self._marker(form.closer)
        if form.around_name:
            more = f"({self._marker(form.opener)} {call} {closer})*" if tool_set.parallel and closer else ""
            return f"{opening} {call} {closer} {more}"
        if form.listed:
            more = f'(", " {call})*' if tool_set.parallel else ""
            return f'{opening} / ?\\[/ {call} {more} "]" {closer}'
        if not form.opener:
            return call
        body = f'"\\n" {call} "\\n" {closer}'
        more = f'("\\n" {self._marker(form.opener)} {body})*' if tool_set.parallel else ""
        return f"{opening} {body} {more}"

    def _call(self, form: ToolFormat, name: str, arguments: str) -> str:
        if form.around_name is None:
            return f'{json.dumps(form.call_head(name))} {arguments} "}}"'
        before, after = form.around_name
        return f"{json.dumps(before + name)} {self._marker(after)} {arguments}"

    def _arguments(self, tool_set: ToolSet, name: str) -> str:
        """Only a strict function's schema can be refused. Another's guides a forced call, where it can."""
        # Each schema stays a document of its own, so that its references still find their targets.
        schema = tool_set.schemas[name]
        if name in tool_set.strict:
            return self._json(schema)
        if tool_set.required and self._can_guide(schema):
            return self._rule(_json_rule(schema, _LENIENT_OPTIONS))
        return self._rule(_json_rule({"type": "object"}, _JSON_OPTIONS))

    def _can_guide(self, schema: dict[str, Any]) -> bool:
        try:
            self._guides.add(schema)
        except HandrailError:
            return False
        grammar = f"{_HEADER}\nstart: {_json_rule(schema, _LENIENT_OPTIONS)}"
        has_failed, _ = LLMatcher.validate_grammar_with_warnings(grammar)
        return not has_failed

    def _json(self, schema: Any) -> str:
        if schema is not True and not isinstance(schema, dict):
            raise HandrailError("A JSON schema must be an object.")
        self._demands.add(schema)
        return self._rule(_json_rule({} if schema is True else schema, _JSON_OPTIONS))

    def _marker(self, marker: str) -> str:
        """It may be several tags, with text between them."""
        pieces = [(piece, self._special_id(piece)) for piece in _TAG.split(marker) if piece]
        return " ".join(json.dumps(piece) if token is None else f"<[{token}]>" for piece, token in pieces)

    def _until(self, marker: str, head: str = "") -> str:
        """Any text and then the marker. A reply is read as text, so it also counts when spelled out."""
        spelled = self._rule(f"{head} {_ANY_TEXT} {json.dumps(marker)}", "[lazy]")
        if (token := self._special_id(marker)) is None:
            return spelled
        return self._rule(f"{spelled} | {head} {_ANY_TEXT} <[{token}]>")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _json_rule(schema: dict[str, Any], options: Mapping[str, object]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


class _SchemaBudget:
    """Refuses the schema with which those of one grammar pass a limit."""

    def __init__(self) -> None:
        self._values = self._reference_depth = 0

    def add(self, node: Any, depth: int = 1) -> None:
        self._values += 1
        if isinstance(node, dict) and "$ref" in node:
            self._reference_depth += depth
        if self._values > MAX_SCHEMA_VALUES:
            raise HandrailError(f"The schema is too large; the limit is {MAX_SCHEMA_VALUES} JSON values.")
        if self._reference_depth > MAX_REFERENCE_DEPTH:
            limit = f"their depths may add up to {MAX_REFERENCE_DEPTH}"
            raise HandrailError(f"The schema has too many references; {limit}.")
        if isinstance(node, dict | list):
            if depth > MAX_SCHEMA_DEPTH:
                raise HandrailError(
                    f"The schema is nested too deeply; the limit is {MAX_SCHEMA_DEPTH} levels."
                )
            for child in node.values() if isinstance(node, dict) else node:
                self.add(child, depth + 1)
