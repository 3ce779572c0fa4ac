"""Sorts what a model writes into the events of its reply: reasoning first, then text and tool calls."""

from collections.abc import Mapping

from handrail.core.events import Event, Reasoning, Text
from handrail.core.requests import GenerationRequest
from handrail.inputs.generation import continued_text
from handrail.worker.runtimes.generate.replies.reasoning import (
    THINK_CLOSE,
    THINK_OPEN,
    ReasoningParser,
    Thinking,
)
from handrail.worker.runtimes.generate.replies.stops import Stops
from handrail.worker.runtimes.generate.replies.text import Detokeniser, StopFilter
from handrail.worker.runtimes.generate.replies.tool_parser import ToolCallParser
from handrail.worker.runtimes.generate.replies.tools import ToolSet


class OutputParser:
    def __init__(
        self,
        request: GenerationRequest,
        text: Detokeniser,
        echo: str,
        thinking: Thinking,
        tool_set: ToolSet | None,
        stops: Stops,
        special_ids: Mapping[str, int],
    ) -> None:
        self.text = text
        self.echo = echo
        self._separates = request.separate_reasoning
        has_thought = bool(continued_text(request).replace(THINK_OPEN, "", 1).strip())
        self._thinking = ReasoningParser(thinking, verbatim=not self._separates, has_thought=has_thought)
        self._stops = StopFilter(stops.strings)
        self._stops_after_thinking = self._separates and THINK_CLOSE in stops.strings
        self._visible, self._end_markers = stops.visible, dict(stops.stand_ins)
        if self._stops_after_thinking and THINK_CLOSE in special_ids:
            self._end_markers[special_ids[THINK_CLOSE]] = THINK_CLOSE
        self._calls = ToolCallParser(tool_set) if tool_set else None
        markers = [] if thinking is Thinking.OVER else [THINK_OPEN, THINK_CLOSE]
        if tool_set and tool_set.format:
            markers += [tool_set.format.opener, tool_set.format.closer, tool_set.format.prelude]
        # Special tokens have no text, but these must be seen.
        self._markers = stops.stand_ins | {special_ids[one]: one for one in markers if one in special_ids}

    @property
    def stop_string(self) -> str | None:
        """Without its special tokens."""
        return self._stops.found and self._visible(self._stops.found)

    @property
    def thinking_closer(self) -> str | None:
        """What would end the model's thinking, while it thinks."""
        return THINK_CLOSE if self._thinking.is_thinking else None

    def push(self, token: int) -> list[Event]:
        return self._sort(self.text.push(token) + self._markers.get(token, ""), last=False)

    def push_end(self, token: int) -> list[Event]:
        """The token that ends a reply adds nothing to it, but may complete a stop string."""
        return self._sort(self._end_markers[token], last=False) if token in self._end_markers else []

    def close(self) -> list[Event]:
        """Whatever was being held back. A stop string has closed it already."""
        return self._sort(self.text.rest(), last=True)

    def _sort(self, text: str, *, last: bool) -> list[Event]:
        events: list[Event] = []
        thought, answer = self._thinking.push(text, last=last)
        if thought and (thought := self._visible(thought if self._separates else self._stops.push(thought))):
            events.append(Reasoning(thought) if self._separates else Text(thought))
        if self._stops_after_thinking and self._thinking.has_closed:
            answer = THINK_CLOSE
        answer = self._visible(self._stops.push(answer, last=last)) if self.stop_string is None else ""
        last = last or self.stop_string is not None
        found = self._calls.push(answer, last=last) if self._calls else [answer]
        return events + [Text(item) if isinstance(item, str) else item for item in found if item]
