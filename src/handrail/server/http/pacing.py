"""Sends a large body a piece at a time, for TLS.

Its transport takes a single write of any size, reports none of it as unsent, and after `close` gives the
client only half a minute to read it.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PIECE_BYTES = 2**18


def paced(application: ASGIApp) -> ASGIApp:
    async def paced_application(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_pieces(message: Message) -> None:
            body, start = message.get("body", b""), 0
            while (end := start + _PIECE_BYTES) < len(body):
                await send({**message, "body": body[start:end], "more_body": True})
                start = end
            await send({**message, "body": body[start:]} if start else message)

        await application(scope, receive, send_in_pieces)

    return paced_application
