"""Bounds on the bodies of requests: on each, and on all that are open together."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import RequestLimits
from handrail.protocols.http import body_too_large

MAX_OPEN_BODIES = 16  # of the largest size, or more of a smaller one
MIN_OPEN_BYTES = 256 * 2**20
_SMALL_BYTES = 2**16  # let through even then, so that uploads that stall cannot shut everyone out


class LimitBodies:
    """Makes reading too much raise, so that each protocol refuses it in its own shape."""

    def __init__(self, app: ASGIApp, limits: RequestLimits) -> None:
        self._app = app
        self._limits = limits
        self._free_bytes = max(MAX_OPEN_BODIES * limits.max_body_bytes, MIN_OPEN_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["limits"] = self._limits
        max_bytes, received_bytes = self._limits.max_body_bytes, 0

        async def receive_within_limits() -> Message:
            nonlocal received_bytes
            if not received_bytes and int(dict(scope["headers"]).get(b"content-length", 0)) > max_bytes:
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
            await self._app(scope, receive_within_limits, send)
        finally:
            self._free_bytes += received_bytes
