import base64
import dataclasses
import datetime
import io
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image

from handrail.core.errors import ErrorCode, HandrailError
from handrail.runtimes.handler.results import render_result


@dataclasses.dataclass
class Label:
    score: float


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (None, "null"),
        ('{"é": 1}', r'"{\"é\": 1}"'),
        ((math.nan, math.inf, np.float32("nan")), "[null,null,null]"),
        ([np.float32(0.1), np.float64(0.1), np.int64(3), np.True_], "[0.1,0.1,3,true]"),
        (np.array([[0.1, 0.2], [0.3, 0.4]], "float32").T, "[[0.1,0.3],[0.2,0.4]]"),
        ({np.int64(1): torch.tensor([0.5], dtype=torch.bfloat16)}, '{"1":[0.5]}'),
        ([Label(np.float32(0.7)), datetime.date(2020, 1, 2)], '[{"score":0.7},"2020-01-02"]'),
    ],
)
def test_a_result_becomes_compact_json(result, text):
    assert render_result(result).body.decode() == text


def test_a_picture_becomes_a_base64_png():
    body = render_result({"mask": Image.new("RGB", (2, 1), (1, 2, 3))}).body
    picture = Image.open(io.BytesIO(base64.b64decode(json.loads(body)["mask"])))
    assert (picture.format, picture.size, picture.getpixel((1, 0))) == ("PNG", (2, 1), (1, 2, 3))


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        ({"a": {1}}, "type set"),
        ([b"x"], "type bytes"),
        (["\ud800"], "surrogates"),
        (endless(), "recursion"),
        (Image.new("CMYK", (1, 1)), "CMYK"),
    ],
)
def test_a_result_that_json_cannot_hold_is_the_handlers_error(result, reason):
    with pytest.raises(HandrailError, match=reason) as caught:
        render_result(result)
    assert caught.value.code is ErrorCode.USER_CODE
