"""Sorts a reply with transformers' parser, by a response template: the checkpoint's, or its family's."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from handrail.core.events import Event, Reasoning, Text
from handrail.worker.runtimes.generate.replies.formats import ToolFormat
from handrail.worker.runtimes.generate.replies.stops import Stops
from handrail.worker.runtimes.generate.replies.text import Detokeniser, StopFilter
from handrail.worker.runtimes.generate.replies.tool_parser import make_call
from handrail.worker.runtimes.generate.replies.tools import ToolSet
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

if TYPE_CHECKING:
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
    """As `OutputParser`. What is no valid call is passed on as text, and stop strings see only the answer."""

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
        self._schemas = tool_set.schemas if tool_set else {}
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
        from transformers.utils.chat_parsing import ResponseParser

        tools: list[Any] = [
            {"name": name, "parameters": _with_types(one)} for name, one in self._schemas.items()
        ]
        try:
            self._parser = ResponseParser(self._template, prompt, tools=tools)
        except _MALFORMED:  # a call in the message that is continued
            self._parser = ResponseParser(self._template, "", tools=tools)
        for event in self._parser.initial_events:
            if event["type"] != "region_chunk" or event["text"].strip():
                self._space = "" if event["type"] == "region_chunk" else None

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
            return self._give_back(len(self._written))
        return [event for one in found if self.stop_string is None for event in self._sort(one)]

    def _sort(self, event: Mapping[str, Any]) -> list[Event]:
        field = self._template.fields[event["field"]]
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
        try:
            items = value if value and isinstance(value, list) else [value]
            calls = [make_call(item.get("function", item), self._schemas) for item in items]
        except (*_MALFORMED, AttributeError):
            is_whole = False
        if not is_whole:
            return self._give_back(self._read_to)
        self._call_start, self._gap = None, ""
        return [*self._answer("", last=True), *calls]

    def _give_back(self, end: int) -> list[Event]:
        start = self._read_to if self._call_start is None else self._call_start
        text = self._gap + self._written[start:end].removesuffix(self._ending)
        self._read_to, self._call_start, self._space, self._gap = end, None, "", ""
        return self._answer(text)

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
