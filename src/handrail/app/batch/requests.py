"""Turns an input into the work that answers it, for each kind of model."""

import json
import mimetypes
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from handrail.app.batch.inputs import BatchInput
from handrail.app.manager import LocalModelManager
from handrail.app.run import post_body
from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits, past_limit
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.requests import HandlerRequest
from handrail.core.streams import stream
from handrail.inputs.files import read_file
from handrail.inputs.json_text import as_utf8, parse_json
from handrail.inputs.magic_bytes import detect_media_type
from handrail.protocols.python.calls import PythonCall
from handrail.protocols.python.generations import read_generation
from handrail.protocols.python.handlers import guess_type
from handrail.protocols.python.values import check_options
from handrail.server.application import build_application
from handrail.server.exchange import HttpService

_JSON = "application/json"


@dataclass(frozen=True, slots=True)
class BatchWork:
    answer: Callable[[], Coroutine[Any, Any, Any]]  # to run on the models' loop
    held_bytes: int = 0


@dataclass(frozen=True)
class BatchRequests:
    manager: LocalModelManager
    model: ModelInfo
    limits: RequestLimits
    options: dict[str, Any]  # the prompt, and those of a call from Python
    max_file_bytes: int | None

    def check(self, *, are_lines: bool) -> None:
        """Raises what would be wrong with every input. It needs no loaded model."""
        options, name = dict(self.options), self.model.name
        if options and (are_lines or self.model.kind is ModelKind.TRITON):
            each = "line" if are_lines else f"file for '{name}'"
            raise HandrailError(f"Each {each} is a whole request, so it takes no {' or '.join(options)}.")
        if not isinstance(prompt := options.pop("prompt", ""), str):
            raise HandrailError("The prompt must be a string.")
        if self.model.kind is ModelKind.HANDLER:
            check_options(options, ("prompt", "max_new_tokens"), "A batch of files for a handler")
        elif self.model.kind is ModelKind.ENGINE and not are_lines:
            if not prompt:
                raise HandrailError(f"Give a prompt, which says what to ask '{name}' about each file.")
            if options.keys() & {"images", "videos"}:
                raise HandrailError("Each file is its request's image or video, so it takes no others.")
            read_generation(self.model, prompt, options, self.limits)

    def for_input(self, given: BatchInput) -> BatchWork:
        if given.line is not None:
            return self._for_body(given.line)
        path = Path(given.source).absolute()  # or a name that begins with ~ would be taken for a home
        with suppress(OSError):  # reading it names the cause
            if self.max_file_bytes and path.stat().st_size > self.max_file_bytes:
                raise past_limit(
                    "The file is too large", self.max_file_bytes, "--max-body-size", unit="bytes"
                )
        data = read_file(path)
        match self.model.kind:
            case ModelKind.TRITON:
                return self._for_body(as_utf8(data))
            case ModelKind.HANDLER:
                call = PythonCall(self.model, self._for_handler(data, guess_type(path)))
            case ModelKind.ENGINE:
                call = self._for_checkpoint(data, path)
        return replace(self.for_call(call), held_bytes=len(data))

    def for_call(self, call: PythonCall) -> BatchWork:
        async def answer() -> Any:
            model = self.manager.catalog.find(call.model.name, call.model.version)
            async with aclosing(stream(model, call.request)) as events:
                return call.whole([event async for event in events])

        return BatchWork(answer)

    def _for_body(self, body: bytes) -> BatchWork:
        if len(body) > (limit := self.limits.max_body_bytes):
            raise past_limit("The body is too large", limit, "--max-body-size", unit="bytes")
        if self.model.kind is ModelKind.HANDLER:
            work = self.for_call(PythonCall(self.model, HandlerRequest(body, _JSON, _JSON)))
            return replace(work, held_bytes=len(body))
        return BatchWork(partial(self._post, body), len(body))

    @cached_property
    def _service(self) -> HttpService:
        return build_application(self.manager.catalog, self.manager.repository, limits=self.limits).everything

    async def _post(self, body: bytes) -> Any:
        answer = await post_body(self._service, self.model, body)
        try:
            return json.loads(answer)
        except ValueError:
            raise HandrailError("The answer is not JSON; ask for no stream and no binary data.") from None

    def _for_handler(self, data: bytes, content_type: str) -> HandlerRequest:
        """A query becomes the `parameters` of a file, as under Inference Endpoints."""
        if self.options and self._has_parameters(data):
            raise HandrailError(
                f"The file has its own 'parameters', so it takes no {' or '.join(self.options)}."
            )
        return HandlerRequest(
            data, content_type, _JSON, {name: str(one) for name, one in self.options.items()}
        )

    def _has_parameters(self, data: bytes) -> bool:
        """A handler takes JSON for a body whatever the file's ending."""
        with suppress(HandrailError):
            body = None if detect_media_type(data) else parse_json(as_utf8(data), self.limits.max_json_depth)
            if isinstance(body, dict) and body.keys() & {"inputs", "instances"}:
                return "parameters" in body
        return False

    def _for_checkpoint(self, data: bytes, path: Path) -> PythonCall:
        options = dict(self.options)
        prompt = options.pop("prompt")
        # Text goes before the ending, as that of TypeScript is also a video's.
        kind, text = detect_media_type(data) or "", _as_text(data)
        if text is not None:
            prompt = f"{text.strip()}\n\n{prompt}"
        elif (family := (kind or mimetypes.guess_type(path)[0] or "").partition("/")[0]) in (
            "image",
            "video",
        ):
            options[f"{family}s"] = data
        else:
            raise HandrailError(
                "The file is not a picture, a clip or text in UTF-8." if data else "The file is empty."
            )
        return PythonCall(self.model, read_generation(self.model, prompt, options, self.limits))


def _as_text(data: bytes) -> str | None:
    with suppress(UnicodeError):
        text = as_utf8(data).decode("utf-8-sig")
        return text if text and "\0" not in text else None
    return None
