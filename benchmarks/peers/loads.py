"""Clients that keep a server busy, check every answer, and return requests a second."""

import http.client
import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import grpc
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from benchmarks.peers.rows import SideError
from benchmarks.peers.servers import BODY, HOST, TEXT, Server

TENSOR_BYTES = 4 * 2**20


def http_text(server: Server, connections: int, seconds: int) -> float:
    url, script = f"http://{HOST}:{server.http_port}{server.path}", Path(__file__).with_name("echo.lua")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script), url, "--", BODY, TEXT]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    echoed, failed, microseconds = map(int, report.splitlines()[-1].split())
    if failed or not echoed:
        raise SideError(f"{failed} requests failed, and {echoed} were echoed")
    return echoed / microseconds * 1e6


def http_tensor(server: Server, connections: int, seconds: int) -> float:
    content = os.urandom(TENSOR_BYTES)
    tensor = {"name": "INPUT", "datatype": "FP32", "shape": [TENSOR_BYTES // 4]}
    inputs = [tensor | {"parameters": {"binary_data_size": TENSOR_BYTES}}]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body, headers = head + content, {"Inference-Header-Content-Length": str(len(head))}

    def is_echoed(connection: http.client.HTTPConnection) -> bool:
        connection.request("POST", server.path, body, headers)
        response = connection.getresponse()
        return response.read().endswith(content) and response.status == 200

    with ExitStack() as stack:
        opened = (http.client.HTTPConnection(HOST, server.http_port, timeout=30) for _ in range(connections))
        return _repeat([partial(is_echoed, stack.enter_context(closing(one))) for one in opened], seconds)


def grpc_text(server: Server, connections: int, seconds: int) -> float:
    content = len(TEXT).to_bytes(4, "little") + TEXT.encode()
    return _grpc(server, connections, seconds, "BYTES", 1, content)


def grpc_tensor(server: Server, connections: int, seconds: int) -> float:
    return _grpc(server, connections, seconds, "FP32", TENSOR_BYTES // 4, os.urandom(TENSOR_BYTES))


def _grpc(server: Server, connections: int, seconds: int, kind: str, length: int, content: bytes) -> float:
    """The request is serialised once, so that the client takes as little of the CPU as Python allows."""
    inputs = [{"name": "INPUT", "datatype": kind, "shape": [length]}]
    request = service_pb2.ModelInferRequest(model_name="echo", inputs=inputs, raw_input_contents=[content])
    message = request.SerializeToString()
    options = {"use_local_subchannel_pool": 1, "max_receive_message_length": -1, "enable_http_proxy": 0}
    address, named = f"{HOST}:{server.grpc_port}", [(f"grpc.{key}", value) for key, value in options.items()]

    def is_echoed(call: Callable[..., bytes]) -> bool:
        try:
            return call(message, timeout=30).endswith(content)
        except grpc.RpcError as error:
            raise SideError(f"a call failed with {error.code()}") from error

    with ExitStack() as stack:
        channels = [stack.enter_context(grpc.insecure_channel(address, named)) for _ in range(connections)]
        method = "/inference.GRPCInferenceService/ModelInfer"
        return _repeat([partial(is_echoed, channel.unary_unary(method)) for channel in channels], seconds)


def _repeat(clients: Sequence[Callable[[], bool]], seconds: int) -> float:
    def count_echoes(is_echoed: Callable[[], bool]) -> int:
        count = 0
        while time.perf_counter() < started + seconds:
            if not is_echoed():
                raise SideError("an answer was not the request's bytes")
            count += 1
        return count

    with ThreadPoolExecutor(len(clients)) as pool:
        started = time.perf_counter()
        return sum(pool.map(count_echoes, clients)) / (time.perf_counter() - started)
