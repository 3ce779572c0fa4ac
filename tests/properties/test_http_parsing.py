"""Requests are read alike however their bytes are cut, and spoilt ones raise nothing but a refusal."""

from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from handrail.server.http.parsing import RefusalError, RequestParser
from tests.support.mutations import changed_bytes, in_pieces

EXTRAS = [b"", b"Expect: 100-continue\r\n", b"Connection: Upgrade\r\nUpgrade: h2c\r\n", b"X-Empty:\r\n"]


def read(pieces):
    parser, refusal = RequestParser("", ""), None
    try:
        for piece in pieces:
            parser.feed(piece)
    except RefusalError as error:
        refusal = error
    assert all(one.request.path.startswith("/") for one in parser.requests)
    assert all(one.is_whole for one in list(parser.requests)[:-1])
    whole = (one for one in parser.requests if one.is_whole)
    return [(one.request.method, one.request.path, b"".join(one.pieces)) for one in whole], refusal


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
        assert 400 <= refusal.status < 500 or (refusal.status, "coding" in refusal.message) == (501, True)
        assert "callback" not in refusal.message  # how httptools reports an exception of ours
