"""Sends requests and judges their answers, or hangs up on them."""

import asyncio
import json
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import grpc
import httpx

from benchmarks.soak.requests import GrpcRequest, HttpRequest, Request, choose_request, read_answer
from benchmarks.soak.server import Server
from benchmarks.soak.verdict import Outcomes
from handrail.core.tensors import pack_strings
from handrail.schemas.messages import message_class

PATIENCE_S = 90.0  # a request may wait for an engine's restart on a busy machine
_HANG_UP_SHARE = 0.15
_SERVICE = "/inference.GRPCInferenceService"
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
_InferRequest: Any = message_class("ModelInferRequest")

_Answer = tuple[str, str | None]  # the text, and the error that ended it


class Client:
    """One request at a time, on connections that it keeps. It hangs up on connections of their own."""

    def __init__(self, server: Server, outcomes: Outcomes, chance: random.Random) -> None:
        self._server = server
        self._outcomes = outcomes
        self._chance = chance

    async def run(self, continuations: Mapping[str, str], seconds: float) -> None:
        end_s = time.monotonic() + seconds
        async with (
            httpx.AsyncClient(base_url=self._server.url, timeout=None, trust_env=False) as http,
            self._open_channel() as channel,
        ):
            while time.monotonic() < end_s:
                request = choose_request(self._chance, continuations)
                if self._chance.random() < _HANG_UP_SHARE:
                    await self._hang_up(request)
                else:
                    await self._ask(request, http, channel)

    def _open_channel(self) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(self._server.grpc_address, _OWN_CONNECTION)

    async def _ask(self, request: Request, http: httpx.AsyncClient, channel: grpc.aio.Channel) -> None:
        self._outcomes.requests[request.kind] += 1
        try:
            async with asyncio.timeout(PATIENCE_S):
                if isinstance(request, HttpRequest):
                    text, error = read_answer(
                        request, (await http.post(request.path, json=request.document)).text
                    )
                else:
                    text, error = await _call(channel, request)
        except (TimeoutError, httpx.TransportError) as silence:
            self._outcomes.unanswered[f"{request.kind}: {type(silence).__name__}"] += 1
        except (ValueError, LookupError, TypeError):
            self._outcomes.wrong[f"{request.kind}: malformed"] += 1
        else:
            self._outcomes.judge(request.kind, request.expected, text, error, self._server.seconds_since_kill)

    async def _hang_up(self, request: Request) -> None:
        with suppress(TimeoutError):  # whether the server answers is for the other requests to show
            async with asyncio.timeout(PATIENCE_S):
                if isinstance(request, HttpRequest):
                    await self._drop_connection(request)
                else:
                    await self._drop_call(request)

    async def _drop_connection(self, request: HttpRequest) -> None:
        body = json.dumps(request.document).encode()
        headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        head = f"POST {request.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode()
        cuts = {"in the head": len(head) // 2, "in the body": len(head) + len(body) // 2}
        stage = self._chance.choice([*cuts, "before the answer", "in the answer"])
        self._outcomes.hang_ups[f"HTTP, {stage}"] += 1
        address = urlsplit(self._server.url)
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.write((head + body)[: cuts.get(stage)])
            await (reader.read(1) if stage == "in the answer" else asyncio.sleep(self._chance.random() / 200))
        finally:
            writer.transport.abort()

    async def _drop_call(self, request: GrpcRequest) -> None:
        stage = self._chance.choice(["before the answer", "in the answer"][: 1 + request.is_streamed])
        self._outcomes.hang_ups[f"gRPC, {stage}"] += 1
        async with self._open_channel() as channel:
            await channel.channel_ready()
            call = _begin(channel, request)
            with suppress(grpc.aio.AioRpcError):
                await (
                    call.read() if stage == "in the answer" else asyncio.sleep(self._chance.random() / 200)
                )


def _begin(channel: Any, request: GrpcRequest) -> Any:
    message = _InferRequest(
        model_name=request.model,
        inputs=[{"name": "text_input", "datatype": "BYTES", "shape": [1]}],
        raw_input_contents=[pack_strings([request.text.encode()])],
    ).SerializeToString()
    if request.is_streamed:
        return channel.stream_stream(f"{_SERVICE}/ModelStreamInfer")(iter([message]))
    return channel.unary_unary(f"{_SERVICE}/ModelInfer")(message)


async def _call(channel: grpc.aio.Channel, request: GrpcRequest) -> _Answer:
    call, text = _begin(channel, request), ""
    try:
        if not request.is_streamed:
            return _text_of(message_class("ModelInferResponse").FromString(await call)), None
        async for data in call:
            response: Any = message_class("ModelStreamInferResponse").FromString(data)
            if response.error_message:
                return text, response.error_message
            text += _text_of(response.infer_response)
    except grpc.aio.AioRpcError as error:
        return text, error.details() or error.code().name
    finally:
        call.cancel()
    return text, None


def _text_of(response: Any) -> str:
    return str(response.raw_output_contents[0][4:].decode())  # after the string's length
