import socket

import pytest

from handrail.core.requests import Media, Modality
from handrail.core.specs import FetchPolicy
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from tests.unit.media.hosts import Internet, web_host


@pytest.fixture(scope="module")
def decoders():
    pool = Decoders()
    yield pool
    pool.close()


@pytest.fixture
def host():
    with web_host() as started:
        yield started


@pytest.fixture
def internet(host, monkeypatch):
    """Even code that went around the fake network could neither ask DNS nor leave loopback."""

    def refuse(*arguments, **options):
        pytest.fail("the system's resolver was asked")

    def on_loopback(connect):
        def guarded(self, address):
            if address[0] != "127.0.0.1":
                pytest.fail(f"{address} was dialled")
            return connect(self, address)

        return guarded

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, on_loopback(getattr(socket.socket, name)))
    return Internet(host.port)


@pytest.fixture
def fetch(internet):
    def fetch(*urls, modality=Modality.IMAGE, network=None, is_cancelled=lambda: False, **policy):
        fetcher = Fetcher(FetchPolicy(**policy), network or internet.network())
        return [
            item.data for item in fetcher.fetch([Media(modality, b"", url) for url in urls], is_cancelled)
        ]

    return fetch
