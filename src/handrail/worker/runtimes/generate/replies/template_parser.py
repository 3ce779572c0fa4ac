"""Sorts a reply with transformers' parser, by a response template: the checkpoint's, or its family's."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from handrail.core.events import Event, Reasoning, Text
from handrail.core.requests import ToolCall
from handrail.worker.runtimes.generate.replies.call_preview import CallPreview
from handrail.worker.runtimes.generate.replies.formats import ToolFormat
from handrail.worker.runtimes.generate.replies.stops import Stops
from handrail.worker.runtimes.generate.replies.text import Detokeniser, StopFilter
from handrail.worker.runtimes.generate.replies.tool_parser import make_call
from handrail.worker.runtimes.generate.replies.tools import ToolSet
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers.utils.chat_parsing import ResponseParser
    from transformers.utils.chat_parsing.response_templates import ResponseTemplate

CALLS, _ANSWER, _THOUGHTS = "tool_calls", "content", ("reasoning_content", "thinking", "reasoning")
_MALFORMED = (ValueError, KeyError, TypeError, RecursionError)
_SHOWS_ITS_END = ("json", "python-call-list")  # other kinds of content still parse when they are cut short


def load_own_template(tokenizer: Any) -> "ResponseTemplate | None":
    if (spec := getattr(tokenizer, "response_template", None)) is None:
        return None
    try:
        return _load(spec)
    except _MALFORMED as error:
        logging.getLogger("handrail").warning("The tokenizer's response_template is not used: %s", error)
        return None


@cache
def load_family_template(form: ToolFormat) -> "ResponseTemplate":
    return _load(form.response_template)


def _load(spec: Any) -> "ResponseTemplate":
    from transformers.utils.chat_parsing.response_templates import load_response_template

    template = load_response_template(spec)
    for field in template.fields.values():
        field.optional = True  # a reply may be cut short anywhere
    return template


class TemplateParser:
    """As `OutputParser`. What begins no call is passed on as text, and stop strings see only the answer."""

    def __init__(
        self,
        template: "ResponseTemplate",
        prompt: str,
        text: Detokeniser,
        echo: str,
        tool_set: ToolSet | None,
        stops: Stops,
        vocabulary: Vocabulary,
        *,
        separates: bool,
        verbatim: bool,
    ) -> None:
        """verbatim: the white space around the answer is kept, as a grammar counts it."""
        self.text, self.echo = text, echo
        self._template, self._vocabulary = template, vocabulary
        self._separates, self._verbatim = separates, verbatim
        self._schemas = {name: _with_types(one) for name, one in tool_set.schemas.items()} if tool_set else {}
        self._call_endings = tool_set.format.endings if tool_set and tool_set.format else ()
        self._preview = self._new_preview()
        self.thinking_closer: str | None = None  # empty if it is a pattern
        self._stops, self._stop_filter = stops, StopFilter(stops.strings)
        self._hidden: dict[str, str] = {}  # the special tokens so far, and what stands for each in text
        self._ending = ""  # the token that ended the reply
        # The parser keeps the markers to itself, so they are looked up again in all that was written.
        self._written, self._read_to = "", 0
        self._call_start: int | None = None
        self._space: str | None = None  # what the open region has written since its last word, if it has one
        self._gap = ""  # the same, of the answer that a call has interrupted
        self._start(prompt if template.start_anchor_re.search(prompt) else "")

    @property
    def stop_string(self) -> str | None:
        return self._stop_filter.found and self._stops.visible(self._stop_filter.found)

    def push(self, token: int) -> list[Event]:
        return self._feed(self.text.push(token) + self._spell_special(token))

    def push_end(self, token: int) -> list[Event]:
        """It may close a region, or complete a stop string."""
        self._ending = self._spell_special(token)
        return []

    def close(self) -> list[Event]:
        closers = (field.close_re.pattern for field in self._template.fields.values() if field.close_re)
        is_marker = any(self._ending in pattern.replace("\\", "") for pattern in closers)
        events = self._feed(self.text.rest() + (self._ending if is_marker else "")) + self._feed(None)
        return events + self._answer(self._hidden.get(self._ending, ""), last=True)

    def _start(self, prompt: str) -> None:
        try:
            self._parser = self._new_parser(prompt)
        except _MALFORMED:  # a call in the message that is continued
            self._parser = self._new_parser("")
        for event in self._parser.initial_events:
            self._follow_thinking(event)
            if event["type"] != "region_chunk" or event["text"].strip():
                self._space = "" if event["type"] == "region_chunk" else None

    def _new_parser(self, prompt: str) -> "ResponseParser":
        from transformers.utils.chat_parsing import ResponseParser

        tools: list[Any] = [{"name": name, "parameters": one} for name, one in self._schemas.items()]
        return ResponseParser(self._template, prompt, tools=tools)

    def _new_preview(self) -> CallPreview:
        return CallPreview(self._parse_region, self._call_endings, self._schemas)

    def _parse_region(self, text: str) -> list[ToolCall]:
        parser = self._new_parser("")
        try:
            parser.feed(text)
            return self._make_calls(parser.finalize()[0].get(CALLS))
        except _MALFORMED:
            return []

    def _make_calls(self, value: Any) -> list[ToolCall]:
        """None unless all are valid."""
        if isinstance(value, list) and value:
            found = list(map(self._make_calls, value))
            return [call for calls in found for call in calls] if all(found) else []
        try:
            return [make_call(value.get("function", value), self._schemas)]
        except (*_MALFORMED, AttributeError):
            return []

    def _follow_thinking(self, event: Mapping[str, Any]) -> None:
        is_open = event["field"] in _THOUGHTS and event["type"] != "region_close"
        closers = self._template.fields[event["field"]].close_literals
        self.thinking_closer = (closers[0] if closers else "") if is_open else None

    def _spell_special(self, token: int) -> str:
        if token not in self._vocabulary.special:
            return ""
        spelling = self._vocabulary.spell([token])
        self._hidden[spelling] = self._stops.stand_ins.get(token, "")
        return spelling

    def _feed(self, text: str | None) -> list[Event]:
        """None: the reply is over."""
        self._written += text or ""
        try:
            found = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except _MALFORMED:
            self._start("")
            return self._abandon_call(len(self._written))
        events = [event for one in found if self.stop_string is None for event in self._sort(one)]
        if self._call_start is not None and self.stop_string is None:
            events += self._after_answer(self._preview.look(self._written[self._call_start : self._read_to]))
        return events

    def _sort(self, event: Mapping[str, Any]) -> list[Event]:
        field = self._template.fields[event["field"]]
        self._follow_thinking(event)
        if event["type"] == "region_chunk":
            if (start := self._written.find(event["text"], self._read_to)) >= 0:
                self._read_to = start + len(event["text"])
            return self._tell(field, event["text"])
        if field.open_re is None:  # the answer, wherever no other region is open
            if event["type"] == "region_close":
                self._gap, self._space = self._space or "", None
            return []
        self._space = None
        marker = field.open_re if event["type"] == "region_open" else field.close_re
        found = marker.search(self._written, self._read_to) if marker else None
        start, self._read_to = found.span() if found else (self._read_to, self._read_to)
        if event["type"] == "region_open":
            self._call_start = start if field.name == CALLS else None
        elif field.name == CALLS:
            return self._read_calls(event["value"], is_whole=bool(found) or field.content in _SHOWS_ITS_END)
        elif found and found[0].strip() in self._stops.strings:
            return self._answer(found[0].strip())
        return []

    def _tell(self, field: Any, text: str) -> list[Event]:
        if field.name != _ANSWER and field.name not in _THOUGHTS:
            return []
        for spelling, stand_in in self._hidden.items():
            text = text.replace(spelling, stand_in)
        if field.content_args.get("strip", True) and not (self._verbatim and field.name == _ANSWER):
            whole = text.lstrip() if self._space is None else self._space + text
            text = whole.rstrip()
            self._space = whole[len(text) :] if whole else self._space
        if field.name == _ANSWER or not self._separates:
            return self._answer(text)
        return [Reasoning(thought)] if (thought := self._stops.visible(text)) else []

    def _read_calls(self, value: Any, *, is_whole: bool) -> list[Event]:
        if not (is_whole and (calls := self._make_calls(value))):
            return self._abandon_call(self._read_to)
        events = self._after_answer(self._preview.advance(calls))
        self._call_start, self._gap, self._preview = None, "", self._new_preview()
        return events

    def _abandon_call(self, end: int) -> list[Event]:
        """One that has begun to stream stays unfinished. Any other is given back as text."""
        start = self._read_to if self._call_start is None else self._call_start
        text = self._written[start:end].removesuffix(self._ending)
        events = (
            self._preview.look(text, last=True) if self._preview.has_begun else self._answer(self._gap + text)
        )
        self._read_to, self._call_start, self._space, self._gap = end, None, "", ""
        self._preview = self._new_preview()
        return events

    def _after_answer(self, calls: list[Event]) -> list[Event]:
        return calls and [*self._answer("", last=True), *calls]

    def _answer(self, text: str, *, last: bool = False) -> list[Event]:
        if self.stop_string is not None:
            return []
        text = self._stops.visible(self._stop_filter.push(text, last=last))
        return [Text(text)] if text else []


def _with_types(schema: dict[str, Any]) -> dict[str, Any]:
    """The parser gives an argument that was written as bare text its schema's type, but follows no $ref."""

    def follow(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        section, _, name = str(node.get("$ref")).removeprefix("#/").partition("/")
        if isinstance(known := schema.get(section), dict) and name in known:
            return known[name]
        return node | {
            key: [*map(follow, node[key])] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)
        }

    properties = schema.get("properties")
    return (
        {"properties": {name: follow(one) for name, one in properties.items()}}
        if isinstance(properties, dict)
        else {}
    )
