"""Reads a request's body, whatever its protocol."""

from starlette.requests import ClientDisconnect, Request

# A key of the scope: a body that was all there before its request began. `receive` would give the same.
WHOLE_BODY = "whole_body"


async def read_body(request: Request) -> bytes:
    """Call it once for a request."""
    if WHOLE_BODY in request.scope:
        body: bytes = request.scope[WHOLE_BODY]
        return body
    receive, pieces = request.receive, []
    while (message := await receive()).get("more_body"):
        pieces.append(message["body"])
    if message["type"] != "http.request":
        raise ClientDisconnect
    return b"".join([*pieces, message.get("body", b"")])
