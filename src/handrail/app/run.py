"""Answers one request with no port, through the same worker as a server."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

import uvloop

from handrail.app.fleet import Fleet, plan_fleet
from handrail.app.settings import Settings
from handrail.core.errors import HandrailError
from handrail.core.events import HandlerItem, HandlerResult, Text
from handrail.core.json_input import parse_json
from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.requests import GenerationRequest, HandlerRequest, Media, Message
from handrail.hosting.triton.orders import members_of
from handrail.server.application import build_application
from handrail.server.direct import post_directly


@dataclass(frozen=True, slots=True)
class Question:
    prompt: str
    images: tuple[Media, ...] = ()
    videos: tuple[Media, ...] = ()
    max_new_tokens: int | None = None


Write = Callable[[str], None]


def run(
    settings: Settings, request: Question | bytes, write: Write, on_ready: Callable[[Catalog], None]
) -> None:
    """Send a question or a raw JSON body. The answer goes to `write`, piece by piece."""
    if isinstance(request, bytes):
        # A typing mistake should not cost a model's load.
        parse_json(request, settings.limits.max_json_depth, allow_nan=True)
    fleet = plan_fleet(settings, print_to_stderr=True)
    name = _choose_model(fleet.catalog)
    prepared = _prepare(fleet.catalog.find(name), request) if isinstance(request, Question) else request
    uvloop.run(_run(fleet, name, prepared, settings.limits, write, on_ready))


def _choose_model(catalog: Catalog) -> str:
    """The only one, or the ensemble that all the others belong to."""
    members = {name for model in catalog for name in members_of(model.info)}
    names = list(dict.fromkeys(model.info.name for model in catalog if model.info.name not in members))
    if len(names) > 1:
        raise HandrailError(f"This repository has several models ({', '.join(names)}); give one's folder.")
    return names[0]


def _prepare(model: Model, question: Question) -> GenerationRequest | bytes:
    if model.info.kind is ModelKind.ENGINE:
        # Pictures go before the text and clips after it, as in the requests that handlers send to SmolVLM2.
        message = Message("user", (*question.images, question.prompt, *question.videos))
        return GenerationRequest((message,), max_new_tokens=question.max_new_tokens)
    if model.info.kind is ModelKind.TRITON or question.images or question.videos:
        raise HandrailError(f"'{model.info.name}' defines its own request format; send one with --data.")
    body: dict[str, object] = {"inputs": question.prompt}
    if question.max_new_tokens:
        body["parameters"] = {"max_new_tokens": question.max_new_tokens}
    return json.dumps(body).encode()


async def _run(
    fleet: Fleet,
    name: str,
    request: GenerationRequest | bytes,
    limits: RequestLimits,
    write: Write,
    on_ready: Callable[[Catalog], None],
) -> None:
    try:
        await fleet.start()
        on_ready(fleet.catalog)
        model = fleet.catalog.find(name)
        if isinstance(request, bytes) and model.info.kind is ModelKind.HANDLER:
            await _call_handler(model, request, write)
            return
        if isinstance(request, bytes):
            path = f"/v2/models/{model.info.name}/infer" if model.info.kind is ModelKind.TRITON else "/"
            application = build_application(fleet.catalog, fleet.repository, limits=limits)
            write(await post_directly(application, path, request))
            return
        async with aclosing(model.submit(request)) as events:
            async for event in events:
                if isinstance(event, Text):
                    write(event.text)
    except asyncio.CancelledError:
        fleet.kill()  # Ctrl-C: nobody is waiting for the call in progress
        raise
    finally:
        await fleet.stop()


async def _call_handler(model: Model, body: bytes, write: Write) -> None:
    """Asking for JSON makes base64 of images and bytes, so all can be printed. Each item has a line."""
    separator = ""
    async with aclosing(model.submit(HandlerRequest(body, "application/json", "application/json"))) as events:
        try:
            async for event in events:
                assert isinstance(event, HandlerResult | HandlerItem)
                write(separator + str(event.body, "utf-8"))
                separator = "\n"
        except HandrailError:
            write(separator)
            raise
