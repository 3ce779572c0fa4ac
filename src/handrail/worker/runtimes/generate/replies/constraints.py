"""Holds a reply to its grammar, by forbidding every token that would leave it."""

import re
import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Grammar
from handrail.engine.sampling import TokenMask
from handrail.worker.runtimes.generate.replies.grammars import GrammarWriter
from handrail.worker.runtimes.generate.replies.reasoning import Thinking, ThinkingMarkers
from handrail.worker.runtimes.generate.replies.tools import ToolSet
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

_MOST_ERROR_CHARACTERS = 300
# llguidance quotes lines of the grammar that we wrote, and positions in it, which mean nothing to a client.
_ERROR_NOISE = re.compile(r"^at \d+\(\d+\): |\n *\d+ \| .*|\n<non-verbose/>.*|\n *\^+(?=\n)", re.DOTALL)


class Constraint:
    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int], stop_tokens: list[int]) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._end_tokens = end_tokens
        self.allowed = self._find_allowed()

    def push(self, token: int) -> bool:
        """True once nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        if not self._matcher.is_stopped():
            self.allowed = self._find_allowed()
        return self._matcher.is_stopped()

    def _find_allowed(self) -> TokenMask:
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        if self._matcher.is_accepting():
            for token in (
                *self._end_tokens,
                *self._stop_tokens,
            ):  # a stop may be how this model ends its turn
                bits[token // 8] |= 1 << token % 8
        else:
            for token in self._end_tokens:  # one may be ordinary text too, which llguidance would allow here
                bits[token // 8] &= ~(1 << token % 8)
        return np.frombuffer(bits, np.uint8)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(_ERROR_NOISE.sub("", self._matcher.get_error()).split()).rstrip(".")
            if cause.startswith("NoExtension"):
                cause = "no text can satisfy it"
            elif len(cause) > _MOST_ERROR_CHARACTERS:
                cause = f"{cause[: _MOST_ERROR_CHARACTERS // 2]} ... {cause[-_MOST_ERROR_CHARACTERS // 2 :]}"
            raise HandrailError(f"The grammar or schema cannot be used: {cause}.")


class Constraints:
    """Any thread may use it. Indexing the vocabulary takes up to seconds, so the first grammar does it."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = frozenset(token for token in end_tokens if token < vocabulary.size)
        self._index: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(
        self,
        grammar: Grammar | None,
        tool_set: ToolSet | None,
        thinking: Thinking,
        markers: ThinkingMarkers,
        stop_tokens: frozenset[int],
    ) -> Constraint:
        try:
            source = GrammarWriter(self._special_id, markers).write(grammar, tool_set, thinking)
        except UnicodeError as error:
            raise HandrailError("The grammar is not valid Unicode.") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
        known = [token for token in stop_tokens if token < self._vocabulary.size]
        return Constraint(matcher, self._end_tokens, known)

    def _special_id(self, marker: str) -> int | None:
        token = self._vocabulary.added.get(marker)
        return token if token is not None and self._indexed().is_special_token(token) else None

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._index is None:
                try:
                    self._index = from_tokenizer(self._tokenizer, eos_token=sorted(self._end_tokens) or None)
                except ValueError as error:
                    message = "Grammars need a byte-level or byte-fallback tokenizer; this model has another."
                    raise HandrailError(message, ErrorCode.UNSUPPORTED) from error
            return self._index
