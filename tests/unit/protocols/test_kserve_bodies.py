import json
import math
import random
import re
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.tensors import ELEMENT_BYTES, Tensor, pack_strings
from handrail.protocols.kserve.bodies import count_json_bytes, parse_infer, parse_raw, render_infer
from handrail.protocols.kserve.json_text import parse_document
from tests.unit.protocols.invented import signature, spec


def body(**change):
    return json.dumps(
        {"inputs": [{"name": "X", "datatype": "INT8", "shape": [1], "data": [1]} | change]}
    ).encode()


def echo(data):
    call = parse_infer(data, len(data))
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
        (body(datatype="BF16"), "send it as binary"),
        (b'{"inputs": [], "outputs": [{"name": "X", "parameters": {"classification": -1}}]}', ">= 0"),
        (body(datatype="FLOAT"), "'FLOAT', which is none of"),
        (body(data=[1, 2]), "has 2 values; shape [1] needs 1"),
        (body(shape=[-1]), "shape[0]"),
        (body(data=None), "needs either 'data' or"),
        (body(parameters={"binary_data_size": 1}), "1 bytes, but 0 follow"),
        (body(parameters={"shared_memory_region": "r"}), "beside its shared_memory_region"),
        (body(parameters={"shared_memory_offset": 0}), "needs both shared_memory_region and"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_body_says_what_is_wrong(data, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        parse_infer(data, len(data))


@pytest.mark.parametrize("length", ["-1", "many", "9999", ""])
def test_a_wrong_json_length_is_refused(length):
    with pytest.raises(HandrailError, match="must count"):
        count_json_bytes(body(), length.encode())


@pytest.mark.parametrize(
    ("datatype", "values"),
    [
        ("INT32", list(range(70_000))),
        ("FP64", [0.5] * 69_999 + [math.inf]),
        ("BYTES", ["null", "é"] * 35_000),
    ],
    ids=["integers", "floats", "strings"],
)
def test_a_tensor_of_several_slices_keeps_every_value(datatype, values):
    answer = json.loads(echo(body(datatype=datatype, shape=[70_000], data=values)))
    assert answer["outputs"][0]["data"] == values


def test_an_id_with_half_a_surrogate_pair_is_echoed():
    assert json.loads(echo(rb'{"inputs": [], "id": "\ud800"}'))["id"] == "\ud800"


@pytest.mark.parametrize("leaf", ["0", '"[[[{{"', r'"\"[[["', r'"\\"', '"]]]"', '""'])
def test_nesting_stops_at_a_hundred_levels_and_strings_do_not_count(leaf):
    def nested(depth):
        return (f"[{leaf}," * (depth - 1) + f'{{"k":{leaf}}}' + "]" * (depth - 1)).encode()

    assert parse_document(nested(100), list) == json.loads(nested(100))
    with pytest.raises(HandrailError, match="limit is 100 levels"):
        parse_document(nested(101), list)


def test_many_shallow_lists_are_not_deep():
    assert parse_document(json.dumps([[1]] * 500).encode(), list) == [[1]] * 500


@pytest.mark.parametrize(
    ("tensors", "shape", "data"),
    [
        (signature(spec("X", "INT16", 2, -1)), (2, 3), b"twelve bytes"),
        (signature(spec("X", "BF16", -1, -1), max_batch_size=4), (1, 6), b"twelve bytes"),
        (signature(spec("X", "FP32", 3)), (3,), b"twelve bytes"),
        (signature(spec("X", "BYTES", -1, 1), max_batch_size=4), (1, 1), b"\x0c\0\0\0twelve bytes"),
    ],
)
def test_a_raw_body_takes_its_shape_from_the_model(tensors, shape, data):
    call = parse_raw(b"twelve bytes", tensors)
    assert call.request.inputs == (Tensor("X", tensors.inputs["X"].datatype, shape, data),)
    assert call.binary_by_default


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        ([spec("X", "INT8", -1), spec("Y", "INT8", -1)], "this one has 2"),
        ([spec("X", "INT8", -1, -1)], "only one size"),
        ([spec("X", "FP64", -1)], "not a multiple of 8"),
        ([spec("X", "BYTES", 2)], "one BYTES element"),
    ],
)
def test_a_raw_body_that_fits_no_shape_is_refused(specs, cause):
    with pytest.raises(HandrailError, match=cause):
        parse_raw(b"twelve bytes", signature(*specs))


def random_request(dice):
    """The JSON, the binary part, and the tensors that they stand for."""
    entries, tail, tensors = [], b"", []
    for index in range(dice.randint(1, 5)):
        datatype = dice.choice([*ELEMENT_BYTES, "BYTES"])
        shape = tuple(dice.randint(0, 3) for _ in range(dice.randint(0, 3)))
        entry, count = {"name": f"é{index}", "datatype": datatype, "shape": shape}, math.prod(shape)
        if datatype == "BYTES":
            data = pack_strings(dice.randbytes(dice.randint(0, 5)) for _ in range(count))
        else:
            data = dice.randbytes(count * ELEMENT_BYTES[datatype])
        if datatype in ("INT16", "UINT64") and dice.random() < 0.7:
            entry["data"] = struct.unpack(f"<{count}{'h' if datatype == 'INT16' else 'Q'}", data)
        else:
            entry["parameters"] = {"binary_data_size": len(data)}
            tail += data
        entries.append(entry)
        tensors.append(Tensor(entry["name"], datatype, shape, data))
    return json.dumps({"inputs": entries}, ensure_ascii=False).encode(), tail, tuple(tensors)


def test_binary_tensors_are_cut_exactly_where_their_sizes_say():
    dice = random.Random(5)
    for _ in range(500):
        head, tail, tensors = random_request(dice)
        assert parse_infer(head + tail, len(head)).request.inputs == tensors
        misfits = [(head + tail + b"\0", len(head)), (head + tail, len(head) - 1)]
        if tail:
            misfits += [(head + tail[:-1], len(head)), (head + tail, len(head) + 1)]
        for data, json_bytes in misfits:
            with pytest.raises(HandrailError):
                parse_infer(data, json_bytes)


def test_a_damaged_binary_body_is_refused_or_read_to_its_last_byte():
    dice, refusals = random.Random(6), 0
    for _ in range(2000):
        head, tail, _ = random_request(dice)
        damaged = bytearray(head)
        damaged[dice.randrange(len(head))] = dice.choice(b'0123456789-.e"[]{},:\\\xff')
        try:
            inputs = parse_infer(bytes(damaged) + tail, len(head)).request.inputs
        except HandrailError:
            refusals += 1
        else:
            assert b"".join(one.data for one in inputs if isinstance(one.data, memoryview)) == tail
    assert 0 < refusals < 2000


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
