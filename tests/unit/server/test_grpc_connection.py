"""gRPC's framing, flow control and timeouts, as a client on another HTTP/2 library sees them."""

import asyncio
import gc
import gzip
import socket
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.capacity import Capacity
from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.signature import Signature
from handrail.core.streams import GeneratorModel
from handrail.protocols.grpc import infer
from handrail.protocols.grpc import stream as streams
from handrail.protocols.grpc.service import InferenceService
from handrail.schemas.messages import message_class
from handrail.server.connections import ClientTimeouts, ConnectionLimit
from handrail.server.grpc_connection import GrpcConnection
from handrail.server.grpc_gate import GrpcGate
from handrail.server.keys import Keys
from handrail.server.listener import TcpListener
from handrail.server.port import Port
from handrail.server.reporter import RequestReporter
from handrail.settings.options import AccessOptions
from tests.support.http2 import Http2Client, framed
from tests.support.servers import wait_until

Request, StreamResponse = message_class("ModelInferRequest"), message_class("ModelStreamInferResponse")
INVALID_ARGUMENT, DEADLINE_EXCEEDED, PERMISSION_DENIED, UNIMPLEMENTED = 3, 4, 7, 12


class Echo(GeneratorModel):
    """A request with the id `wait` is never answered."""

    info = ModelInfo("model", ModelKind.TRITON, signature=Signature({}, {}, 0))
    begun = waiting = 0

    async def answer(self, request):
        self.begun += 1
        if request.request_id == "wait":
            self.waiting += 1
            try:
                await asyncio.Event().wait()
            finally:
                self.waiting -= 1
        yield TensorResult(request.inputs)


def request(content=b"", **fields):
    inputs = [{"name": "A", "datatype": "UINT8", "shape": [len(content)]}]
    return Request(inputs=inputs, raw_input_contents=[content], **fields).SerializeToString()


@contextmanager
def served(stall_s=60, max_connections=100):
    """At the end nothing may be held, and no task left."""
    port, model, capacity = Port("127.0.0.1", 0, host_flag="", number_flag=""), Echo(), Capacity(2**24)
    service = InferenceService(SimpleNamespace(find=lambda name, version: site.model), None)
    gate = GrpcGate(service.methods(), keys := Keys(AccessOptions()), RequestReporter())
    connect = partial(GrpcConnection, gate.answer, capacity, 2**24, ClientTimeouts(stall_s=stall_s))
    listener, loop = TcpListener(port, connect, ConnectionLimit(max_connections)), uvloop.new_event_loop()
    port.bind()
    port.listen()
    drain = partial(loop.call_soon_threadsafe, listener.drain)
    site = SimpleNamespace(connect=partial(Http2Client, port.address), model=model, port=port, drain=drain)
    site.set_keys = lambda *secrets: loop.call_soon_threadsafe(keys.replace, AccessOptions(secrets))

    async def serve():
        await listener.serve()
        await asyncio.to_thread(wait_until, lambda: len(asyncio.all_tasks(loop)) == 1, 10)

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(loop.run_until_complete, serve())
        try:
            yield site
        finally:
            drain()
            serving.result()
            loop.close()
    assert (capacity.bodies.held_bytes, capacity.answers.held_bytes) == (0, 0)


@pytest.fixture(scope="module")
def site():
    with served() as site:
        yield site


@pytest.fixture(scope="module")
def impatient():
    with served(stall_s=0.2) as site:
        yield site


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 300, 70_000, 600_000]), st.booleans()), max_size=4), st.data()
)
def test_messages_arrive_whole_however_frames_cut_them(site, kinds, data):
    contents = [(bytes(range(251)) * 2400)[:size] for size, _ in kinds]
    sent = b"".join(
        framed((gzip.compress if packs else bytes)(request(content)), is_compressed=packs)
        for content, (_, packs) in zip(contents, kinds, strict=True)
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(sent)) | st.integers(0, min(len(sent), 8)))))
    with site.connect() as client:
        call = client.open("ModelStreamInfer", ("grpc-encoding", "gzip"))
        for start, end in pairwise([0, *cuts, len(sent)]):
            client.send(call, sent[start:end])
        client.send(call, b"", ends=True)
        assert client.status(call) == (0, "")
    responses = [StreamResponse.FromString(one).infer_response for one in client.messages(call)]
    assert [response.raw_output_contents[0] for response in responses] == contents


