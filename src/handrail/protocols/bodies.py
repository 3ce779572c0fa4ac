"""Reads a request's body, whatever its protocol."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from handrail.protocols.kserve.compression import decompress


async def read_body(request: Request) -> bytes:
    """Call it once for a request."""
    receive, pieces = request.receive, []
    while (message := await receive()).get("more_body"):
        pieces.append(message["body"])
    if message["type"] != "http.request":
        raise ClientDisconnect
    body = b"".join([*pieces, message.get("body", b"")])
    if (encoding := dict(request.scope["headers"]).get(b"content-encoding", b"").lower()) in (
        b"",
        b"identity",
    ):
        return body
    # Always in a thread, since a compressed body's size says little about the work.
    max_bytes = request.scope["limits"].max_body_bytes
    return await asyncio.to_thread(decompress, body, encoding.decode("latin-1"), max_bytes)
