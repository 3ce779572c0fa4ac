"""What the scheduler knows of one prompt and its reply."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Protocol

from handrail.core.owner import Owner
from handrail.engine.blocks import BLOCK_TOKENS


class Encodable(Protocol):
    @property
    def digest(self) -> bytes: ...

    @property
    def tiles_left(self) -> int: ...


@dataclass(frozen=True, slots=True)
class PlaceholderRange:
    """An image or a video, and the stretch of the prompt in which its placeholders lie."""

    visual: Encodable
    start: int
    end: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]
    placeholders: tuple[PlaceholderRange, ...] = ()
    scope: bytes = b""  # only sequences with equal scopes share blocks
    may_skip: bool = True  # False: every token is computed, even if its block is cached
    owner: Owner = field(default_factory=Owner)
    unsplit: tuple[range, ...] = ()  # no span may end inside one, as its tokens attend to its later ones
    computed: int = 0  # tokens whose keys and values are in the cache
    skipped: int = 0  # those of them that were found there
    last_step: int = 0  # in which it arrived, or was chosen while other streams sat out
    blocks: list[int] = field(default_factory=list)
    # Guesses at the tokens after `computed`. Their keys and values are in its blocks too.
    drafts: deque[int] = field(default_factory=deque)
    pending: int | None = None  # its last token is a stand-in for this one of those that a GPU is drawing
    short_tokens: int | None = None  # once it has more, nothing that was computed for it holds
    # For a recurrent model only.
    state: list[int] = field(default_factory=list)  # its one slot, once it has computed or skipped a token
    fork: int = 0  # where its tokens leave those of the cached blocks
    passing_key: bytes | None = None  # of a state that stays saved only until it saves the next
    _keys: list[bytes] = field(default_factory=list)

    @property
    def awaited(self) -> PlaceholderRange | None:
        """The first visual that is not yet encoded."""
        return next((one for one in self.placeholders if one.visual.tiles_left), None)

    @property
    def tiles_left(self) -> int:
        return sum(one.visual.tiles_left for one in self.placeholders)

    @property
    def computable(self) -> int:
        awaited = self.awaited
        return len(self.tokens) if awaited is None else max(awaited.start, self.computed)

    @property
    def is_outgrown(self) -> bool:
        return self.short_tokens is not None and len(self.tokens) > self.short_tokens

    def fit_span(self, most: int) -> int:
        """The length of its next span. An unsplit stretch waits, or exceeds `most` if it is next."""
        end = min(self.computable, self.computed + most)
        for run in self.unsplit:
            if run.start < end < run.stop:
                is_next = run.start <= self.computed < end and run.stop <= self.computable
                end = run.stop if is_next else max(run.start, self.computed)
        return end - self.computed

    def become_long(self) -> None:
        """It then shares blocks only with other long sequences."""
        self.scope, self.short_tokens = sha256(self.scope).digest() + b"long", None
        self._keys.clear()

    def key(self, index: int) -> bytes:
        """Stands for all that a full block's contents depend on: the scope, and the prompt up to its end."""
        while len(self._keys) <= index:
            start = len(self._keys) * BLOCK_TOKENS
            digest = sha256(self._keys[-1] if self._keys else sha256(self.scope).digest())
            digest.update(array("q", self.tokens[start : start + BLOCK_TOKENS]))
            for placeholder in self.placeholders:
                if start <= placeholder.start < start + BLOCK_TOKENS:
                    digest.update(placeholder.visual.digest)
            self._keys.append(digest.digest())
        return self._keys[index]
