"""What --max-queue counts: a model's open requests, by API key."""

from collections import defaultdict

from handrail.core.errors import ErrorCode, HandrailError


class QueueShares:
    """A full queue still takes a key's requests up to its share, so no key can fill it against the others."""

    def __init__(self) -> None:
        self.total = 0
        self._by_key = defaultdict[str | None, int](int)  # by `Caller.scope`

    def has_room(self, key: str | None, limit: int) -> bool:
        if self.total < limit:
            return True
        held, key_count = self._by_key[key], sum(map(bool, self._by_key.values()))
        return (held + 1) * (key_count + (not held)) <= limit

    def add(self, key: str | None) -> None:
        self.total += 1
        self._by_key[key] += 1

    def remove(self, key: str | None) -> None:
        self.total -= 1
        self._by_key[key] -= 1


def full_queue_error(model_name: str, max_waiting: int, *, is_loading: bool = False) -> HandrailError:
    queue = f"The queue of '{model_name}'{', which is still loading,' if is_loading else ''}"
    return HandrailError(
        f"{queue} is full; the limit is {max_waiting:,} (--max-queue).", ErrorCode.OVERLOADED
    )
