"""Starts each server on loopback with a model that returns its input."""

import http.client
import json
import os
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers.processes import Child, running
from benchmarks.peers.rows import OURS, SideError
from handrail import __version__

HOST = "127.0.0.1"
TRITON, MOSEC = "Triton", "mosec"
TEXT = "a few words to send back"
BODY = json.dumps({"inputs": [{"name": "INPUT", "shape": [1], "datatype": "BYTES", "data": [TEXT]}]})

_MODEL = """\
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(request, "INPUT").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", array)]) for array in arrays]
"""
_CONFIG = """\
backend: "python"
input [{{ name: "INPUT" data_type: {kind} dims: [-1] }}]
output [{{ name: "OUTPUT" data_type: {kind} dims: [-1] }}]
instance_group [{{ kind: KIND_CPU }}]
"""


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    http_port: int
    grpc_port: int
    metrics_port: int

    @property
    def path(self) -> str:
        return "/inference" if self.name == MOSEC else "/v2/models/echo/infer"

    def fetch(self, path: str, body: str | None = None, port: int | None = None) -> tuple[int, str]:
        with closing(http.client.HTTPConnection(HOST, port or self.http_port, timeout=30)) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()


def is_installed(name: str, peers: Path) -> bool:
    return name == OURS or (peers / {TRITON: "triton/server", MOSEC: "mosec/bin/python"}[name]).exists()


def version(server: Server, peers: Path) -> str:
    if server.name == MOSEC:
        return next(peers.glob("mosec/lib/*/site-packages/mosec-*.dist-info")).stem.removeprefix("mosec-")
    return __version__ if server.name == OURS else str(json.loads(server.fetch("/v2")[1])["version"])


@contextmanager
def started(name: str, peers: Path, *flags: str, kind: str = "TYPE_STRING") -> Iterator[tuple[Server, float]]:
    """Also gives the seconds from its start until it said that it was ready."""
    with TemporaryDirectory() as repository:
        (model := Path(repository, "echo/1")).mkdir(parents=True)
        (model / "model.py").write_text(_MODEL)
        (model.parent / "config.pbtxt").write_text(_CONFIG.format(kind=kind))
        server = Server(name, *_free_ports(3))
        command, variables = _command(server, peers, repository)
        began = time.perf_counter()
        with running([*command, *flags], variables) as child:
            _await_ready(server, child)
            yield server, time.perf_counter() - began


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _command(server: Server, peers: Path, repository: str) -> tuple[list[object], dict[str, str]]:
    if server.name == MOSEC:
        options = ["--address", HOST, "--port", server.http_port, "--log-level", "error"]
        return [peers / "mosec/bin/python", "-m", "benchmarks.peers.drivers.mosec", *options], {}
    flags = [f"--model-repository={repository}", "--log-info=false", "--allow-metrics=true"]
    ports = {"http": server.http_port, "grpc": server.grpc_port, "metrics": server.metrics_port}
    for protocol, port in ports.items():
        flags += [f"--{protocol}-address={HOST}", f"--{protocol}-port={port}"]
    if server.name == OURS:
        return [Path(sys.executable).with_name("handrail"), "serve", *flags], {}
    home = peers / "triton"
    variables = {
        "LD_LIBRARY_PATH": f"{home / 'libraries'}:{sysconfig.get_config_var('LIBDIR')}",
        "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
    }
    flags += [f"--backend-directory={home / 'server/backends'}", "--allow-gpu-metrics=false"]
    return [home / "server/bin/tritonserver", *flags], variables


def _await_ready(server: Server, child: Child) -> None:
    deadline = time.monotonic() + 60
    while not _is_ready(server):
        if child.process.poll() is not None:
            raise child.failure()
        if time.monotonic() > deadline:
            raise SideError("it was not ready in a minute")
        time.sleep(0.01)


def _is_ready(server: Server) -> bool:
    try:
        asked = server.fetch(server.path, BODY) if server.name == MOSEC else server.fetch("/v2/health/ready")
    except ConnectionError:
        return False
    return asked[0] == 200
