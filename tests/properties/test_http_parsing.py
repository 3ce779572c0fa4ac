"""Requests are read alike however their bytes are cut, and spoilt ones raise nothing but a refusal."""

from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from handrail.server.http.parsing import RefusalError, RequestParser
from tests.support.mutations import changed_bytes, in_pieces

EXTRAS = [b"", b"Expect: 100-continue\r\n", b"Connection: Upgrade\r\nUpgrade: h2c\r\n", b"X-Empty:\r\n"]


class Recorder:
    """Insists on the order of calls that a connection relies on."""

    def __init__(self):
        self.requests = []
        self._open = None

    def begin_request(self):
        assert self._open is None

    def take_head(self, scope, *, keeps_alive):
        assert self._open is None
        assert scope["path"].startswith("/")
        self._open = (scope["method"], scope["path"], bytearray())

    def take_body(self, piece):
        self._open[2].extend(piece)

    def end_request(self):
        assert self._open
        self.requests.append(self._open)
        self._open = None


def read(pieces):
    recorder = Recorder()
    parser = RequestParser(recorder, {})
    try:
        for piece in pieces:
            parser.feed(piece)
    except RefusalError as refusal:
        return recorder.requests, refusal
    return recorder.requests, None


@st.composite
def requests(draw):
    """What it means, and its bytes."""
    method, path = draw(st.sampled_from(["GET", "POST", "PUT"])), "/" + draw(st.text(max_size=5))
    chunks = draw(st.lists(st.binary(min_size=1, max_size=9), max_size=3))
    body, origin = b"".join(chunks), draw(st.sampled_from(["", "http://127.0.0.1"]))
    head = f"{method} {origin}{quote(path)}?a=b HTTP/1.1\r\nHost: a\r\n".encode() + draw(
        st.sampled_from(EXTRAS)
    )
    if draw(st.booleans()):
        rest = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    else:
        framed = b"".join(b"%x;a=b\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
        rest = b"Transfer-Encoding: chunked\r\n\r\n%b0\r\nTrailer: a\r\n\r\n" % framed
    return (method, path, body), head + rest


pipelines = st.lists(requests(), min_size=1, max_size=3)


@given(pipelines, st.data())
def test_requests_are_read_alike_however_they_are_cut(pipeline, data):
    meanings, texts = zip(*pipeline, strict=True)
    assert read(data.draw(in_pieces(b"".join(texts)))) == (list(meanings), None)


@given(pipelines, st.data())
def test_spoilt_requests_are_read_or_refused(pipeline, data):
    spoilt = data.draw(changed_bytes(b"".join(text for _, text in pipeline)))
    whole, refusal = read([spoilt])
    assert read(data.draw(in_pieces(spoilt)))[0] == whole
    if refusal:
        assert 400 <= refusal.status < 500
        assert "callback" not in refusal.message  # how httptools reports an exception of ours


@given(requests(), st.data())
def test_a_repeated_head_is_read_as_a_new_one_would_be(request, data):
    """Each piece comes alone, as a whole request would. The others are spoilt, or have other last bytes."""
    text = (
        data.draw(st.sampled_from([b"", b"\r\n"])) + request[1] + data.draw(st.sampled_from([b"", b"\r\n"]))
    )
    refilled = st.binary(min_size=1, max_size=9).map(lambda end: text[: -len(end)] + end)
    pieces = [text, *data.draw(st.lists(st.just(text) | refilled | changed_bytes(text), max_size=4))]
    (apart, refusal), (together, due_refusal) = read(pieces), read([b"".join(pieces)])
    assert (apart, bool(refusal)) == (together, bool(due_refusal))
