"""From tokens to the pieces of text that are safe to send."""

import codecs
from collections.abc import Sequence
from itertools import islice

from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

_CHARACTER_BYTES = 4


class Detokeniser:
    """Holds back a character until all its bytes have come. Special tokens add nothing.

    `verbatim` keeps a first space that the tokenizer or `drops_space` would drop: a grammar counts it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        context: Sequence[int] = (),
        *,
        drops_space: bool = False,
        verbatim: bool = False,
    ) -> None:
        self._vocabulary = vocabulary
        self._verbatim = verbatim
        self._drops_space = False
        self._previous: int | None = None
        self._held = b""
        ordinary = (token for token in reversed(context) if token not in vocabulary.special)
        for token in reversed(list(islice(ordinary, _CHARACTER_BYTES))):
            self.push(token)
        self._drops_space = drops_space

    def push(self, token: int) -> str:
        text, self._held = self._read(token)
        if token not in self._vocabulary.special and self._vocabulary.utf8(token):
            self._previous = token
        self._drops_space = False
        return text

    def peek(self, token: int) -> str:
        """What `push` would return."""
        return self._read(token)[0]

    def rest(self) -> str:
        """What is being held back, as a replacement character."""
        return self._held.decode(errors="replace")

    def _read(self, token: int) -> tuple[str, bytes]:
        if token in self._vocabulary.special:
            return "", self._held
        if self._verbatim:
            data = self._held + self._vocabulary.utf8(token)
        else:
            data = self._held + self._vocabulary.utf8_after(self._previous, token)
            data = data.removeprefix(b" ") if self._drops_space else data
        text, used = codecs.utf_8_decode(data, "replace", False)
        return text, data[used:]


class StopFilter:
    """Passes text on, except what is or may become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(matches)
            return text[:start]
        safe = len(text) if last else min(undecided_from(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def undecided_from(text: str, marker: str) -> int:
    """Where the longest end of `text` starts that more text could turn into `marker`."""
    starts = range(max(len(text) - len(marker), 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
