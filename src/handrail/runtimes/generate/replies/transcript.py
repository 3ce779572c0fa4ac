"""Sorts what a model writes into the events of its reply."""

from collections.abc import Sequence

from handrail.core.events import Event, Text
from handrail.runtimes.generate.replies.text import Detokeniser, StopFilter


class Transcript:
    def __init__(self, text: Detokeniser, echo: str, stops: Sequence[str]) -> None:
        self.text = text
        self.echo = echo
        self._stops = StopFilter(stops)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> list[Event]:
        return self._sort(self.text.push(token), last=False)

    def close(self) -> list[Event]:
        """Whatever was being held back."""
        return self._sort(self.text.rest(), last=True)

    def _sort(self, text: str, *, last: bool) -> list[Event]:
        text = self._stops.push(text, last=last)
        return [Text(text)] if text else []
