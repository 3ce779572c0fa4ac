"""Answers one request with no port, through the same worker as a server."""

import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from handrail.app.background import BackgroundLoop, main_names
from handrail.app.manager import LocalModelManager, plan_manager
from handrail.core.errors import HandrailError
from handrail.core.events import Event, HandlerItem, HandlerResult, Text
from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog, ModelInfo, ModelKind
from handrail.core.requests import GenerationRequest, HandlerRequest, Media, Message, Request
from handrail.inputs.json_text import parse_json
from handrail.protocols.python.handlers import warn_of_truncation
from handrail.server.application import build_application
from handrail.server.asgi import post_directly
from handrail.server.exchange import HttpService
from handrail.settings.options import Settings

_JSON = "application/json"


@dataclass(frozen=True, slots=True)
class PromptRequest:
    prompt: str
    images: tuple[Media, ...] = ()
    videos: tuple[Media, ...] = ()
    max_new_tokens: int | None = None


Write = Callable[[str], None]


def run(
    settings: Settings, request: PromptRequest | bytes, write: Write, on_ready: Callable[[Catalog], None]
) -> None:
    """Send a question or a raw JSON body. The answer goes to `write`, piece by piece."""
    if isinstance(request, bytes):
        # A typing mistake should not cost a model's load.
        parse_json(request, settings.limits.max_json_depth, allow_nan=True)
    manager = plan_manager(settings, print_to_stderr=True)
    model = manager.catalog.find(choose_model(manager.catalog)).info
    prepared = _prepare(model, request)
    with closing(BackgroundLoop(manager)) as loop:
        loop.start()
        on_ready(manager.catalog)
        if isinstance(prepared, bytes):
            write(*loop.iterate(partial(_post, manager, model, prepared, settings.limits)))
        else:
            _write_events(loop.submit(model, prepared), write)


def choose_model(catalog: Catalog) -> str:
    """The only one, or the ensemble that all the others belong to."""
    names = main_names(catalog)
    if len(names) > 1:
        raise HandrailError(f"This repository has several models ({', '.join(names)}); give one's folder.")
    return names[0]


def _prepare(model: ModelInfo, given: PromptRequest | bytes) -> Request | bytes:
    """A body that a protocol has to read stays as it is."""
    if isinstance(given, bytes):
        # Asking for JSON makes base64 of images and bytes, so all can be printed.
        return HandlerRequest(given, _JSON, _JSON) if model.kind is ModelKind.HANDLER else given
    if model.kind is ModelKind.ENGINE:
        # Pictures go before the text and clips after it, as in the requests that handlers send to SmolVLM2.
        message = Message("user", (*given.images, given.prompt, *given.videos))
        return GenerationRequest((message,), max_new_tokens=given.max_new_tokens)
    if model.kind is ModelKind.TRITON or given.images or given.videos:
        raise HandrailError(f"'{model.name}' defines its own request format; send one with --data.")
    body: dict[str, object] = {"inputs": given.prompt}
    if given.max_new_tokens:
        body["parameters"] = {"max_new_tokens": given.max_new_tokens}
    return _prepare(model, json.dumps(body).encode())


async def _post(
    manager: LocalModelManager, model: ModelInfo, body: bytes, limits: RequestLimits
) -> AsyncGenerator[str, None]:
    application = build_application(manager.catalog, manager.repository, limits=limits)
    yield await post_body(application.everything, model, body)


async def post_body(service: HttpService, model: ModelInfo, body: bytes) -> str:
    """A checkpoint's `invocations` takes OpenAI's bodies as well as those of `POST /`."""
    path = "/v2/models/{}/infer" if model.kind is ModelKind.TRITON else "/models/{}/invocations"
    return await post_directly(service, path.format(model.name), body)


def _write_events(events: Iterable[Event], write: Write) -> None:
    """Each of a handler's items has a line."""
    separator = ""
    try:
        for event in events:
            if isinstance(event, Text):
                write(event.text)
            elif isinstance(event, HandlerResult | HandlerItem):
                warn_of_truncation(event)
                write(separator + str(event.body, "utf-8"))
                separator = "\n"
    except HandrailError:
        write(separator)
        raise
