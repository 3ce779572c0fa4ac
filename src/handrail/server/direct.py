"""Posts to the application from inside this process."""

import asyncio
import json

from starlette.types import ASGIApp, Message

from handrail.core.errors import HandrailError


async def post_directly(application: ASGIApp, path: str, body: bytes) -> str:
    """Return the text of a successful answer; raise the message of any other."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    await application(scope, incoming.get, send)
    answer = b"".join(message.get("body", b"") for message in sent).decode(errors="backslashreplace")
    if sent[0]["status"] != 200:
        raise HandrailError(json.loads(answer)["error"])
    return answer
