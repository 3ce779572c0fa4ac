"""Makes a chat of the items or blocks that agents' protocols send, each of which is a part of a turn."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Message

_GAP = "\n\n"


def join_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """Many templates take one system message, and no role but a tool's twice in a row."""
    turns: list[Message] = []
    for role, run in groupby(pieces, lambda piece: piece.role):
        alike = list(run)
        turns += alike if role == "tool" else [_join(role, alike)]
    return tuple(turns)


def join_texts(parts: Iterable[str | Media]) -> tuple[str | Media, ...]:
    """A template would put nothing between two texts."""
    joined: list[str | Media] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        alike = list(run)
        joined += [_GAP.join(map(str, alike))] if is_text else alike
    return tuple(joined)


def check_results(chat: Sequence[Message]) -> None:
    """A result with no call means that the client counts on a history that it has not sent."""
    calls: set[str] = set()
    for message in chat:
        calls.update(call.id for call in message.tool_calls)
        if message.role == "tool" and message.tool_call_id not in calls:
            raise HandrailError(f"No earlier call has the id '{message.tool_call_id[:256]}' of this result.")


def _join(role: str, pieces: Sequence[Message]) -> Message:
    return Message(
        role,
        join_texts(part for piece in pieces for part in piece.parts),
        reasoning=_GAP.join(piece.reasoning for piece in pieces if piece.reasoning),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
