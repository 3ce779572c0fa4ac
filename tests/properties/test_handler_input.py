"""What a handler is called with, from JSON, text and forms."""

import json
from contextlib import suppress
from urllib.parse import urlencode

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.requests import HandlerRequest
from handrail.worker.runtimes.handler.bodies import parse_body
from tests.support.mutations import changed_bytes, changed_json

FORM = "application/x-www-form-urlencoded"
PARTS = (
    b'--b\r\nContent-Disposition: form-data; name="a"\r\nContent-Type: text/plain; charset=utf-8\r\n\r\nx\r\n'
    b"--b\r\nContent-Disposition: form-data; name*=utf-8''%C3%A9; filename*0*=utf-8''f; filename*1=g\r\n"
    b"Content-Transfer-Encoding: binary\r\n\r\nGIF\r\n--b--\r\n"
)
CHARSETS = [
    "utf-16",
    "utf-7",
    "latin-1",
    "hex",
    "rot13",
    "idna",
    "unicode_escape",
    "undefined",
    "\0",
    "é",
    "",
]
LABELLED = [
    ("multipart/form-data; boundary=b", PARTS),
    ("multipart/form-data; boundary*=utf-8''b", PARTS),
    (f"{FORM}; charset=utf-8", b"a=%C3%A9&a=2&b="),
    ("text/plain; charset*=utf-8''utf-8", "é".encode()),
    ("image/gif", b"GIF89a\1\0\1\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"),
    ("", '{"inputs": "é"}'.encode("utf-16")),
]

names = st.text("abcé_ -", min_size=1, max_size=4)
plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def parse(body, content_type, task=""):
    return parse_body(HandlerRequest(memoryview(body), content_type), task)


@given(
    plain_values,
    st.sampled_from(["application/json", "text/plain", FORM, ""]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_json_arrives_equal_under_any_label_and_mark(value, label, encoding):
    body = json.dumps({"inputs": value}, ensure_ascii=False).encode(encoding)
    assert parse(body, label) == {"inputs": value}


@given(
    st.dictionaries(names, st.text().filter(lambda text: text[:1] != "\ufeff"), min_size=1, max_size=3),
    st.binary(),
)
def test_a_forms_fields_arrive_equal(fields, data):
    assert parse(urlencode(fields).encode(), FORM) == {"inputs": fields}
    data = b"\r\n--" + data  # like a boundary, and like no image
    request = httpx.Request("POST", "http://127.0.0.1/", data=fields, files={"file": ("f.bin", data)})
    assert parse(request.read(), request.headers["content-type"]) == {"inputs": fields | {"file": data}}


@given(
    changed_json({"inputs": "AAAA", "parameters": {"a": [1.5]}}),
    st.sampled_from(["", "audio-classification"]),
)
def test_spoilt_json_is_read_or_refused(body, task):
    with suppress(HandrailError):
        assert parse(body, "application/json", task).keys() & {"inputs", "instances"}


@given(st.sampled_from(LABELLED), st.sampled_from(CHARSETS), st.data())
def test_a_spoilt_body_or_label_is_read_or_refused(labelled, charset, data):
    label, body = labelled
    assert parse(body, label)["inputs"]
    cases = [
        (data.draw(changed_bytes(body)), label),
        (body, data.draw(changed_bytes(label.encode())).decode("latin-1")),
        (body.replace(b"utf-8", charset.encode()), label),
        (body, label.replace("utf-8", charset)),
    ]
    for case in cases:
        with suppress(HandrailError):
            assert parse(*case).keys() & {"inputs", "instances"}


@pytest.mark.parametrize(
    "parameter", ["*=idna''b", "*=a%00''b", "*=b; {0}*0=b", f"*{'9' * 5000}=b"], ids=range(4)
)
def test_a_wrongly_encoded_parameter_is_refused(parameter):
    label = f"multipart/form-data; boundary{parameter.format('boundary')}"
    part = PARTS.replace(b'name="a"', f"name{parameter.format('name')}".encode())
    for case in ((PARTS, label), (part, "multipart/form-data; boundary=b")):
        with pytest.raises(HandrailError, match="wrongly encoded"):
            parse(*case)
