"""A stand-in for the Hugging Face Hub on loopback, for the real client to talk to."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

TOKEN = "hf_accepted"
SLOW = b"slow"  # stands for a gigabyte that takes most of a minute

_PATH = re.compile(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(tree|resolve|revision)/[^/?]+/?([^?]*))?")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repo_id, action, name = (
            match.groups() if (match := _PATH.match(unquote(self.path))) else (None, None, None)
        )
        self.server.requests.append(self.path)
        while action in self.server.unanswered and not self.server.closing.wait(0.02):
            pass
        if self.server.is_silent:
            self.server.closing.wait()
        elif self.server.refusal or name in self.server.withheld:
            self._send(self.server.refusal or 403, b"")
        elif (files := self.server.repositories.get(repo_id)) is None:
            self._send(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif action == "tree":
            rows = [
                {"type": "file", "path": path, "size": _size(data), "oid": _hash(data)}
                for path, data in files.items()
            ]
            self._send(200, json.dumps(rows).encode())
        elif action != "resolve":
            siblings = [{"rfilename": path} for path in files]
            self._send(200, json.dumps({"id": repo_id, "sha": _commit(files), "siblings": siblings}).encode())
        elif "gated" in repo_id and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self._send(403, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.append(name)
            self._send(200, files[name], {"ETag": f'"{_hash(files[name])}"', "X-Repo-Commit": _commit(files)})

    do_HEAD = do_GET  # noqa: N815

    def _send(self, status, data, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": _size(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        with suppress(OSError):
            self.end_headers()
            if self.command == "GET" and data is not SLOW:
                self.wfile.write(data)
            while self.command == "GET" and data is SLOW and not self.server.closing.wait(0.05):
                self.wfile.write(bytes(2**20))

    def log_message(self, *arguments):
        pass


def _size(data):
    return 10**9 if data is SLOW else len(data)


def _hash(data):
    return sha1(data).hexdigest()


def _commit(files):
    return _hash(repr(files).encode())


@contextmanager
def mock_hub(repositories, home):
    """Those with "gated" in their ids need TOKEN. The server's `env` points a client at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.fetched, server.closing = repositories, [], threading.Event()
        server.requests, server.withheld, server.is_silent, server.refusal = [], set(), False, None
        server.unanswered = set()  # of "tree" and "resolve"
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
