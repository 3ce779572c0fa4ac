"""A response and its stream's events."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Finished, FinishReason
from handrail.core.requests import Message, ToolCall
from handrail.protocols.generation.blocks import BlockKind, ReplyBlock
from handrail.protocols.http import Json, printable, status_of
from handrail.protocols.openai.responses.body import ResponseBody

_ID_PREFIXES = {BlockKind.REASONING: "rs", BlockKind.TEXT: "msg", BlockKind.CALL: "fc"}
_CONTENT_NAMES = {
    BlockKind.REASONING: "reasoning_text",
    BlockKind.TEXT: "output_text",
    BlockKind.CALL: "function_call_arguments",
}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "user",
)

# Given the document and its items by id, it says whether they have been stored.
Keep = Callable[[Json, dict[str, Message]], bool]


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


class ResponseEventWriter:
    def __init__(self, body: ResponseBody, model_name: str, keep: Keep) -> None:
        self._token = secrets.token_hex(16)
        self._keep = keep
        self._numbers = count()
        self.document: Json = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "metadata": body.metadata or {},
            "truncation": "disabled",
            **{name: getattr(body, name) for name in _ECHOED},
        }

    def begin(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self.document)
        yield self._event("in_progress", response=self.document)

    def open(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress", None)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind is not BlockKind.CALL:
            yield self._event("content_part.added", **self._place(block), part=_part(block, ""))

    def add(self, block: ReplyBlock, piece: str) -> Iterator[Json]:
        yield self._content_event(block, "delta", delta=piece)

    def close(self, block: ReplyBlock, *, is_cut: bool) -> Iterator[Json]:
        text = block.text
        if block.kind is BlockKind.CALL:
            yield self._content_event(block, "done", name=block.name, arguments=text)
        else:
            yield self._content_event(block, "done", text=text)
            yield self._event("content_part.done", **self._place(block), part=_part(block, text))
        self.document["output"].append(item := self._item(block, _status(is_cut), text))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end(self, blocks: Sequence[ReplyBlock], finished: Finished) -> Iterator[Json]:
        is_cut, document = finished.reason is FinishReason.LENGTH, self.document
        document["status"], document["usage"] = _status(is_cut), _usage(finished)
        if is_cut:
            document["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            document["completed_at"] = int(time.time())
        if document["store"]:
            document["store"] = self._keep(document, {self._id(one): _message(one) for one in blocks})
        yield self._event(document["status"], response=document)

    def fail(self, error: HandrailError) -> Iterator[Json]:
        """The openai package raises only for an event that has `error`; others wait for the second event."""
        cause = {"code": error.code.value, "message": printable(error.message), "param": None}
        yield {"type": "error", "sequence_number": next(self._numbers), **cause, "error": cause}
        failure = {"code": _failure_code(error), "message": cause["message"]}
        self.document |= {"status": "failed", "error": failure, "store": False}
        yield self._event("failed", response=self.document)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _content_event(self, block: ReplyBlock, step: str, /, **fields: object) -> Json:
        if block.kind is BlockKind.TEXT:
            fields["logprobs"] = []
        return self._event(f"{_CONTENT_NAMES[block.kind]}.{step}", **self._place(block), **fields)

    def _id(self, block: ReplyBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}_{block.index}"

    def _place(self, block: ReplyBlock) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind is BlockKind.CALL else place | {"content_index": 0}

    def _item(self, block: ReplyBlock, status: str, text: str | None) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind is BlockKind.CALL:
            call = {"call_id": block.call_id, "name": block.name, "arguments": text or ""}
            return item | {"type": "function_call", **call}
        item["content"] = [] if text is None else [_part(block, text)]
        if block.kind is BlockKind.TEXT:
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}


def _status(is_cut: bool) -> str:
    return "incomplete" if is_cut else "completed"


def _part(block: ReplyBlock, text: str) -> Json:
    part: Json = {"type": _CONTENT_NAMES[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind is BlockKind.TEXT else part


def _message(block: ReplyBlock) -> Message:
    if block.kind is BlockKind.CALL:
        return Message("assistant", (), tool_calls=(ToolCall(block.call_id, block.name, block.text),))
    if block.kind is BlockKind.REASONING:
        return Message("assistant", (), reasoning=block.text)
    return Message("assistant", (block.text,))


def _failure_code(error: HandrailError) -> str:
    if error.code is ErrorCode.OVERLOADED or status_of(error) == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if status_of(error) < 500 else "server_error"


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finished.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": finished.prompt_tokens + finished.generated_tokens,
    }
