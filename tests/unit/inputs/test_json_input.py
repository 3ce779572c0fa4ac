import math

import pytest

from handrail.core.errors import HandrailError
from handrail.inputs.json_text import parse_json


def test_a_byte_order_mark_is_skipped():
    assert parse_json(memoryview('{"a": "é"}'.encode("utf-8-sig"))) == {"a": "é"}


def test_nan_is_read_only_when_allowed():
    assert math.isnan(parse_json(b"NaN", allow_nan=True))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        pytest.param(b"", "is empty", id="empty"),
        pytest.param(b'{"a":\n}', "line 2 column 1", id="syntax"),
        pytest.param(b'"caf\xe9"', "byte 4 is not UTF-8", id="latin-1"),
        pytest.param(b"[NaN]", "NaN is not a JSON number", id="nan"),
        pytest.param(b"[" * 200_000, "nested too deeply", id="deep"),
        pytest.param(b"9" * 5000, "not valid JSON", id="digits"),
    ],
)
def test_a_bad_body_is_told_why(body, reason):
    with pytest.raises(HandrailError, match=reason):
        parse_json(body)
