"""Clients that hold connections, or never read, on a server with default limits."""

import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from tests.support.memory import memory_cap
from tests.support.servers import serve, wait_until, write_files

HANDLER = """
    class EndpointHandler:
        def __init__(self, path): ...

        def __call__(self, data):
            return "x" * data["inputs"]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("repeat"), {"handler.py": HANDLER})
    with serve(folder, under=("prlimit", "--nofile=512:1024")) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)


def ask_afresh(server):
    return httpx.post(server.url, json={"inputs": 3}, trust_env=False, timeout=60).json()


def test_idle_connections_lock_nobody_out(server):
    assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)
    with ExitStack() as stack:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        with memory_cap(server, 50):
            idle = [stack.enter_context(connect(server)) for _ in range(1500)]
            assert ask_afresh(server) == "xxx"
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        assert idle[-1].recv(15) == b"HTTP/1.1 200 OK"
    assert server.log.count("768 connections are open, which is the limit") == 1
    assert "cannot be accepted" not in server.log


def test_unread_answers_share_a_bound(server):
    body = b'{"inputs": 20000000}'
    request = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with ExitStack() as stack, memory_cap(server, 550, front_only=True):
        for _ in range(40):
            stack.enter_context(connect(server)).sendall(request)
        assert ask_afresh(server) == "xxx"
        wait_until(lambda: server.log.count("256 MiB of answers unread") == 40 - 13)


@pytest.mark.parametrize(
    ("head", "status"),
    [(b"HTTP/1.0\r\nExpect: 100-continue", b"200"), (b"HTTP/1.1\r\nExpect: 100-continue", b"400")],
)
def test_expect_and_host_are_handled_as_the_rfcs_say(server, head, status):
    """HTTP/1.0 gets no interim answer, and HTTP/1.1 must name a host."""
    with memory_cap(server, 50), connect(server) as client, client.makefile("rb") as answer:
        client.sendall(b"POST / %b\r\nContent-Length: 12\r\n\r\n" % head)
        assert ask_afresh(server) == "xxx"  # so the head has been read
        client.sendall(b'{"inputs":1}')
        assert answer.readline().split()[1] == status
