"""Reads a request's body, whatever its protocol."""

import asyncio

from starlette.requests import Request

from handrail.protocols.kserve.compression import decompress


async def read_body(request: Request) -> bytes:
    body = await request.body()
    encoding = request.headers.get("content-encoding", "").lower()
    if encoding in ("", "identity"):
        return body
    # Always in a thread, since a compressed body's size says little about the work.
    return await asyncio.to_thread(decompress, body, encoding, request.scope["limits"].max_body_bytes)
