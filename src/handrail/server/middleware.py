"""Guards around every request."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.protocols.http import body_too_large


class LimitBody:
    """Makes reading too large a body raise, so that each protocol refuses it in its own shape."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self._app = app
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > self._max_body_bytes:
                raise body_too_large(self._max_body_bytes)
            return message

        await self._app(scope, receive_within_limit, send)


class CancelOnHangUp:
    """Cancels a request's task when its client goes, which closes its stream and so stops the work."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        serving = asyncio.current_task()
        assert serving
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            await receive()  # after the body, the only message left is the disconnect
            serving.cancel()

        async def receive_then_watch() -> Message:
            nonlocal watcher
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                watcher = asyncio.create_task(watch())
            return message

        try:
            await self._app(scope, receive_then_watch, send)
        except asyncio.CancelledError:
            if not (watcher and watcher.done()):
                raise
        finally:
            if watcher:
                watcher.cancel()
