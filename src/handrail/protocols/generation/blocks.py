"""Groups a reply's events into what clients call blocks or items: thinking, text and calls, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from handrail.core.events import Event, Finished, FinishReason, MoreArguments, Reasoning, Text
from handrail.core.requests import ToolCall


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(slots=True)
class ReplyBlock:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)

    @property
    def is_broken_call(self) -> bool:
        """Whether it was cut short, or the model wrote no valid JSON."""
        try:
            return self.kind is BlockKind.CALL and not isinstance(msgspec.json.decode(self.text), dict)
        except (msgspec.MsgspecError, RecursionError):
            return True


def extend(blocks: list[ReplyBlock], event: Event) -> ReplyBlock | None:
    """Adds what the event writes, if anything, as one piece of the last block or of a new one."""
    match event:
        case ToolCall(call_id, name, piece):
            blocks.append(ReplyBlock(BlockKind.CALL, len(blocks), call_id, name))
        case Text(piece) | Reasoning(piece):
            kind = BlockKind.TEXT if isinstance(event, Text) else BlockKind.REASONING
            if not blocks or blocks[-1].kind is not kind:
                blocks.append(ReplyBlock(kind, len(blocks)))
        case MoreArguments(piece):
            pass
        case _:
            return None
    blocks[-1].pieces.append(piece)
    return blocks[-1]


def ends_with_calls(blocks: Sequence[ReplyBlock], finished: Finished) -> bool:
    """Whether the model has stopped for its calls' results, and was not stopped."""
    if finished.reason is FinishReason.LENGTH or not any(block.kind is BlockKind.CALL for block in blocks):
        return False
    return finished.reason is FinishReason.EOS or not blocks[-1].is_broken_call
