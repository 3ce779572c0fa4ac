"""Carries exchanges over ASGI, for Ray Serve's proxy and for calls from inside this process."""

import asyncio
import json

from starlette.types import Message, Receive, Scope, Send

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.http import HeaderList, Request
from handrail.server.exchange import Exchange, HttpService


class _Messages:
    """An exchange's Output. None follows the last message."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Message | None] = asyncio.Queue()
        self.has_finished = asyncio.Event()

    def begin(self, status: int, headers: HeaderList, body: bytes | None) -> None:
        self.queue.put_nowait({"type": "http.response.start", "status": status, "headers": headers})
        self.queue.put_nowait({"type": "http.response.body", "body": body or b"", "more_body": True})

    async def write(self, piece: bytes) -> None:
        self.queue.put_nowait({"type": "http.response.body", "body": piece, "more_body": True})
        await self.queue.join()

    def write_trailer(self, name: bytes, value: bytes) -> None:
        """Serve's proxy carries none."""

    def finish(self, *, is_whole: bool) -> None:
        if is_whole:
            self.queue.put_nowait({"type": "http.response.body"})
        self.queue.put_nowait(None)
        self.has_finished.set()


class AsgiApplication:
    """Whatever serves it is to cancel a request's task when its client goes."""

    def __init__(self, service: HttpService) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # a WebSocket is left unaccepted, or it would pass without a key
            return
        client, server = ((scope.get(end) or ["unknown"])[0] for end in ("client", "server"))
        request = Request(
            scope["method"],
            scope["path"],
            scope["query_string"],
            scope["headers"],
            dict(scope["headers"]),
            client,
            server,
        )
        exchange = Exchange(self._service, request, output := _Messages())
        try:
            exchange.open()
            while exchange.wants_body:
                if (arrival := await receive())["type"] != "http.request":
                    return
                exchange.feed(arrival.get("body", b""), is_last=not arrival.get("more_body"))
            while message := await output.queue.get():
                await send(message)
                output.queue.task_done()
        finally:
            exchange.cancel()
            await output.has_finished.wait()


async def post_directly(service: HttpService, path: str, body: bytes) -> str:
    """Return the text of a successful answer; raise the message of any other."""
    sent: list[Message] = []

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await AsgiApplication(service)(scope, receive, send)
    answer = b"".join(message.get("body", b"") for message in sent).decode(errors="backslashreplace")
    if sent[0]["status"] != 200:
        error = json.loads(answer)["error"]  # OpenAI's is an object
        code = ErrorCode.UNAVAILABLE if sent[0]["status"] in (429, 503) else ErrorCode.INVALID
        raise HandrailError(error if isinstance(error, str) else error["message"], code)
    return answer
