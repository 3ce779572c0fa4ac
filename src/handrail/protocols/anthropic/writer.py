"""A message and its stream's events."""

import secrets
from collections.abc import Iterator, Sequence

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.events import Finished, FinishReason
from handrail.protocols.anthropic.body import MessageBody
from handrail.protocols.anthropic.content import sign
from handrail.protocols.anthropic.errors import describe_error
from handrail.protocols.generation.blocks import BlockKind, ReplyBlock, ends_with_calls
from handrail.protocols.http import Json

_DELTAS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.CALL: ("input_json_delta", "partial_json"),
}


class MessageEventWriter:
    def __init__(self, body: MessageBody, model_name: str) -> None:
        self._max_tokens, self._omits_thinking = body.max_tokens, body.omits_thinking
        self.document: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self.document | {"usage": usage}}

    def open(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _empty(block)}

    def add(self, block: ReplyBlock, piece: str) -> Iterator[Json]:
        if not (self._omits_thinking and block.kind is BlockKind.REASONING):
            yield _delta(block, *_DELTAS[block.kind], piece)

    def close(self, block: ReplyBlock, *, is_cut: bool) -> Iterator[Json]:
        content, text = _empty(block), block.text
        if block.kind is BlockKind.CALL:
            content["input"] = {"invalid_json": text} if block.is_broken_call else msgspec.Raw(text)
        elif block.kind is BlockKind.TEXT:
            content["text"] = text
        else:
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            content |= {"thinking": shown, "signature": sign(omitted)}
            yield _delta(block, "signature_delta", "signature", content["signature"])
        self.document["content"].append(content)
        yield {"type": "content_block_stop", "index": block.index}

    def end(self, blocks: Sequence[ReplyBlock], finished: Finished) -> Iterator[Json]:
        reason = self._stop_reason(blocks, finished)
        sequence = finished.stop_string if reason == "stop_sequence" else None
        ending, usage = {"stop_reason": reason, "stop_sequence": sequence}, _usage(finished)
        self.document |= {**ending, "usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def fail(self, error: HandrailError) -> Iterator[Json]:
        yield describe_error(error)

    def _stop_reason(self, blocks: Sequence[ReplyBlock], finished: Finished) -> str:
        if finished.reason is FinishReason.LENGTH:
            is_spent = finished.generated_tokens >= self._max_tokens
            return "max_tokens" if is_spent else "model_context_window_exceeded"
        if ends_with_calls(blocks, finished):
            return "tool_use"
        return "stop_sequence" if finished.stop_string else "end_turn"


def _empty(block: ReplyBlock) -> Json:
    if block.kind is BlockKind.CALL:
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}
    if block.kind is BlockKind.TEXT:
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _delta(block: ReplyBlock, kind: str, name: str, piece: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: piece}}


def _usage(finished: Finished) -> Json:
    """The three counts of input add up to the prompt."""
    return {
        "input_tokens": finished.prompt_tokens - finished.cached_tokens,
        "cache_read_input_tokens": finished.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finished.generated_tokens,
        "output_tokens_details": {"thinking_tokens": finished.reasoning_tokens},
    }
