import base64
import collections
import dataclasses
import datetime
import enum
import io
import json
import math
import uuid

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.worker.runtimes.handler.results import render_result

PICTURE = Image.new("RGB", (2, 1), (1, 2, 3))
WAV = b"RIFF\x24\x00\x00\x00WAVEfmt "


@dataclasses.dataclass
class Label:
    score: float
    _private: int = 0

    def __post_init__(self):
        self.added_later = True


@dataclasses.dataclass(slots=True)
class Slotted:
    score: float
    _private: int = 0


def reordered():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    return ordered


def at_offset(seconds):
    return datetime.datetime(5, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(seconds=seconds)))


def assert_as_in_the_container(result):
    expected = orjson.dumps(result, option=orjson.OPT_SERIALIZE_NUMPY)
    assert render_result(result).body.split(b",") == expected.split(b",")  # split, for a readable difference


@pytest.mark.parametrize(
    "result",
    [
        None,
        '{"é": 1}',
        "".join(map(chr, range(0x2100))) + "😀",
        (math.nan, math.inf, -0.0, np.float32("nan"), 2**64 - 1, -(2**63)),
        [np.float32(0.1), np.float64(1e-7), np.float16(0.1), np.uint64(2**63), np.True_, np.str_("a")],
        [np.zeros((2, 0)), np.zeros((0, 2), "float32"), np.eye(2, dtype=bool), np.eye(2, dtype="int8")],
        [np.datetime64("2021-03"), np.array(["2021-03-04T05:06:07.123456789"], "datetime64[ns]")],
        [Label(np.float32(0.7)), Slotted(0.5), reordered(), collections.Counter("aab"), uuid.UUID(int=5)],
        [datetime.date(2020, 1, 2), datetime.time(1, 2, 3, 4000), datetime.datetime(2020, 1, 2, 3, 4, 5, 6)],
        [at_offset(seconds) for seconds in (0, 19800, -1800, 3629, 3630, -3630)],
        [enum.Enum("A", {"x": [1.5]}).x, enum.IntEnum("B", "x").x, enum.StrEnum("C", "x").x],
    ],
    ids=lambda result: ascii(result)[:30],
)
def test_a_result_has_the_bytes_that_inference_endpoints_gives(result):
    assert_as_in_the_container(result)


@pytest.mark.parametrize("width", [2, 4, 8])
def test_floats_of_every_magnitude_have_those_bytes(width):
    random = np.random.default_rng(0)
    assert_as_in_the_container(np.frombuffer(random.bytes(width * 50_000), f"f{width}"))
    with np.errstate(over="ignore"):
        powers = np.concatenate([10.0 ** np.arange(-45, 39), 2.0 ** np.arange(-149, 128)]).astype(f"f{width}")
    assert_as_in_the_container([powers, np.nextafter(powers, powers.dtype.type(0)), -powers, powers.tolist()])


@settings(deadline=None, database=None, derandomize=True)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=20,
    )
)
def test_any_plain_value_has_those_bytes(result):
    assert_as_in_the_container(result)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (np.array([[0.1, 0.2], [0.3, 0.4]], "float32").T, "[[0.1,0.3],[0.2,0.4]]"),
        ([np.array(1.5), np.array(["a"]), np.array([{}, None])], '[1.5,["a"],[{},null]]'),
        ([np.longdouble(1), np.ma.array([1.0, 2.0], mask=[0, 1])], "[1.0,[1.0,null]]"),
        ({np.int64(1): 2**70, None: b"abc"}, f'{{"1":{2**70},"null":"YWJj"}}'),
        ([collections.UserDict(a=1), collections.namedtuple("Pair", "a b")(1, 2)], '[{"a":1},[1,2]]'),
    ],
)
def test_what_inference_endpoints_refuses_is_written_too(result, text):
    assert render_result(result).body.decode() == text


def test_tensors_become_lists():
    import torch

    result = [
        torch.tensor([[0.1, 0.2]], requires_grad=True).T,
        torch.tensor([0.5], dtype=torch.bfloat16),
        torch.tensor(1 / 3, dtype=torch.float64),
        torch.tensor([2**40]),
    ]
    assert render_result(result).body == b"[[[0.1],[0.2]],[0.5],0.3333333333333333,[1099511627776]]"


def test_a_picture_becomes_a_base64_png():
    picture = Image.open(
        io.BytesIO(base64.b64decode(json.loads(render_result({"mask": PICTURE}).body)["mask"]))
    )
    assert (picture.format, picture.size, picture.getpixel((1, 0))) == ("PNG", (2, 1), (1, 2, 3))


@pytest.mark.parametrize(
    ("accept", "name"),
    [
        *((f"image/{name}", name) for name in ("png", "jpeg", "tiff", "bmp", "gif", "webp")),
        ("image/jpg", "jpeg"),
        ("image/x-image", "png"),
        ("text/html, Image/WebP, application/json", "webp"),
        ("application/json;q=0.5, image/*", "png"),
        ("application/json;q=0, image/png;q=0, */*", "jpeg"),
    ],
)
def test_a_picture_is_encoded_as_the_client_asks(accept, name):
    answer = render_result(PICTURE, accept)
    assert (answer.content_type, Image.open(io.BytesIO(answer.body)).format) == (
        f"image/{name}",
        name.upper(),
    )


@pytest.mark.parametrize(
    ("result", "accept", "content_type", "body"),
    [
        (WAV, "", "audio/wav", WAV),
        (bytearray(WAV), "audio/x-wav", "audio/wav", WAV),
        (WAV, "application/octet-stream", "application/octet-stream", WAV),
        (b"abc", "*/*", "application/octet-stream", b"abc"),
        (b"abc", "application/json, */*", "application/json", b'"YWJj"'),
        ([1], "image/png, application/*", "application/json", b"[1]"),
        ([1], "application/json; charset=UTF-8", "application/json; charset=UTF-8", b"[1]"),
    ],
)
def test_the_answer_is_labelled_as_what_it_is(result, accept, content_type, body):
    answer = render_result(result, accept)
    assert (answer.content_type, answer.body) == (content_type, body)


@pytest.mark.parametrize(
    ("result", "accept"), [([PICTURE], "image/png"), (WAV, "audio/flac"), (1, "application/json;q=0")]
)
def test_a_type_that_the_result_cannot_take_is_refused(result, accept):
    with pytest.raises(HandrailError, match=f"answers in .*application/json, not {accept}"):
        render_result(result, accept)


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("result", "accept", "reason"),
    [
        ({"a": {1}}, "", "type set"),
        ({(1, 2): 3}, "", "key of type tuple"),
        ([(item for item in ())], "", "type generator"),
        (["\ud800"], "", "surrogates"),
        (endless(), "", "recursion"),
        (Image.new("CMYK", (1, 1)), "", "CMYK"),
        (Image.new("RGBA", (1, 1)), "image/jpeg", "as JPEG.*RGBA"),
    ],
)
def test_a_result_that_cannot_be_written_is_the_handlers_error(result, accept, reason):
    with pytest.raises(HandrailError, match=reason) as caught:
        render_result(result, accept)
    assert caught.value.code is ErrorCode.USER_CODE
