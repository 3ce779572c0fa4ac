"""From tokens to the pieces of text that are safe to send."""

from collections.abc import Callable, Sequence

# Some tokenizers drop the space before the first word they decode, so a little of the prompt goes first.
_CONTEXT_TOKENS = 4
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Detokeniser:
    """Decodes a short window for each token, and holds back a character until all its bytes have come."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._settled = list(prompt[-_CONTEXT_TOKENS:])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._settled, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What is being held back."""
        return self._decode(self._settled + self._pending)[len(self._decode(self._settled)) :]


class StopFilter:
    """Passes text on, except what is or may become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> str:
        text = self._held + text
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.found = min(matches)
            return text[:start]
        undecided = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if last else next(undecided, len(text))
        self._held = text[safe:]
        return text[:safe]
