"""The kinds of request, each with the one text that is its right answer."""

import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.soak.models import ALPHABET, PIECES, TWINS

NEW_TOKENS = 24
_LARGE_REPEATS = (
    5000  # of a nonce: enough for a body to come in pieces, and to count against the server's bounds
)


@dataclass(frozen=True, slots=True)
class HttpRequest:
    kind: str
    path: str
    document: dict[str, Any]
    text_of: Callable[[Any], str]  # of the answer, or of each event of a stream
    expected: str


@dataclass(frozen=True, slots=True)
class GrpcRequest:
    kind: str
    model: str
    text: str
    is_streamed: bool
    expected: str


Request = HttpRequest | GrpcRequest


def make_prompts(chance: random.Random, count: int) -> list[str]:
    """Half begin alike, so that cached blocks are shared as well as evicted."""
    opening = _letters(chance, 70)
    return [opening * (index % 2) + _letters(chance, chance.randint(8, 100)) for index in range(count)]


def choose_request(chance: random.Random, continuations: Mapping[str, str]) -> Request:
    twin, nonce = chance.choice(TWINS), _letters(chance, 24)
    prompt = chance.choice(list(continuations))
    echoes = _echoes(twin, nonce * (_LARGE_REPEATS if chance.random() < 0.03 else 1))
    return chance.choice([*echoes, *generations(f"engine_{twin}", prompt, continuations[prompt])])


def generations(model: str, prompt: str, expected: str) -> list[Request]:
    tgi = {"inputs": prompt, "parameters": {"max_new_tokens": NEW_TOKENS, "return_full_text": False}}
    options = {"model": model, "max_tokens": NEW_TOKENS, "temperature": 0}
    chat = {"messages": [{"role": "user", "content": prompt}], **options}
    flat = {"text_input": prompt, "max_tokens": NEW_TOKENS, "exclude_input_in_output": True, "stream": True}
    kinds: list[tuple[str, str, dict[str, Any], Callable[[Any], str]]] = [
        ("TGI", f"/models/{model}/generate", tgi, lambda one: one["generated_text"]),
        ("TGI stream", f"/models/{model}/generate_stream", tgi, lambda one: one["token"]["text"]),
        ("OpenAI", "/v1/completions", {"prompt": prompt, **options}, lambda one: one["choices"][0]["text"]),
        ("OpenAI stream", "/v1/chat/completions", chat | {"stream": True}, _delta),
        ("KServe engine stream", f"/v2/models/{model}/generate_stream", flat, _text_output),
    ]
    return [HttpRequest(*kind, expected) for kind in kinds]


def _echoes(twin: str, text: str) -> list[Request]:
    handler, unary, decoupled = f"/models/handler_{twin}", f"unary_{twin}", f"decoupled_{twin}"
    tensors = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}]}
    stream = f"/v2/models/{decoupled}/generate_stream"
    return [
        HttpRequest("HF", handler, {"inputs": text, "stream": False}, _text, text),
        HttpRequest("HF stream", handler, {"inputs": text, "stream": True}, _text, text * PIECES),
        HttpRequest("KServe", f"/v2/models/{unary}/infer", tensors, _first_output, text),
        HttpRequest("KServe stream", stream, {"text_input": text}, _text_output, text * PIECES),
        GrpcRequest("gRPC", unary, text, False, text),
        GrpcRequest("gRPC stream", decoupled, text, True, text * PIECES),
    ]


def read_answer(request: HttpRequest, body: str) -> tuple[str, str | None]:
    """The text that came, and the error that came in place of the rest."""
    events = [line[5:] for line in body.splitlines() if line.startswith("data:")] or [body]
    text = ""
    for event in (json.loads(event) for event in events if event.strip() != "[DONE]"):
        if "error" in event:
            return text, event["error"]["message"] if isinstance(event["error"], dict) else event["error"]
        text += request.text_of(event)
    return text, None


def _letters(chance: random.Random, count: int) -> str:
    return "".join(chance.choices(ALPHABET, k=count))


def _text(answer: Any) -> str:
    return str(answer["text"])


def _text_output(answer: Any) -> str:
    return str(answer["text_output"])


def _first_output(answer: Any) -> str:
    return str(answer["outputs"][0]["data"][0])


def _delta(chunk: Any) -> str:
    return "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
