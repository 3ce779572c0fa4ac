"""Server against server, on a model that does nothing: one copy of it, no logging, and metrics on.

`wrk` sends the HTTP echo, with a different trace header each time, and a Python client sends the gRPC and
tensor requests. Triton's rate with 16 connections moves by half from run to run, so the published rows use
`--rounds 9 --seconds 3`.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from benchmarks.peers import loads
from benchmarks.peers.drivers.jobs import THREADS
from benchmarks.peers.processes import NOT_INSTALLED
from benchmarks.peers.rows import OURS, SECONDS, Group, Inputs, Lineup, Reading, Row, Side, SideError
from benchmarks.peers.servers import BODY, MOSEC, TEXT, TRITON, Server, is_installed, started, version

Load = Callable[[Server, int, int], float]

_RATE = "requests/s"
_TEXT_ROWS: dict[Row, tuple[Load, int]] = {
    Row("echo-http1", "echo, HTTP, 1 connection", _RATE, 1.3, (MOSEC,)): (loads.http_text, 1),
    Row("echo-http16", "echo, HTTP, 16 connections", _RATE, 1.3, (MOSEC,)): (loads.http_text, 16),
    Row("echo-grpc1", "echo, gRPC, 1 connection", _RATE, 1): (loads.grpc_text, 1),
    Row("echo-grpc16", "echo, gRPC, 16 connections", _RATE, 1): (loads.grpc_text, 16),
}
_TENSOR_ROWS: dict[Row, tuple[Load, int]] = {
    Row("tensor-http", "4 MB tensor, HTTP", _RATE, 1): (loads.http_tensor, 1),
    Row("tensor-grpc", "4 MB tensor, gRPC", _RATE, 1): (loads.grpc_tensor, 1),
}
_START = Row("start", "start to ready, echo", SECONDS, 1)


def groups() -> Iterator[Group]:
    yield Group(_TEXT_ROWS, partial(_open_servers, _TEXT_ROWS, "TYPE_STRING"))
    yield Group(_TENSOR_ROWS, partial(_open_servers, _TENSOR_ROWS, "TYPE_FP32"))
    yield Group([_START], _open_starts)


def _open_servers(
    rows: dict[Row, tuple[Load, int]], kind: str, inputs: Inputs, stack: ExitStack
) -> Callable[[Row], Lineup]:
    @cache
    def server(name: str, flags: str) -> Server:
        return stack.enter_context(started(name, inputs.peers, *flags.split(), kind=kind))[0]

    def side(name: str, flags: str, load: Load, connections: int) -> Side:
        def measure(seed: int) -> Reading:
            rate = load(server(name, flags), connections, inputs.load_seconds)
            _check_metrics(server(name, flags))
            return Reading(rate, version=version(server(name, flags), inputs.peers))

        return Side(name, flags, measure, lambda seed: load(server(name, flags), connections, 1))

    def line_up(row: Row) -> Lineup:
        load, connections = rows[row]
        entries = [(OURS, ""), (TRITON, "")]
        if load is loads.http_text:
            entries += [(TRITON, f"--http-thread-count={THREADS}"), (MOSEC, "")]
            if not shutil.which("wrk"):
                return Lineup([], {"wrk": NOT_INSTALLED})
        return _installed([side(name, flags, load, connections) for name, flags in entries], inputs.peers)

    return line_up


def _check_metrics(server: Server) -> None:
    _, text = server.fetch("/metrics", port=None if server.name == MOSEC else server.metrics_port)
    if not re.search(r"^(nv_inference_request_success|mosec_service_throughput)\S* [1-9]", text, re.M):
        raise SideError("its metrics did not count the requests")


def _open_starts(inputs: Inputs, stack: ExitStack) -> Callable[[Row], Lineup]:
    def measure(name: str, seed: int) -> Reading:
        with started(name, inputs.peers) as (server, seconds):
            status, answer = server.fetch(server.path, BODY)
            if status != 200 or TEXT not in answer:
                raise SideError(f"it said that it was ready, and then answered {status}: {answer}")
            return Reading(seconds, version=version(server, inputs.peers))

    sides = [Side(name, "", partial(measure, name), partial(measure, name)) for name in (OURS, TRITON)]
    return lambda row: _installed(sides, inputs.peers)


def _installed(sides: list[Side], peers: Path) -> Lineup:
    missing = {side.name: NOT_INSTALLED for side in sides if not is_installed(side.name, peers)}
    return Lineup([side for side in sides if side.name not in missing], missing)
