"""Reads an answer over HTTP for its errors, its output and the server's token counts.

The protocols' keys do not clash, so one reader serves them all, and also a handler that imitates one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from handrail.bench.connection import ClientResponse
from handrail.bench.targets import RequestError, RequestSample

# A whole answer that has none of these keys is not parsed, as it may be megabytes of numbers.
_TELLING_KEYS = re.compile(rb'"(?:error|usage|details|num_output_tokens)"')
_PROMPT_TOKENS = ("prompt_tokens", "input_length", "num_input_tokens")  # OpenAI's, TGI's and KServe's
_OUTPUT_TOKENS = ("completion_tokens", "generated_tokens", "num_output_tokens")
_MAX_TOKENS = 2**32


def read_answer(answer: ClientResponse) -> RequestSample:
    if not 200 <= answer.status < 300:
        detail = _error_in(parse(answer.body)) or answer.body[:1000].decode(errors="replace").strip()
        raise RequestError(f"HTTP {answer.status}", detail)
    sample = RequestSample(answer.sent_s, answer.ended_s)
    if answer.content_type == b"text/event-stream":
        for time_s, data in _events(answer):
            document = parse(data)
            _take(document, sample, "error in the stream")
            if data != b"[DONE]" and _holds_output(document):
                sample.chunks_s.append(time_s)
    elif answer.content_type == b"application/json" and _TELLING_KEYS.search(body := answer.body):
        _take(parse(body), sample, "error in the answer")
    if b"x-generated-tokens" in answer.headers:
        sample.prompt_tokens = _count(parse(answer.headers.get(b"x-prompt-tokens", b"")))
        sample.output_tokens = _count(parse(answer.headers[b"x-generated-tokens"]))
    return sample


def parse(text: bytes) -> Any:
    """None if it is not JSON."""
    for decode in (msgspec.json.decode, json.loads):  # only the slower one takes NaN, which KServe writes
        try:
            return decode(text)
        except (msgspec.DecodeError, ValueError, RecursionError):
            continue
    return None


def _events(answer: ClientResponse) -> Iterator[tuple[float, bytes]]:
    """The data of each server-sent event, with the time at which its last byte came."""
    unended = bytearray()
    data: list[bytes] = []
    for time_s, piece in answer.pieces:
        unended += piece
        if b"\n" not in piece:
            continue
        *lines, unended = unended.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data.append(bytes(line[5:].strip()))
            elif data and not line.strip():
                yield time_s, b"\n".join(data)
                data = []
    if data or unended.startswith(b"data:"):
        raise RequestError("bad answer", "the stream ended inside an event")


def _take(document: Any, sample: RequestSample, cause: str) -> None:
    if message := _error_in(document):
        raise RequestError(cause, message)
    for part in _parts_with_counts(document):
        for prompt_key, output_key in zip(_PROMPT_TOKENS, _OUTPUT_TOKENS, strict=True):
            if output_key in part:
                sample.prompt_tokens = _count(part.get(prompt_key))
                sample.output_tokens = _count(part[output_key])


def _error_in(document: Any) -> str | None:
    for part in document if isinstance(document, list) else [document]:
        if isinstance(part, dict) and (error := part.get("error")):
            return str(error.get("message") or error if isinstance(error, dict) else error)
    return None


def _parts_with_counts(document: Any) -> Iterator[dict[str, Any]]:
    match document:
        case {"usage": dict(part)} | {"details": dict(part)} | [{"details": dict(part)}]:
            yield part
        case {"outputs": list(tensors)}:
            yield {str(one.get("name")): one.get("data") for one in tensors if isinstance(one, dict)}
        case dict():
            yield document


def _count(value: object) -> int | None:
    match value:
        case int(count) | [int(count)] if 0 <= count < _MAX_TOKENS:
            return count
    return None


def _holds_output(document: Any) -> bool:
    """OpenAI's stream opens with a role and closes with usage, and KServe's may close with counts alone."""
    match document:
        case {"choices": [{"delta": dict(delta)}, *_]}:
            return any(value for key, value in delta.items() if key != "role")
        case {"choices": [{"text": text}, *_]} | {"text_output": text}:
            return bool(text)
        case {"choices": []}:
            return False
    return True
