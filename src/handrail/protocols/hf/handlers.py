"""Passes a request to a handler as it came, and relays its result or its stream."""

from collections.abc import AsyncGenerator, Callable

from starlette.datastructures import QueryParams
from starlette.responses import Response

from handrail.core.errors import HandrailError
from handrail.core.events import Event, HandlerItem, HandlerResult
from handrail.core.model import Cancel, Model
from handrail.core.requests import HandlerRequest
from handrail.core.streams import EventQueue, ask
from handrail.protocols.http import EventStream, HeaderList, Request, Responder, error_event, prefers
from handrail.protocols.pipelines.texts import mark_truncated

CountError = Callable[[str], None]  # is given the name of a model that returned an error as a value


def call_handler(model: Model, request: Request, responder: Responder, count_error: CountError) -> Cancel:
    sink = _HandlerSink(model, request.header_list, responder, count_error)
    cancel = model.submit(_read_request(request), sink)

    def close() -> None:
        cancel()
        if sink.items:
            sink.items.discard()

    return close


async def ask_pipeline(model: Model, request: Request) -> Response:
    """For a route that has had to read the body first. A pipeline never streams."""
    return _render(await ask(model, _read_request(request), HandlerResult))


def _read_request(request: Request) -> HandlerRequest:
    accepted = [value for name, value in request.header_list if name == b"accept"]
    return HandlerRequest(
        body=request.body,
        content_type=request.headers.get(b"content-type", b"").decode("latin-1"),
        accept=b", ".join(accepted).decode("latin-1"),
        query=dict(QueryParams(request.query)) if request.query else {},
    )


def _render(result: HandlerResult) -> Response:
    return mark_truncated(Response(bytes(result.body), media_type=result.content_type), result.truncated)


class _HandlerSink:
    """The first event chooses the response, so a generator that fails before it still gets a status."""

    def __init__(
        self, model: Model, headers: HeaderList, responder: Responder, count_error: CountError
    ) -> None:
        self.items: EventQueue | None = None
        self._model = model
        self._headers = headers
        self._responder = responder
        self._count_error = count_error
        self._result: HandlerResult | None = None

    def send(self, event: Event) -> None:
        assert isinstance(event, HandlerResult | HandlerItem)
        if event.holds_error:
            self._count_error(self._model.info.name)
        if isinstance(event, HandlerResult):
            self._result = event
        else:
            self._stream().send(event)

    def end(self, error: HandrailError | None) -> None:
        if error and error.exception_type and self._wants_type():
            error = HandrailError(f"{error.exception_type}: {error.message}", error.code)
        if self._result:
            self._responder.respond(_render(self._result))
        elif error and not self.items:
            self._responder.fail(error)
        else:
            self._stream().end(error)

    def _wants_type(self) -> bool:
        """It has to be asked for, as Inference Endpoints gives the text alone."""
        return prefers(self._headers, b"exception-type")

    def _stream(self) -> EventQueue:
        if not self.items:
            self.items = EventQueue(self._model.backlog)
            self._responder.respond(EventStream(_read(self.items), keep_alive=True))
        return self.items


async def _read(items: EventQueue) -> AsyncGenerator[bytes, None]:
    try:
        while isinstance(item := await items.get(), HandlerItem):
            yield bytes(item.body)
    except HandrailError as error:
        yield error_event(error)
