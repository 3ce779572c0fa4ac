"""The HTTP listener, through real sockets on loopback."""

import asyncio
import gc
import gzip
import random
import re
import socket
import ssl
import time
import tracemalloc
from contextlib import asynccontextmanager, closing
from functools import partial
from http.client import HTTPSConnection

import pytest
import trustme
import uvloop
from starlette.responses import Response

from handrail.core import capacity
from handrail.core.limits import RequestLimits
from handrail.protocols.http import EventStream, Route, deferred
from handrail.server.connections import ClientTimeouts, ConnectionLimit
from handrail.server.exchange import HttpService
from handrail.server.http.connection import HttpConnection
from handrail.server.http.parsing import MAX_BODY_CHUNKS, MAX_HEAD_BYTES
from handrail.server.listener import TcpListener
from handrail.server.port import Port
from handrail.server.routing import Router

MAX_BODY_BYTES = 2**22
IMPATIENT = ClientTimeouts(stall_s=0.2)
CHUNKED = b"POST /echo HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(body, *headers, path=b"/echo"):
    return b"\r\n".join(
        [b"POST %b HTTP/1.1" % path, b"Host: a", b"Content-Length: %d" % len(body), *headers, b"", body]
    )


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def head(self):
        return await self.reader.readuntil(b"\r\n\r\n")

    async def answer(self):
        head = await self.head()
        length = int(re.search(rb"content-length: (\d+)", head)[1])
        return int(head.split()[1]), await self.reader.readexactly(length)


class Site:
    def __init__(self):
        self.began, self.ended, self.release = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.streamed = 0
        self.clients = []

    async def echo(self, request):
        return Response(request.body)

    async def wait(self, request):
        self.began.set()
        try:
            await self.release.wait()
        finally:
            self.ended.set()
        return Response(b"released")

    async def split(self, request):
        return Response(headers={"note": request.body.decode()})

    async def flood(self, request):
        async def items():
            try:
                for self.streamed in range(2000):
                    yield bytes(2**16)
            finally:
                self.ended.set()

        return EventStream(items())

    async def trickle(self, request):
        async def items():
            await self.release.wait()
            yield b"last"

        return EventStream(items())

    async def large(self, request):
        return Response(bytes(2**25))

    async def connect(self, first=b""):
        self.clients.append(client := Client(*await asyncio.open_connection(*self.address, ssl=self.trust)))
        client.send(first)
        return client


