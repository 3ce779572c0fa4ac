"""Counts the tokens of a model's thinking, and ends it for the model once its budget is spent."""

from collections import deque
from typing import Any

import numpy as np

from handrail.core.errors import ErrorCode, HandrailError
from handrail.engine.sampling import TokenMask


class ReasoningBudget:
    def __init__(self, most_tokens: int | None, tokenizer: Any) -> None:
        self.spent_tokens = 0
        self._most_tokens = most_tokens
        self._tokenizer = tokenizer
        self._closing: deque[int] = deque()

    @property
    def allowed(self) -> TokenMask | None:
        """Only the next token of the closing marker, while that is being written."""
        if not self._closing:
            return None
        is_next = np.arange(len(self._tokenizer)) == self._closing[0]
        return np.packbits(is_next, bitorder="little")

    def spend(self, closer: str | None, *, may_close: bool) -> None:
        """For each token that opens, continues or ends the thinking. `closer` is None after the last."""
        self.spent_tokens += 1
        if self._closing:
            self._closing.popleft()
        elif closer is not None and may_close and self.spent_tokens >= (self._most_tokens or np.inf):
            if not closer:
                message = "The budget for thinking is spent, but this model has no fixed marker that ends it."
                raise HandrailError(message, ErrorCode.UNSUPPORTED)
            self._closing += self._tokenizer.encode(closer, add_special_tokens=False)
        if closer is None:
            self._closing.clear()
