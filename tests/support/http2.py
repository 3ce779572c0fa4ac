"""A gRPC client on the h2 library, which sends and reads only what a test tells it to."""

import socket
import struct
from collections import defaultdict
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

SERVICE = "/inference.GRPCInferenceService"


def framed(message, *, is_compressed=False):
    return struct.pack(">BI", is_compressed, len(message)) + message


class Http2Client:
    def __init__(self, address, *, reads_responses=True, waits_for_settings=True):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = H2Connection(H2Configuration(header_encoding="ascii"))
        self.headers, self.data, self.ended = defaultdict(dict), defaultdict(bytearray), set()
        self._reads_responses, self._pongs = reads_responses, 0
        self.h2.initiate_connection()
        if waits_for_settings:
            self.sync()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def open(self, method, *headers, content_type="application/grpc"):
        stream = self.h2.get_next_available_stream_id()
        head = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": f"{SERVICE}/{method}"}
        self.h2.send_headers(stream, [*head.items(), ("content-type", content_type), *headers])
        return stream

    def send(self, stream, data, *, ends=False):
        """Stops early if the server ends the call."""
        data = memoryview(data)
        while data and stream not in self.ended:
            if size := min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size):
                self.h2.send_data(stream, bytes(data[:size]))
                self.flush()
                data = data[size:]
            else:
                self.receive()
        if ends and stream not in self.ended:
            self.h2.end_stream(stream)
        self.flush()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def receive(self):
        self.flush()
        if not (data := self.socket.recv(2**18)):
            raise ConnectionResetError
        for event in self.h2.receive_data(data):
            match event:
                case events.ResponseReceived() | events.TrailersReceived():
                    self.headers[event.stream_id] |= dict(event.headers)
                case events.DataReceived():
                    self.data[event.stream_id] += event.data
                    if self._reads_responses:
                        self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case events.StreamEnded() | events.StreamReset():
                    self.ended.add(event.stream_id)
                case events.PingAckReceived():
                    self._pongs += 1

    def sync(self):
        """Returns when the server has read all that was sent."""
        awaited = self._pongs + 1
        self.h2.ping(bytes(8))
        while self._pongs < awaited:
            self.receive()

    def status(self, stream):
        """The code's number and the message, once the call has ended."""
        while stream not in self.ended:
            self.receive()
        return int(self.headers[stream]["grpc-status"]), unquote(self.headers[stream].get("grpc-message", ""))

    def messages(self, stream):
        data = bytes(self.data[stream])
        while data:
            end = 5 + int.from_bytes(data[1:5])
            yield data[5:end]
            data = data[end:]
