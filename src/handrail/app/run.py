"""Answers one request with no port, through the same worker as a server."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, closing
from dataclasses import dataclass

from handrail.app.background import BackgroundLoop, main_names
from handrail.app.manager import LocalModelManager, plan_manager
from handrail.core.errors import HandrailError
from handrail.core.events import HandlerItem, HandlerResult, Text
from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog, Model, ModelKind
from handrail.core.requests import GenerationRequest, HandlerRequest, Media, Message
from handrail.core.streams import stream
from handrail.inputs.json_text import parse_json
from handrail.server.application import build_application
from handrail.server.asgi import post_directly
from handrail.settings.options import Settings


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
    name = _choose_model(manager.catalog)
    prepared = (
        _prepare(manager.catalog.find(name), request) if isinstance(request, PromptRequest) else request
    )
    with closing(BackgroundLoop(manager)) as loop:
        loop.start()
        on_ready(manager.catalog)
        for piece in loop.iterate(lambda: _answer(manager, name, prepared, settings.limits)):
            write(piece)


def _choose_model(catalog: Catalog) -> str:
    """The only one, or the ensemble that all the others belong to."""
    names = main_names(catalog)
    if len(names) > 1:
        raise HandrailError(f"This repository has several models ({', '.join(names)}); give one's folder.")
    return names[0]


def _prepare(model: Model, question: PromptRequest) -> GenerationRequest | bytes:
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


async def _answer(
    manager: LocalModelManager, name: str, request: GenerationRequest | bytes, limits: RequestLimits
) -> AsyncGenerator[str, None]:
    model = manager.catalog.find(name)
    if isinstance(request, GenerationRequest):
        async with aclosing(stream(model, request)) as events:
            async for event in events:
                if isinstance(event, Text):
                    yield event.text
    elif model.info.kind is ModelKind.HANDLER:
        async with aclosing(_call_handler(model, request)) as lines:
            async for line in lines:
                yield line
    else:
        path = f"/v2/models/{name}/infer" if model.info.kind is ModelKind.TRITON else "/"
        application = build_application(manager.catalog, manager.repository, limits=limits)
        yield await post_directly(application.everything, path, request)


async def _call_handler(model: Model, body: bytes) -> AsyncGenerator[str, None]:
    """Asking for JSON makes base64 of images and bytes, so all can be printed. Each item has a line."""
    separator = ""
    async with aclosing(
        stream(model, HandlerRequest(body, "application/json", "application/json"))
    ) as events:
        try:
            async for event in events:
                assert isinstance(event, HandlerResult | HandlerItem)
                yield separator + str(event.body, "utf-8")
                separator = "\n"
        except HandrailError:
            yield separator
            raise
