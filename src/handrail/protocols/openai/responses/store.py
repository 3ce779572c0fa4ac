"""The responses that later requests may name. They are in memory, and a key finds only its own."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from handrail.core.access import Caller, salt_for
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Media, Message

MAX_STORED_BYTES = 128 * 2**20
_OBJECT_BYTES = 256  # more than a message, part or call takes besides its strings


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """It has the whole conversation, so it outlives the responses that it followed."""

    model_name: str  # the checkpoint's, which is what a key's rights name
    conversation: tuple[Message, ...]  # before the output, and with no instructions
    output: dict[str, Message]  # by the item's id
    document: bytes

    def count_bytes(self) -> int:
        """What two responses share counts for each."""
        messages = [*self.conversation, *self.output.values()]
        return 4 * _OBJECT_BYTES + len(self.document) + sum(map(_message_bytes, messages))


class ResponseStore:
    """When it is full, the key that holds most loses what it used longest ago.

    So a key that stays within an equal share loses nothing to the others.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._by_scope: dict[str, OrderedDict[str, tuple[StoredResponse, int]]] = {}
        self._bytes_by_scope: Counter[str] = Counter()

    def keep(self, caller: Caller, response_id: str, response: StoredResponse) -> bool:
        """False if there is no room for it. Nothing has then been given up."""
        scope, size, held = salt_for(caller.scope), response.count_bytes(), self._bytes_by_scope
        # The others give way only while they hold more than this key.
        if size + sum(min(size, other) for one, other in held.items() if one != scope) > self._max_bytes:
            return False
        self._by_scope.setdefault(scope, OrderedDict())[response_id] = response, size
        held[scope] += size
        while held.total() > self._max_bytes:
            largest = max(held, key=lambda one: (held[one], one != scope))
            self._remove(largest, next(iter(self._by_scope[largest])))
        return True

    def find(self, caller: Caller, response_id: str) -> StoredResponse:
        own = self._by_scope.get(salt_for(caller.scope))
        if not own or response_id not in own or not caller.may_use(own[response_id][0].model_name):
            raise HandrailError(
                f"No response with the id '{response_id[:256]}' is stored. The store forgets the oldest when "
                "it is full, and all at a restart; send the whole conversation as 'input'.",
                ErrorCode.NOT_FOUND,
            )
        own.move_to_end(response_id)
        return own[response_id][0]

    def delete(self, caller: Caller, response_id: str) -> None:
        self.find(caller, response_id)
        self._remove(salt_for(caller.scope), response_id)

    def _remove(self, scope: str, response_id: str) -> None:
        self._bytes_by_scope[scope] -= self._by_scope[scope].pop(response_id)[1]
        if not self._by_scope[scope]:
            del self._by_scope[scope], self._bytes_by_scope[scope]


def _message_bytes(message: Message) -> int:
    size = _object_bytes((message.name, message.reasoning, message.tool_call_id))
    for part in message.parts:
        size += _object_bytes([part.url]) + len(part.data) if isinstance(part, Media) else sys.getsizeof(part)
    return size + sum(_object_bytes((one.id, one.name, one.arguments_json)) for one in message.tool_calls)


def _object_bytes(strings: Iterable[str]) -> int:
    return _OBJECT_BYTES + sum(map(sys.getsizeof, strings))
