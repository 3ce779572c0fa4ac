import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import ModelInfo, ModelKind
from handrail.protocols.kserve.bodies import parse_infer, render_infer


def body(**change):
    return json.dumps(
        {"inputs": [{"name": "X", "datatype": "INT8", "shape": [1], "data": [1]} | change]}
    ).encode()


def echo(data, json_length=None):
    call = parse_infer(data, json_length)
    return render_infer(ModelInfo("net", ModelKind.TRITON), call, TensorResult(call.request.inputs)).body


def test_nan_and_infinity_stay_bare_words():
    assert b'"data":[NaN,-Infinity,1.0]' in echo(
        body(datatype="FP32", shape=[3], data=[float("nan"), -1e999, 1])
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b'{"inputs": [', "not valid JSON"),
        (b'{"inputs": [], "id": "\xff"}', "not UTF-8"),
        (b'{"inputs": [{"data": ' + b"[" * 200_000, "nested too deeply"),
        (b"{}", "`inputs`"),
        (b'{"inputs": [], "id": 5}', "$.id"),
        (b'{"inputs": [], "parameters": {"deep": {}}}', "'deep' must be"),
        (body(data=[128]), "outside the range of INT8"),
        (body(datatype="UINT64", data=[2**64]), "outside the range of UINT64"),
        (body(datatype="FP32", data=[1e39]), "outside the range of FP32"),
        (body(data=[1.5]), "holds a decimal number"),
        (body(data=[True]), "holds a boolean"),
        (body(data=[[1], 2]), "unevenly nested"),
        (body(datatype="BOOL"), "holds an integer"),
        (body(datatype="BYTES", data=["\ud800"]), "surrogate"),
        (body(datatype="FP16"), "send it as binary"),
        (body(datatype="FLOAT"), "'FLOAT', which is none of"),
        (body(data=[1, 2]), "has 2 values; shape [1] needs 1"),
        (body(shape=[-1]), "shape[0]"),
        (body(data=None), "needs either 'data' or"),
        (body(parameters={"binary_data_size": 1}), "1 bytes, but 0 follow"),
        (body(parameters={"shared_memory_region": "r"}), "does not support shared_memory_region"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_body_says_what_is_wrong(data, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        parse_infer(data, None)


@pytest.mark.parametrize(
    ("length", "cause"),
    [("-1", "must count"), ("many", "must count"), ("9999", "must count"), ("0", "raw binary")],
)
def test_a_wrong_json_length_is_refused(length, cause):
    with pytest.raises(HandrailError, match=cause):
        parse_infer(body(), length)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("binary_data_size"), inner),
)


@settings(deadline=None, database=None)
@given(
    st.sampled_from(["BOOL", "UINT8", "INT64", "FP32", "FP64", "BYTES"]),
    st.dictionaries(st.sampled_from(["name", "shape", "data", "parameters"]), _VALUES, max_size=2),
)
def test_any_json_is_answered_or_refused(datatype, change):
    with suppress(HandrailError):
        assert json.loads(echo(body(datatype=datatype, **change)))["outputs"][0]["datatype"] == datatype
