"""Sorts what a model writes into the events of its reply: reasoning first, then text and tool calls."""

from collections.abc import Mapping

from handrail.core.events import Event, Reasoning, Text
from handrail.core.requests import GenerationRequest
from handrail.runtimes.generate.replies.calls import CallFinder
from handrail.runtimes.generate.replies.reasoning import THINK_CLOSE, THINK_OPEN, Thinking, ThinkingSplitter
from handrail.runtimes.generate.replies.text import Detokeniser, StopFilter
from handrail.runtimes.generate.replies.tools import Toolbox


class Transcript:
    def __init__(
        self,
        request: GenerationRequest,
        text: Detokeniser,
        echo: str,
        thinking: Thinking,
        toolbox: Toolbox | None,
        special_ids: Mapping[str, int],
    ) -> None:
        self.text = text
        self.echo = echo
        self._separates = request.separate_reasoning
        self._thinking = ThinkingSplitter(thinking, verbatim=not request.separate_reasoning)
        self._stops = StopFilter(request.stop)
        self._calls = CallFinder(toolbox) if toolbox else None
        markers = [] if thinking is Thinking.OVER else [THINK_OPEN, THINK_CLOSE]
        if toolbox:
            markers += [toolbox.format.opener, toolbox.format.closer, toolbox.format.prelude]
        # Special tokens have no text, but these must be seen.
        self._markers = {special_ids[marker]: marker for marker in markers if marker in special_ids}

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> list[Event]:
        return self._sort(self.text.push(token) + self._markers.get(token, ""), last=False)

    def close(self) -> list[Event]:
        """Whatever was being held back. A stop string has closed the transcript already."""
        return self._sort(self.text.rest(), last=True)

    def _sort(self, text: str, *, last: bool) -> list[Event]:
        events: list[Event] = []
        thought, answer = self._thinking.push(text, last=last)
        if thought and self._separates:
            events.append(Reasoning(thought))
        elif thought and (thought := self._stops.push(thought)):
            events.append(Text(thought))
        answer = self._stops.push(answer, last=last) if self.stop_string is None else ""
        last = last or self.stop_string is not None
        found = self._calls.push(answer, last=last) if self._calls else [answer]
        return events + [Text(item) if isinstance(item, str) else item for item in found if item]
