"""Bounds on the bodies of requests: on each, and on all that are open together."""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import RequestLimits
from handrail.protocols.bodies import WHOLE_BODY, read_body
from handrail.protocols.http import body_too_large
from handrail.protocols.kserve.compression import decompress

MAX_OPEN_BODIES = 16  # of the largest size, or more of a smaller one
MIN_OPEN_BYTES = 256 * 2**20
_SMALL_BYTES = 2**16  # let through even then, so that uploads that stall cannot shut everyone out


class LimitBodies:
    """Makes reading too much raise, so that each protocol refuses it in its own shape.

    A compressed body passes through twice: as it came, and then as its content.
    """

    def __init__(self, app: ASGIApp, limits: RequestLimits) -> None:
        self._app = app
        self._limits = limits
        self._harmless_bytes = min(limits.max_body_bytes, _SMALL_BYTES)  # neither bound can refuse so few
        self._free_bytes = max(MAX_OPEN_BODIES * limits.max_body_bytes, MIN_OPEN_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["limits"], body = self._limits, scope.get(WHOLE_BODY)
        if body is None or len(body) > self._harmless_bytes or b"content-encoding" in dict(scope["headers"]):
            scope.pop(WHOLE_BODY, None)
            return await self._watch(scope, receive, send)
        self._free_bytes -= len(body)
        try:
            await self._app(scope, receive, send)
        finally:
            self._free_bytes += len(body)

    async def _watch(self, scope: Scope, receive: Receive, send: Send, is_decoded: bool = False) -> None:
        headers = dict(scope["headers"])
        max_bytes, received_bytes = self._limits.max_body_bytes, 0

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            # `int` would raise on a length with thousands of leading zeros, which HTTP allows.
            if not received_bytes and float(headers.get(b"content-length", 0)) > max_bytes:
                raise body_too_large(max_bytes)
            message = await receive()
            size = len(message.get("body", b""))
            received_bytes += size
            self._free_bytes -= size
            if received_bytes > max_bytes:
                raise body_too_large(max_bytes)
            if self._free_bytes < 0 and received_bytes > _SMALL_BYTES:
                raise HandrailError(
                    "The server holds too many large requests at present.", ErrorCode.OVERLOADED
                )
            return message

        try:
            if b"content-encoding" in headers and not is_decoded:
                await self._decode(scope, receive_within_limits, send, headers[b"content-encoding"])
            else:
                await self._app(scope, receive_within_limits, send)
        finally:
            self._free_bytes += received_bytes

    async def _decode(self, scope: Scope, receive: Receive, send: Send, header: bytes) -> None:
        encoding, max_bytes = header.decode("latin-1").strip().lower(), self._limits.max_body_bytes

        async def receive_content() -> Message:
            # Always in a thread, since a compressed body's size says little about the work.
            body = await read_body(Request(scope, receive))
            content = await asyncio.to_thread(decompress, body, encoding, max_bytes)
            return {"type": "http.request", "body": content}

        if encoding in ("", "identity"):
            await self._app(scope, receive, send)
        else:
            await self._watch(scope, receive_content, send, is_decoded=True)