def tls_contexts():
    authority, server, client = (
        trustme.CA(),
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return server, client


@asynccontextmanager
async def served(timeouts, deadline_s, has_tls, max_connections):
    site = Site()
    tls, site.trust = tls_contexts() if has_tls else (None, None)
    endpoints = (site.echo, site.wait, site.split, site.flood, site.trickle, site.large)
    routes = [Route(f"/{one.__name__}", deferred(one), ("POST",)) for one in endpoints]
    routes.append(Route("/at_once", lambda request, out: out.respond(Response(request.body)), ("POST",)))
    port = Port("127.0.0.1", 0, host_flag="--host", number_flag="--port")
    port.bind()
    site.capacity, site.limit = capacity.Capacity(MAX_BODY_BYTES), ConnectionLimit(max_connections)
    service = HttpService(Router(routes), RequestLimits(max_body_bytes=MAX_BODY_BYTES), site.capacity.bodies)
    connect = partial(HttpConnection, service, site.capacity.answers, timeouts or ClientTimeouts())
    site.listener, site.address = TcpListener(port, connect, site.limit, tls), port.socket.getsockname()
    site.listener.open()
    site.serving = asyncio.create_task(site.listener.serve())
    async with asyncio.timeout(deadline_s):
        try:
            yield site
            if not site.serving.done():
                assert await (await site.connect(post(b"healthy"))).answer() == (200, b"healthy")
        finally:
            for client in site.clients:
                client.writer.transport.abort()
            site.listener.drain()
            await site.serving
    assert (site.capacity.bodies.held_bytes, site.capacity.answers.held_bytes) == (0, 0)
    assert (site.limit.open, site.limit.idle) == (set(), {})


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def on_site(timeouts=None, run=uvloop.run, deadline_s=30, has_tls=False, max_connections=100):
    """Runs the test's coroutine beside a listener, which must still be well afterwards."""

    def decorate(scenario):
        async def beside_listener():
            async with served(timeouts, deadline_s, has_tls, max_connections) as site:
                await scenario(site)

        run(beside_listener())

    return decorate


def test_an_idle_connection_outlasts_a_load_balancers():
    @on_site(run=asyncio.run, deadline_s=630)
    async def _(site):
        client = await site.connect(post(b"a"))
        assert await client.answer() == (200, b"a")
        asyncio.get_running_loop().time = lambda: time.monotonic() + 600
        await asyncio.sleep(0.001)  # a timer that is due after every one that the jump has passed
        client.send(post(b"b"))
        assert await client.answer() == (200, b"b")


def test_pipelined_requests_are_answered_in_order_however_they_are_cut():
    dice = random.Random(0)
    contents = [dice.randbytes(dice.choice([0, 1, 100, 70_000, 1_500_000])) for _ in range(30)]
    forms = [
        post,
        lambda body: (
            CHUNKED + (b"%x;note\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\nA: b\r\n\r\n"
        ),
        lambda body: post(
            body, b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: A"
        ),
        lambda body: post(body, path=b"http://here/%65cho?query"),
    ]
    stream = b"".join(dice.choice(forms)(content) for content in contents)

    async def send_in_pieces(client):
        start = 0
        while start < len(stream):
            client.send(stream[start : (start := start + dice.choice([1, 7, 50, 90_000]))])
            await asyncio.sleep(0)

    @on_site()
    async def _(site):
        sending = asyncio.create_task(send_in_pieces(client := await site.connect()))
        assert [await client.answer() for _ in contents] == [(200, content) for content in contents]
        await sending


def padded_head(size):
    return post(b"", b"a: " + b"a" * (size - len(post(b"", b"a: "))))


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        (padded_head(MAX_HEAD_BYTES), 200, b""),
        (padded_head(MAX_HEAD_BYTES + 1), 431, b"65,536 bytes"),
        (b"POST /" + b"a" * 10 * MAX_HEAD_BYTES, 431, b"65,536 bytes"),
        (CHUNKED + b"0\r\nendless: " + b"a" * 10 * MAX_HEAD_BYTES, 431, b"65,536 bytes"),
        (CHUNKED + b"1\r\na\r\n" * MAX_BODY_CHUNKS + b"0\r\n\r\n", 200, b"a" * MAX_BODY_CHUNKS),
        (CHUNKED + b"1\r\na\r\n" * (MAX_BODY_CHUNKS + 1) + b"0\r\n\r\n", 413, b"chunks"),
        (post(bytes(MAX_BODY_BYTES)), 200, bytes(MAX_BODY_BYTES)),
        (post(bytes(MAX_BODY_BYTES + 1))[:100], 413, b"limit"),
        (CHUNKED + b"%x\r\n%b" % (MAX_BODY_BYTES + 1, bytes(MAX_BODY_BYTES + 1)), 413, b"limit"),
        (post(b"a").replace(b": 1", b": " + b"0" * 5000 + b"1"), 200, b"a"),
        (post(b"a").replace(b"Host: a\r\n", b""), 400, b"needs a Host header"),
        (post(b"a").replace(b"1.1\r\nHost: a", b"1.0"), 200, b"a"),
        (post(b"a").replace(b"Host: a", b"Host:"), 200, b"a"),
        (post(b"a").replace(b"Host: a", b"Host: [::1]:80 "), 200, b"a"),
        (post(b"a").replace(b"Host: a", b"Host: a/b"), 400, b"not a host's name"),
        (post(b"a", b"Host: b"), 400, b"more than one Host"),
        (CHUNKED.replace(b"chunked", b"gzip, chunked") + b"0\r\n\r\n", 501, b"Content-Encoding"),
        (CHUNKED + b"zz\r\n", 400, b"not valid HTTP"),
        (post(b"a", b"Transfer-Encoding: chunked"), 400, b"not valid HTTP"),
        (post(b"a", b"Content-Length: 2"), 400, b"not valid HTTP"),
        (b"\x16\x03\x01\x02\x00", 400, b"not valid HTTP"),
        (b"CONNECT here:1 HTTP/1.1\r\nHost: a\r\n\r\n", 405, b"not a proxy"),
        (b"GET /echo HTTP/1.1\r\nHost: a\r\n\r\n", 405, b"Method Not Allowed: GET /echo"),
        (post(b"a\r\nb: c", path=b"/split"), 500, b"the server's log"),
    ],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_a_request_at_a_limit_is_served_and_one_past_it_is_told_why_not(sent, status, words):
    @on_site()
    async def _(site):
        answered, body = await (await site.connect(sent)).answer()
        assert (answered, words in body) == (status, True)


def test_a_refused_body_is_skipped_and_the_connection_goes_on():
    @on_site()
    async def _(site):
        client = await site.connect(post(bytes(2 * MAX_BODY_BYTES)) + post(b"next"))
        assert [(await client.answer())[0], await client.answer()] == [413, (200, b"next")]


def test_a_body_that_is_held_back_is_asked_for_only_if_it_is_wanted():
    @on_site()
    async def _(site):
        client = await site.connect(post(b"a", b"Expect: 100-continue")[:-1])
        assert await client.head() == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.send(b"a" + post(b"b", b"Expect: 100-continue", path=b"/none")[:-1])
        assert [await client.answer(), (await client.answer())[0]] == [(200, b"a"), 404]
        assert await client.reader.read() == b""


def test_head_has_no_body_and_http_1_0_has_no_chunks():
    @on_site()
    async def _(site):
        client = await site.connect(b"HEAD /none HTTP/1.1\r\nHost: a\r\n\r\nPOST /flood HTTP/1.0\r\n\r\n")
        assert (await client.head()).startswith(b"HTTP/1.1 404")
        assert (await client.head()).startswith(b"HTTP/1.1 200")
        assert await client.reader.readexactly(6) == b"data: "


def test_a_request_before_garbage_is_still_answered():
    @on_site()
    async def _(site):
        client = await site.connect(post(b"a") + b"\x00")
        assert (await client.answer(), await client.reader.read()) == ((200, b"a"), b"")


def test_a_client_that_shuts_its_side_with_a_quick_request_is_answered():
    @on_site()
    async def _(site):
        await site.connect(post(b"open", path=b"/wait"))  # beside another, a request takes a turn longer
        await site.began.wait()
        with socket.create_connection(site.address, 30) as probe:  # all before the server's next turn
            probe.sendall(post(b"alive"))
            probe.shutdown(socket.SHUT_WR)
            assert (await asyncio.to_thread(probe.recv, 2**10)).endswith(b"\r\n\r\nalive")


def test_a_hang_up_cancels_the_request():
    @on_site()
    async def _(site):
        client = await site.connect(post(b"", path=b"/wait"))
        await site.began.wait()
        client.writer.close()
        await site.ended.wait()


@pytest.mark.parametrize("sent", [b"POST /echo HTTP/1.1\r\nHost: a\r\nA: ", post(bytes(10_000))[:100]])
def test_a_sender_that_trickles_is_cut_off(sent):
    @on_site(IMPATIENT)
    async def _(site):
        client = await site.connect(sent)
        answering = asyncio.create_task(client.answer())
        while not (await asyncio.wait([answering], timeout=0.02))[0]:
            client.send(b"a")
        assert answering.result()[0] == 408


def test_a_slow_model_is_not_taken_for_a_slow_client():
    @on_site(IMPATIENT)
    async def _(site):
        patient = await site.connect(post(b"", path=b"/wait"))
        await site.began.wait()
        assert (await (await site.connect(b"POST")).answer())[0] == 408
        site.release.set()
        assert await patient.answer() == (200, b"released")


def test_a_reader_that_stops_holds_its_stream_back_and_is_cut_off():
    @on_site(IMPATIENT)
    async def _(site):
        await site.connect(post(b"", path=b"/flood"))
        await site.ended.wait()
        assert site.streamed < 500


def test_a_reader_that_stops_in_a_large_answer_is_cut_off_under_tls_too():
    @on_site(IMPATIENT, has_tls=True)
    async def _(site):
        await site.connect(post(b"", path=b"/large"))
        await until(lambda: site.capacity.answers.held_bytes)
        await until(lambda: not site.limit.open)


def test_past_the_bound_on_unread_answers_only_clients_that_have_stopped_reading_are_cut_off(monkeypatch):
    monkeypatch.setattr(capacity, "MIN_SHARED_BYTES", 2**26)  # two answers

    @on_site()
    async def _(site):
        reader, *stopped = [await site.connect(post(b"", path=b"/large")) for _ in range(5)]
        await reader.head()
        await until(lambda: site.capacity.answers.held_bytes == 5 * 2**25)
        unread_bytes = 2**25
        while site.capacity.answers.held_bytes > 2**26:
            unread_bytes -= len(await reader.reader.readexactly(2**17))
            await asyncio.sleep(0.005)
        assert await reader.reader.readexactly(unread_bytes) == bytes(unread_bytes)
        answers = await asyncio.gather(*(client.answer() for client in stopped), return_exceptions=True)
        assert [isinstance(answer, tuple) for answer in answers] == [False, False, False, True]


@pytest.mark.parametrize("has_tls", [False, True])
def test_at_the_bound_on_connections_the_oldest_idle_one_goes(has_tls, caplog):
    @on_site(has_tls=has_tls, max_connections=4)
    async def _(site):
        busy = await site.connect(post(b"", path=b"/wait"))
        await site.began.wait()
        used = await site.connect()
        silent, silent_writer = await asyncio.open_connection(*site.address)  # under TLS, with no handshake
        halfway = await site.connect(post(b"body")[:-1])
        used.send(post(b"a"))
        await used.answer()
        for gone in (silent, halfway.reader):
            assert await (await site.connect(post(b"new"))).answer() == (200, b"new")
            assert await gone.read() == b""
        silent_writer.close()
        used.send(post(b"b"))
        site.release.set()
        assert [await used.answer(), await busy.answer()] == [(200, b"b"), (200, b"released")]

    assert caplog.text.count("4 connections are open, which is the limit") == 1


def test_with_no_idle_connection_a_new_one_is_closed():
    @on_site(max_connections=1)
    async def _(site):
        busy = await site.connect(post(b"", path=b"/wait"))
        await site.began.wait()
        assert await (await site.connect()).reader.read() == b""
        site.release.set()
        assert await busy.answer() == (200, b"released")


def test_an_http_1_0_request_is_sent_no_100():
    @on_site()
    async def _(site):
        client = await site.connect(
            b"POST /echo HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\na"
        )
        await until(lambda: site.capacity.bodies.held_bytes)
        client.send(b"b")
        assert await client.answer() == (200, b"ab")


def test_under_tls_a_large_answer_comes_whole_and_an_idle_client_does_not_hold_up_a_drain():
    content = random.Random(0).randbytes(MAX_BODY_BYTES)

    @on_site(has_tls=True, deadline_s=20)  # TLS gives a farewell 30 s
    async def _(site):
        for headers in ([b"Connection: close"], []):
            client = await site.connect(post(content, *headers))
            assert await client.answer() == (200, content)
        client.writer.transport.pause_reading()
        site.listener.drain()
        await site.serving


def test_under_tls_a_stream_that_ends_during_a_drain_does_not_hold_it_up():
    @on_site(has_tls=True, deadline_s=20)
    async def _(site):
        with closing(HTTPSConnection(*site.address, context=site.trust)) as pooled:  # it sends no farewell
            await asyncio.to_thread(pooled.request, "POST", "/trickle")
            response = await asyncio.to_thread(pooled.getresponse)
            site.listener.drain()
            site.release.set()
            assert await asyncio.to_thread(response.read) == b"data: last\n\n"
            await site.serving


@pytest.mark.parametrize(("pack", "headers"), [(bytes, []), (gzip.compress, [b"Content-Encoding: gzip"])])
def test_open_bodies_share_one_budget(monkeypatch, pack, headers):
    monkeypatch.setattr(capacity, "MIN_SHARED_BYTES", 0)
    monkeypatch.setattr(capacity, "MAX_OPEN_BODIES", 1)

    @on_site()
    async def _(site):
        holder = await site.connect(post(pack(bytes(MAX_BODY_BYTES - 2**15)), *headers, path=b"/wait"))
        await site.began.wait()
        other = await site.connect(post(bytes(100_000)) + post(b"small"))
        assert [(await other.answer())[0], await other.answer()] == [503, (200, b"small")]
        site.release.set()
        await holder.answer()
        other.send(post(bytes(100_000)))
        assert (await other.answer())[0] == 200


def test_a_body_that_cannot_be_decompressed_is_freed_without_the_collector():
    @on_site()
    async def _(site):
        gc.disable()
        tracemalloc.start()
        try:
            client = await site.connect(
                post(bytes(MAX_BODY_BYTES), b"Content-Encoding: gzip", path=b"/at_once")
            )
            assert (await client.answer())[0] == 400
            async with asyncio.timeout(5):
                await until(lambda: tracemalloc.get_traced_memory()[0] < MAX_BODY_BYTES)
        finally:
            tracemalloc.stop()
            gc.enable()


def test_a_drain_closes_idle_connections_and_finishes_open_requests():
    @on_site()
    async def _(site):
        idle, busy = await site.connect(post(b"")), await site.connect(post(b"", path=b"/wait"))
        await idle.answer()
        await site.began.wait()
        site.listener.drain()
        assert (await idle.reader.read(), site.serving.done()) == (b"", False)
        site.release.set()
        assert await busy.answer() == (200, b"released")
        await site.serving
