"""Whose work something is. What is scarce is shared among API keys first, and then among a key's requests."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

from handrail.core.access import NO_KEY_SCOPE

_T = TypeVar("_T")


class Owner(NamedTuple):
    key: str | None = NO_KEY_SCOPE  # a `Caller.scope`
    request: Hashable = None  # the same for all the prompts and choices of a client's request


class OwnerQueue(Generic[_T]):
    """Keys, each key's requests, and each request's items stand in order of arrival, until `rotate`."""

    def __init__(self) -> None:
        self._keys: dict[str | None, dict[Owner, list[_T]]] = {}

    @property
    def key_count(self) -> int:
        return len(self._keys)

    def count_requests(self, key: str | None) -> int:
        return len(self._keys[key])

    def add(self, owner: Owner, item: _T) -> None:
        self._keys.setdefault(owner.key, {}).setdefault(owner, []).append(item)

    def remove(self, owner: Owner, item: _T) -> None:
        requests = self._keys[owner.key]
        requests[owner].remove(item)
        if not requests[owner]:
            del requests[owner]
        if not requests:
            del self._keys[owner.key]

    def rotate(self, owner: Owner) -> None:
        """It has had its turn: the request goes behind its key's others, and the key behind the others."""
        if requests := self._keys.pop(owner.key, None):
            self._keys[owner.key] = requests
            if items := requests.pop(owner, None):
                requests[owner] = items

    def first(self) -> list[_T]:
        """The items of the request whose turn it is."""
        return next((items for requests in self._keys.values() for items in requests.values()), [])

    def by_need(self, holders: Collection[Owner], most: int | None = None) -> Iterator[list[_T]]:
        """Each request's items, from the key and then the request that is least often among `holders`.

        `most` bounds the requests of one key.
        """
        by_key, by_request = Counter(owner.key for owner in holders), Counter(holders)
        for key in sorted(self._keys, key=by_key.__getitem__):
            requests = self._keys[key]
            lacking = (owner for owner in requests if owner not in by_request)
            holding = sorted((owner for owner in by_request if owner in requests), key=by_request.__getitem__)
            yield from map(requests.__getitem__, islice(chain(lacking, holding), most))
