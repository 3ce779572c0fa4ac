"""Tells a model's thinking, which can only open its reply, from its answer."""

from dataclasses import dataclass
from enum import Enum, auto

from handrail.worker.runtimes.generate.replies.text import undecided_from

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
THINK_GAP = "\n\n"  # between the thinking and the answer


@dataclass(frozen=True, slots=True)
class ThinkingMarkers:
    open: str
    close: str
    gap: str = ""  # after the thinking
    answer_head: str = ""  # before an answer, whether or not the model has thought


THINK_TAGS = ThinkingMarkers(THINK_OPEN, THINK_CLOSE, THINK_GAP)


class Thinking(Enum):
    POSSIBLE = auto()
    BEGUN = auto()
    OVER = auto()

    @classmethod
    def after(cls, prompt: str, markers: ThinkingMarkers = THINK_TAGS) -> "Thinking":
        """A template may open the block for the model, or write an empty one to keep it from thinking."""
        prompt = prompt.rstrip()
        if prompt.endswith(markers.open.rstrip()):
            return cls.BEGUN
        return cls.OVER if prompt.endswith(markers.close) else cls.POSSIBLE

    @classmethod
    def within(cls, start: str) -> "Thinking":
        """For a reply that continues a message, of which `start` is the text so far."""
        return cls.BEGUN if start.lstrip().startswith(THINK_OPEN) and THINK_CLOSE not in start else cls.OVER


class ReasoningParser:
    """Unless `verbatim`, the markers and the line breaks around the thinking are left out."""

    def __init__(self, state: Thinking, *, verbatim: bool, has_thought: bool = False) -> None:
        self.has_closed = False
        self._state = state
        self._verbatim = verbatim
        self._held = ""
        self._has_thought = has_thought
        self._gap = 0  # line breaks that may still be part of the gap

    @property
    def is_thinking(self) -> bool:
        return self._state is Thinking.BEGUN

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The thinking and the answer that are now certain."""
        text, self._held, thought = self._held + text, "", ""
        if self._state is Thinking.POSSIBLE:
            thought, text = self._open(text, last)
        if self._state is Thinking.BEGUN:
            more, text = self._think(text, last)
            thought += more
        while self._gap and text:
            self._gap, gap = (self._gap - 1, "\n") if text[0] == "\n" else (0, "")
            thought, text = thought + self._markup(gap), text[len(gap) :]
        return thought, text

    def _open(self, text: str, last: bool) -> tuple[str, str]:
        if text.lstrip().startswith(THINK_OPEN):
            self._state = Thinking.BEGUN
            space, marker, text = text.partition(THINK_OPEN)
            return self._markup(space + marker), text
        if THINK_OPEN.startswith(text.lstrip()) and not last:
            self._held = text
            return "", ""
        self._state = Thinking.OVER
        return "", text

    def _think(self, text: str, last: bool) -> tuple[str, str]:
        if not (self._verbatim or self._has_thought):
            text = text.lstrip("\n")
        thought, marker, answer = text.partition(THINK_CLOSE)
        if marker:
            self._state, self._gap, self.has_closed = Thinking.OVER, len(THINK_GAP), True
            return (thought + marker if self._verbatim else thought.rstrip("\n")), answer
        if not last:
            thought = text[: undecided_from(text, THINK_CLOSE)].rstrip("\n")
            self._held = text[len(thought) :]
        self._has_thought |= bool(thought)
        return thought, ""

    def _markup(self, text: str) -> str:
        return text if self._verbatim else ""