@pytest.mark.parametrize(
    ("sent", "encoding", "code", "cause"),
    [
        (b"", "identity", INVALID_ARGUMENT, "exactly one message"),
        (framed(request()) * 2, "identity", INVALID_ARGUMENT, "exactly one message"),
        (framed(request())[:3], "identity", INVALID_ARGUMENT, "middle of a message"),
        (framed(request())[:-1], "identity", INVALID_ARGUMENT, "middle of a message"),
        (framed(b"a", is_compressed=True), "identity", INVALID_ARGUMENT, "no grpc-encoding"),
        (framed(b"abcd", is_compressed=True), "gzip", INVALID_ARGUMENT, "not valid gzip"),
        (framed(b"a", is_compressed=True), "snappy", UNIMPLEMENTED, "use gzip or deflate"),
    ],
    ids=range(7),
)
def test_faulty_framing_fails_only_its_call(site, sent, encoding, code, cause):
    with site.connect() as client:
        faulty, sound = (client.open("ModelInfer", ("grpc-encoding", encoding)) for _ in range(2))
        client.send(faulty, sent, ends=True)
        status, message = client.status(faulty)
        client.send(sound, framed(request()), ends=True)
        assert (status, cause in message, client.status(sound)) == (code, True, (0, ""))


def test_a_large_frame_may_come_in_one_packet_with_the_consent_to_it(site):
    with site.connect(waits_for_settings=False) as client:
        client.receive()  # and what it owes for the settings is sent only with the call
        call = client.open("ModelInfer")
        client.h2.send_data(call, framed(request(bytes(20_000))), end_stream=True)
        assert client.status(call) == (0, "")


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_a_model_that_is_reloaded_while_a_request_is_parsed_does_not_get_it(site, monkeypatch, method):
    retired, read_inputs = site.model, infer.read_inputs

    def reload_and_read(*arguments):
        site.model = Echo()
        return read_inputs(*arguments)

    monkeypatch.setattr(infer, "read_inputs", reload_and_read)
    inputs = [{"name": "A", "datatype": "FP32", "shape": [2**15], "contents": {"fp32_contents": [1] * 2**15}}]
    with site.connect() as client:
        client.send(
            call := client.open(method), framed(Request(inputs=inputs).SerializeToString()), ends=True
        )
        assert (client.status(call), site.model is retired, site.model.begun) == ((0, ""), False, 1)


def test_messages_that_cross_the_end_of_their_calls_do_not_end_the_connection(site):
    with site.connect() as client:
        for _ in range(4):
            probes = [client.open("ServerLive") for _ in range(500)]
            client.flush()
            for probe in probes:
                client.h2.send_data(probe, framed(b""), end_stream=True)
            late = client.h2.data_to_send()
            assert client.status(probes[-1]) == (0, "")
            client.socket.sendall(late)
            client.sync()


@pytest.mark.parametrize("ends_stream", ["false", "true"])
def test_a_request_that_fails_is_freed_without_the_collector(site, monkeypatch, ends_stream):
    tensors = []

    def submit(request, sink):
        tensors.append(weakref.ref(request.inputs[0].data))
        asyncio.get_running_loop().call_soon(sink.end, HandrailError("No."))
        return lambda: None

    monkeypatch.setattr(site.model, "submit", submit)
    gc.disable()
    try:
        with site.connect() as client:
            call = client.open("ModelStreamInfer", ("triton_grpc_error", ends_stream))
            client.send(call, framed(request(bytes(2**17))), ends=True)
            client.status(call)
            wait_until(lambda: tensors[0]() is None, 5)
    finally:
        gc.enable()


def test_httpunk_leaves_alone_the_bytes_that_a_transport_has_yet_to_send(site, monkeypatch):
    held, send_all = [], GrpcConnection.send_all

    async def hold(connection, data):  # as a transport does for a slow reader
        held.append((data[:], bytes(data)))
        await send_all(connection, data)

    monkeypatch.setattr(GrpcConnection, "send_all", hold)
    with site.connect() as client:
        for number, size in enumerate([300, 600_000, 1] * 2):
            call = client.open("ModelInfer")
            client.send(call, framed(request(bytes([number]) * size)), ends=True)
            assert client.status(call) == (0, "")
    assert sum(len(view) for view, _ in held) > 1_200_000
    assert all(view == sent for view, sent in held)


def test_what_is_not_grpc_gets_an_http_error(site):
    with site.connect() as client:
        call = client.open("ServerLive", content_type="text/plain")
        while call not in client.ended:
            client.receive()
        assert client.headers[call] == {":status": "415"}


def test_the_server_keeps_the_deadline_itself(site):
    with site.connect() as client:
        call = client.open("ModelInfer", ("grpc-timeout", "50m"))
        client.send(call, framed(request(id="wait")), ends=True)
        assert client.status(call)[0] == DEADLINE_EXCEEDED
        wait_until(lambda: not site.model.waiting)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_hundreds_of_calls_can_be_abandoned_at_once(site, hangs_up):
    with site.connect() as client:
        calls = [client.open("ModelInfer") for _ in range(300)]
        for call in calls:
            client.send(call, framed(request(id="wait")), ends=True)
        wait_until(lambda: site.model.waiting == 300)
        if not hangs_up:
            for call in calls:
                client.h2.reset_stream(call)
            client.sync()
            wait_until(lambda: not site.model.waiting)
    wait_until(lambda: not site.model.waiting)


