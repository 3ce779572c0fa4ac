"""Messages that are put together or taken apart by hand. protobuf is the oracle."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.protocols.grpc import wire
from handrail.protocols.grpc.inputs import decode_infer, read_inputs
from handrail.schemas.messages import message_class
from tests.support.mutations import changed_bytes

Request, Response = message_class("ModelInferRequest"), message_class("ModelInferResponse")
VALUES = {
    ("BOOL", "bool_contents"): st.booleans(),
    ("INT8", "int_contents"): st.integers(-128, 127),
    ("INT64", "int64_contents"): st.integers(-(2**63), 2**63 - 1),
    ("UINT32", "uint_contents"): st.integers(0, 2**32 - 1),
    ("FP32", "fp32_contents"): st.floats(width=32, allow_nan=False),
    ("FP64", "fp64_contents"): st.floats(allow_nan=False),
    ("BYTES", "bytes_contents"): st.binary(max_size=40),
}


def test_raw_outputs_given_apart_are_encoded_as_protobuf_would():
    outputs = [b"x" * size for size in (0, 1, 127, 128, 2**14 - 1, 2**14, 2**21)]
    tail = [part for output in outputs for part in wire.delimit(6, [memoryview(output)])]
    whole = Response(id="a", raw_output_contents=outputs)
    assert b"".join(wire.encode(Response(id="a"), tail)) == whole.SerializeToString()


def test_they_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(HandrailError, match="larger than"):
        wire.encode(Response(), wire.delimit(6, [bytes(50), bytes(50)]))


@st.composite
def requests(draw):
    request, is_raw = Request(id="é", parameters={"a": {"int64_param": 1}}), draw(st.booleans())
    for datatype, field in draw(st.lists(st.sampled_from(list(VALUES)), max_size=3)):
        values = draw(st.lists(VALUES[datatype, field], max_size=30))
        request.inputs.add(datatype=datatype, shape=[len(values)], contents={} if is_raw else {field: values})
        request.raw_input_contents.extend([draw(st.binary())] * is_raw)
    return request.SerializeToString()


def read(data, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "SLICE_BYTES", slice_bytes)
        received = asyncio.run(decode_infer(data))
        message = received.message
        return message.id, dict(message.parameters), read_inputs(received, message.inputs[:])


@given(requests(), st.sampled_from([8, 16]))
def test_a_message_read_in_slices_is_the_one_read_whole(data, slice_bytes):
    assert read(data, slice_bytes) == read(data, 2**30)


@given(requests().flatmap(changed_bytes))
def test_a_spoilt_one_is_too_or_is_refused(data):
    try:
        sliced = read(data, 8)
    except HandrailError:
        return
    assert sliced[2] == read(data, 2**30)[2]
