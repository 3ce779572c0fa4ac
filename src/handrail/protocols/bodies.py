"""Reads a request's body, whatever its protocol."""

from starlette.requests import ClientDisconnect, Request


async def read_body(request: Request) -> bytes:
    """Call it once for a request."""
    receive, pieces = request.receive, []
    while (message := await receive()).get("more_body"):
        pieces.append(message["body"])
    if message["type"] != "http.request":
        raise ClientDisconnect
    return b"".join([*pieces, message.get("body", b"")])