@pytest.mark.parametrize(("size", "most"), [(100, streams.MAX_OPEN_REQUESTS), (2**18, 4)])
def test_a_stream_that_is_not_read_is_held_back_until_it_is(site, monkeypatch, size, most):
    monkeypatch.setattr(streams, "MAX_HELD_BYTES", 2**20 if most == 4 else 2**30)
    before = site.model.begun
    with site.connect() as client:
        client.h2.update_settings({4: 0})  # the window of each stream
        call = client.open("ModelStreamInfer")
        for _ in range(2 * most):
            client.send(call, framed(request(bytes(size))))
        client.send(call, b"", ends=True)
        wait_until(lambda: site.model.begun - before >= (most if size == 100 else 2))
        other = client.open("ModelConfig")
        client.send(other, framed(b"\xff"), ends=True)
        assert client.status(other)[0] == INVALID_ARGUMENT
        assert site.model.begun - before <= most
        client.h2.update_settings({4: 2**16})
        assert (client.status(call), len([*client.messages(call)])) == ((0, ""), 2 * most)


@pytest.mark.parametrize(
    ("method", "sent", "ends"),
    [
        ("ModelInfer", b"", False),
        ("ModelInfer", framed(request()), False),
        ("ModelStreamInfer", framed(request())[:2], False),
        ("ModelStreamInfer", framed(request()) + framed(request())[:-1], False),
        ("ModelInfer", framed(request(bytes(2**17))), True),
    ],
    ids=["no message", "no end", "half a length", "half a message", "an unread response"],
)
def test_a_call_that_stalls_times_out_and_an_idle_stream_does_not(impatient, method, sent, ends):
    with impatient.connect(reads_responses=False) as client:
        idle, call = client.open("ModelStreamInfer"), client.open(method)
        client.send(call, sent, ends=ends)
        assert client.status(call) == (DEADLINE_EXCEEDED, "A message stalled for 0.2 s.")
        client.send(idle, b"", ends=True)
        assert client.status(idle) == (0, "")


@pytest.mark.parametrize("sent", [b"", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"])
def test_a_client_that_answers_no_ping_is_cut_off(impatient, sent):
    with socket.create_connection(impatient.port.socket.getsockname(), timeout=20) as connection:
        connection.sendall(sent)
        while connection.recv(4096):
            pass


def test_an_answer_that_is_made_late_in_a_drain_has_time_to_arrive():
    async def answer(request):
        await asyncio.sleep(1.2)  # longer than a drain waits for a silent client
        yield TensorResult(request.inputs)

    with served() as site, site.connect() as client:
        site.model.answer = answer
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        client.h2.update_settings({4: 2**20})  # the window of each stream
        client.h2.increment_flow_control_window(2**20)
        client.send(client.open("ModelInfer"), framed(request(b"a" * 200_000)), ends=True)
        client.sync()
        site.drain()
        received = b""  # as bytes, since h2 takes no frame after GOAWAY
        while b"aaaa" not in received:
            received += client.socket.recv(2**12)
        time.sleep(0.3)  # a distant client's first acknowledgement
        client.h2.increment_flow_control_window(1)
        client.flush()
        while data := client.socket.recv(2**18):
            received += data
        assert received.count(b"a") >= 200_000


def test_at_the_limit_on_connections_the_oldest_idle_one_goes():
    with served(max_connections=3) as site, site.connect() as busy:
        busy.send(busy.open("ModelInfer"), framed(request(id="wait")), ends=True)
        wait_until(lambda: site.model.waiting)
        with site.connect() as oldest, site.connect() as newer:
            oldest.open("ModelStreamInfer")
            oldest.sync()
            newer.sync()
            with site.connect(), pytest.raises(ConnectionError):
                oldest.sync()
            busy.sync()
            newer.sync()


def test_an_open_stream_ends_when_its_key_is_removed():
    with served() as site:
        site.set_keys("kept", "removed")
        with site.connect() as client:
            kept, removed = (
                client.open("ModelStreamInfer", ("x-api-key", key)) for key in ("kept", "removed")
            )
            client.send(removed, framed(request()))
            while not client.data[removed]:
                client.receive()
            site.set_keys("kept")
            assert client.status(removed)[0] == PERMISSION_DENIED
            client.send(kept, framed(request()), ends=True)
            assert client.status(kept) == (0, "")
