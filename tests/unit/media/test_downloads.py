"""What a download may cost, and how a host's faults are told. Every host is a mock on loopback."""

import gzip
import itertools
import shutil
import socket
import ssl
import subprocess
import threading
import time
import tracemalloc

import pytest

from handrail.core import limits
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Media, Modality
from handrail.core.specs import FetchPolicy
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess
from tests.unit.media.hosts import PUBLIC, Internet, answer, web_host

MIB = 2**20
URL = "http://cdn.test/a"
OPEN_ENDED = b"HTTP/1.1 200 OK\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
GZIPPED = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
FRAMINGS = {
    "length": answer,
    "until closed": lambda body: OPEN_ENDED + body,
    "chunked": lambda body: CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body),
    "gzip": lambda body: GZIPPED + gzip.compress(body),
}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCHED_IMAGE_BYTES", MIB)
    monkeypatch.setattr(limits, "MAX_MEDIA_BYTES", 2 * MIB)
    monkeypatch.setattr(limits, "MAX_FETCHED_BYTES", 3 * MIB)


def drip(opening):
    yield opening
    while True:
        time.sleep(0.005)
        yield b"x"


@pytest.mark.usefixtures("internet")
def test_only_urls_are_replaced_and_proxies_are_ignored(host, monkeypatch):
    host.pages["/a"] = answer(b"clip")
    inline = Media(Modality.IMAGE, b"picture", one_tile=True)
    linked = Media(Modality.VIDEO, b"", f"http://127.0.0.1:{host.port}/a", fps=2, max_frames=3)
    with web_host() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        fetched = Fetcher(FetchPolicy((f"127.0.0.1:{host.port}",)), NetworkAccess()).fetch(
            [inline, linked], lambda: False
        )
    assert fetched == [inline, Media(Modality.VIDEO, b"clip", fps=2, max_frames=3)]
    assert proxy.requests == []


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize(("modality", "mib"), [(Modality.IMAGE, 1), (Modality.VIDEO, 2)])
def test_a_file_may_reach_its_limit_but_not_pass_it(fetch, host, framing, modality, mib):
    body = bytes(range(256)) * (mib * MIB // 256)
    host.pages = {"/a": FRAMINGS[framing](body), "/b": FRAMINGS[framing](body + b"!")}
    with pytest.raises(HandrailError, match=f"{modality.value} .* limit of {mib} MiB") as raised:
        fetch("http://cdn.test/b", modality=modality)
    assert raised.value.code is ErrorCode.TOO_LARGE
    assert fetch(URL, modality=modality) == [body]


def test_the_urls_of_a_request_share_a_limit(fetch, host):
    host.pages = {"/a": answer(bytes(MIB)), "/b": answer(b"!")}
    assert len(fetch(URL, URL, URL)) == 3
    with pytest.raises(HandrailError, match="together hold more than 3 MiB"):
        fetch(URL, URL, URL, "http://cdn.test/b")


def test_a_declared_length_is_refused_without_waiting_for_the_body(fetch, host):
    host.pages["/a"] = drip(answer(Content_Length=MIB + 1))
    with pytest.raises(HandrailError, match="limit of 1 MiB"):
        fetch(URL)


@pytest.mark.parametrize(
    ("opening", "piece"),
    [
        pytest.param(OPEN_ENDED, bytes(2**16), id="body"),
        pytest.param(CHUNKED + b"-1\r\n", bytes(2**16), id="negative chunk"),
        pytest.param(GZIPPED, gzip.compress(bytes(64 * MIB)), id="bomb"),
        pytest.param(GZIPPED + gzip.compress(b"")[:10], b"\0\0\0\xff\xff" * 9999, id="empty blocks"),
        pytest.param(b"", b"HTTP/1.1 100 Continue\r\nX: " + b"x" * 60000 + b"\r\n\r\n", id="preambles"),
    ],
)
def test_a_flood_is_cut_off_in_bounded_memory(fetch, host, opening, piece):
    host.pages["/a"] = itertools.chain([opening], itertools.repeat(piece))
    tracemalloc.start()
    try:
        with pytest.raises(HandrailError, match=r"limit of 1 MiB|damaged"):
            fetch(URL)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert host.hung_up.wait(30)


@pytest.mark.parametrize("opening", [b"HTTP/1.1 200 OK\r\nX: ", OPEN_ENDED, CHUNKED + b"1;"])
def test_the_deadline_holds_against_a_drip(fetch, host, monkeypatch, opening):
    monkeypatch.setattr(limits, "FETCH_IMAGE_TIMEOUT_S", 0.2)
    host.pages["/a"] = drip(opening)
    with pytest.raises(HandrailError, match=r"Fetching the image took more than 0\.2 s"):
        fetch(URL)


def test_the_urls_of_a_request_share_a_deadline(fetch, host, monkeypatch):
    monkeypatch.setattr(limits, "FETCH_TIMEOUT_S", 0.2)
    host.pages["/a"] = drip(OPEN_ENDED)
    with pytest.raises(HandrailError, match=r"more than 0\.2 s in all"):
        fetch(URL)


def test_cancelling_hangs_up_on_the_host(fetch, host):
    host.pages["/a"] = drip(OPEN_ENDED)
    with pytest.raises(HandrailError, match="cancelled"):
        fetch(URL, is_cancelled=lambda: bool(host.requests))
    assert host.hung_up.wait(30)


def test_cancelling_does_not_wait_for_the_resolver(fetch, internet):
    asked, released = threading.Event(), threading.Event()

    def stall(name):
        asked.set()
        released.wait(30)
        return []

    with pytest.raises(HandrailError, match="cancelled"):
        fetch(URL, network=internet.network(resolve=stall), is_cancelled=asked.is_set)
    released.set()


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_deadline_holds_against_a_host_that_says_nothing(fetch, monkeypatch, scheme):
    monkeypatch.setattr(limits, "FETCH_IMAGE_TIMEOUT_S", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(HandrailError, match="took more"):
        fetch(f"{scheme}://cdn.test/a", network=Internet(silent.getsockname()[1]).network())


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (answer(b"secret", status=404), "answered with status 404"),
        (answer(b"secret", status=206), "answered with status 206"),
        (answer(b"secret", Content_Length=7), "sent an answer that is damaged or cut short"),
        (answer(b"secret", Content_Encoding="gzip"), "sent an answer that is damaged or cut short"),
        (answer(b"secret", Content_Encoding="br"), "used a compression other than gzip"),
        (CHUNKED + b"secret\r\n", "sent an answer that is damaged or cut short"),
        (b"secret\r\n", "sent an answer that is damaged or cut short"),
        (b"", "sent an answer that is damaged or cut short"),
    ],
)
def test_a_fault_of_the_host_is_a_client_error_that_quotes_nothing(fetch, host, page, cause):
    host.pages["/a"] = page
    with pytest.raises(HandrailError) as raised:
        fetch(URL)
    assert (raised.value.message, raised.value.code) == (
        f"The media host cdn.test {cause}.",
        ErrorCode.INVALID,
    )


def test_an_unknown_name_and_a_closed_port_are_told_apart(fetch):
    with pytest.raises(HandrailError, match=r"nowhere\.test cannot be found"):
        fetch("http://nowhere.test/a")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(HandrailError, match="accepts no connection"):
            fetch(URL, network=Internet(unheard.getsockname()[1]).network())


@pytest.mark.skipif(not shutil.which("openssl"), reason="the certificate is made by openssl")
def test_a_certificate_must_be_trusted_and_name_the_host_of_the_url(fetch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=DNS:cdn.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with web_host(tls) as host:
        host.pages["/a"] = answer(bytes(MIB))
        internet = Internet(host.port)
        internet.names["other.test"] = [PUBLIC]
        trusting = internet.network(trust=lambda: ssl.create_default_context(cafile=certificate))
        assert fetch("https://cdn.test/a", network=trusting) == [bytes(MIB)]
        assert internet.dialled == [(PUBLIC, 443)]
        with pytest.raises(HandrailError, match="cannot be trusted: Hostname mismatch"):
            fetch("https://other.test/a", network=trusting)
        with pytest.raises(HandrailError, match=r"cannot be trusted: self.signed"):
            fetch("https://cdn.test/a", network=internet.network())
        assert len(host.requests) == 1
