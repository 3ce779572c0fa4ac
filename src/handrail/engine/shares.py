"""Who goes first, and who gives way. Everything is shared among API keys, and then among a key's requests."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar

from handrail.core.owner import Owner, OwnerQueue
from handrail.engine.sequence import Sequence


class _Owned(Protocol):
    @property
    def owner(self) -> Owner: ...


_Name = TypeVar("_Name", bound=Hashable)
_Work = TypeVar("_Work", bound=_Owned)


class Holdings:
    """How much of the slots, or of the blocks, each key and each request holds, beside what it is due."""

    def __init__(self, total: int, amounts: dict[Sequence, int], line: OwnerQueue[Sequence]) -> None:
        """`amounts` is in order of admission. `line` has the waiting sequences too."""
        self._amounts, self._line = amounts, line
        self.key_share = max(total / line.key_count, 1)
        self.by_key, self.by_request = _add_up(amounts)

    def is_due_to_key(self, owner: Owner, amount: int) -> bool:
        return self._line.key_count > 1 and self.by_key[owner.key] + amount <= self.key_share

    def is_due_to_request(self, owner: Owner, amount: int) -> bool:
        return self.by_request[owner] + amount <= self._request_share(owner)

    def heaviest(self, may_yield: Callable[[Owner, int, int], bool] = lambda *_: True) -> Iterator[Sequence]:
        """The youngest of the heaviest request of the heaviest key, again and again, as if each had left.

        `may_yield` is given what the owner's key and request still hold. The line's first never yields.
        """
        by_key, by_request, first = self.by_key.copy(), self.by_request.copy(), self._line.first()[0]
        left = [one for one in reversed(self._amounts) if one is not first]

        def weigh(one: Sequence) -> tuple[int, int]:
            return by_key[one.owner.key], by_request[one.owner]

        while left := [one for one in left if may_yield(one.owner, *weigh(one))]:
            left.remove(sequence := max(left, key=weigh))
            by_key[sequence.owner.key] -= self._amounts[sequence]
            by_request[sequence.owner] -= self._amounts[sequence]
            yield sequence

    def owing(self, claimant: Owner, amount: int) -> Iterator[Sequence]:
        """Those that must give way to it, as it is within its share and they are beyond theirs."""
        is_due_to_key = self.is_due_to_key(claimant, amount)
        is_due_to_request = self.is_due_to_request(claimant, amount)

        def is_beyond(owner: Owner, by_key: int, by_request: int) -> bool:
            if owner.key != claimant.key:
                return is_due_to_key and by_key > self.key_share
            return is_due_to_request and by_request > self._request_share(claimant)

        return self.heaviest(is_beyond) if is_due_to_key or is_due_to_request else iter(())

    def _request_share(self, owner: Owner) -> float:
        return max(self.key_share / self._line.count_requests(owner.key), 1)


class ReadingTurns(Generic[_Work]):
    """Keys take turns at having a step's prompt tokens and tiles, and the others get what is left.

    Within a key the request with least to read goes first, and then the oldest. So a short one passes any
    number of long ones, none starves, and long ones end one after another rather than all at the last.
    """

    def __init__(self, count_unread: Callable[[_Work], int]) -> None:
        self._count_unread = count_unread
        self._turn = 0
        self._last_turns: dict[str | None, int] = {}
        self._passed_over: set[str | None] = set()  # the keys whose last turn was not their oldest request's

    def count_left(self, request: list[_Work]) -> int:
        return sum(map(self._count_unread, request))

    def take(self, sequences: list[_Work]) -> Iterator[list[_Work]]:
        """Each request's sequences. They are given in order of admission."""
        keys = _group(sequences, lambda one: one.owner.key)
        for place, key in enumerate(sorted(keys, key=lambda key: self._last_turns.get(key, 0))):
            requests = list(_group(keys[key], lambda one: one.owner).values())
            oldest = requests[0]
            if key not in self._passed_over:
                requests.sort(key=self.count_left)
            if place == 0:
                self._last_turns[key] = self._turn = self._turn + 1
                (self._passed_over.discard if requests[0] is oldest else self._passed_over.add)(key)
            yield from requests


def choose_streams(streams: list[Sequence], prompts: list[Sequence], most: int) -> list[Sequence]:
    """Equally many for each key, and within it for each request. Those that have waited longest go first.

    Each gets as many as the lightest has, even beyond `most`, since a smaller step would help nobody.
    """
    owners = [one.owner for one in (*streams, *prompts)]
    keys = [owner.key for owner in owners]
    parties: list[Owner] | list[str | None] = keys if len(set(keys)) > 1 else owners
    most = max(most, len(set(parties[: len(streams)])) * min(Counter(parties).values()))
    if most >= len(streams):
        return streams
    by_wait = sorted(streams, key=lambda one: one.last_step)
    return _interleave(
        _interleave(_group(own, lambda one: one.owner).values())
        for own in _group(by_wait, lambda one: one.owner.key).values()
    )[:most]


def _interleave(groups: Iterable[list[Sequence]]) -> list[Sequence]:
    ranked = [(rank, one) for group in groups for rank, one in enumerate(group)]
    return [one for _, one in sorted(ranked, key=lambda pair: (pair[0], pair[1].last_step))]


def _group(sequences: list[_Work], name: Callable[[_Work], _Name]) -> dict[_Name, list[_Work]]:
    groups: dict[_Name, list[_Work]] = {}
    for sequence in sequences:
        groups.setdefault(name(sequence), []).append(sequence)
    return groups


def _add_up(amounts: dict[Sequence, int]) -> tuple[Counter[str | None], Counter[Owner]]:
    by_key, by_request = Counter[str | None](), Counter[Owner]()
    for sequence, amount in amounts.items():
        by_key[sequence.owner.key] += amount
        by_request[sequence.owner] += amount
    return by_key, by_request
