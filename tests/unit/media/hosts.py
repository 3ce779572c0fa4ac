"""A loopback web host, and a network in which every name and address leads nowhere else."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

from handrail.media.network import NetworkAccess, connect_to

PUBLIC = "93.184.216.34"  # only ever a label: `Internet` dials the loopback host instead


def answer(body=b"", status=200, **headers):
    headers = {"Content_Length": len(body), **headers}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        page = self.server.pages.get(self.path, answer(status=404))
        try:
            for piece in [page] if isinstance(page, bytes) else page:
                if self.server.closing.is_set():
                    break
                self.wfile.write(piece)
        except OSError:
            self.server.hung_up.set()


class Host(ThreadingHTTPServer):
    """`pages` maps a path to the raw answer: bytes, or an iterable of them."""

    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages, self.requests, self._tls = {}, [], tls
        self.hung_up, self.closing = threading.Event(), threading.Event()

    def server_bind(self):
        """HTTPServer's own would ask DNS for this machine's name."""
        self.socket.bind(self.server_address)
        self.port = self.socket.getsockname()[1]

    def finish_request(self, request, client_address):
        with suppress(OSError), self._secure(request) as connection:
            super().finish_request(connection, client_address)

    def _secure(self, connection):
        return self._tls.wrap_socket(connection, server_side=True) if self._tls else connection


@contextmanager
def web_host(tls=None):
    with Host(tls) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()


class Internet:
    """Whatever address is dialled, the connection goes to `port` on loopback."""

    def __init__(self, port):
        self.names = {"cdn.test": [PUBLIC]}
        self.down = set()
        self.asked, self.dialled = [], []
        self._port = port

    def network(self, **others):
        return NetworkAccess(**{"resolve": self.resolve, "connect": self.connect, **others})

    def resolve(self, name):
        self.asked.append(name)
        if name not in self.names:
            raise socket.gaierror
        return [ip_address(address) for address in self.names[name]]

    def connect(self, address, port, limits):
        self.dialled.append((str(address), port))
        if str(address) in self.down:
            raise ConnectionRefusedError
        return connect_to(ip_address("127.0.0.1"), self._port, limits)
