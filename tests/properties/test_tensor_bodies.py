"""KServe's requests, over HTTP and gRPC: good tensors come back whole, and spoilt ones are refused."""

import asyncio
import gzip
import json
import math
import struct
import zlib
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import Catalog
from handrail.core.tensors import ELEMENT_BYTES, Tensor, pack_strings, unpack_strings
from handrail.protocols.grpc.infer import parse_infer, render_infer
from handrail.protocols.grpc.inputs import decode_infer
from handrail.protocols.grpc.wire import encode
from handrail.schemas.messages import message_class
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from handrail.wire import codec
from handrail.wire.frames import Batch
from tests.support import mutations
from tests.support.mutations import assert_answered_or_refused, changed_bytes, changed_json, post_to, to_json
from tests.unit.protocols.invented import InventedModel, InventedRepository, signature, spec

JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES = [*ELEMENT_BYTES, "BYTES"]
GrpcRequest, GrpcResponse = message_class("ModelInferRequest"), message_class("ModelInferResponse")


class Mirror(InventedModel):
    """Checks a request as a served model does, and insists that what passes is sound."""

    def echo(self, request):
        request = self.info.signature.admit(request)
        codec.encode(Batch({0: request}))
        for tensor in request.inputs:
            if tensor.datatype == "BYTES":
                assert len(unpack_strings(tensor)) == math.prod(tensor.shape)
            else:
                assert len(tensor.data) == math.prod(tensor.shape) * ELEMENT_BYTES[tensor.datatype]
        return TensorResult(request.inputs)

    async def answer(self, request):
        yield self.echo(request)


MIRROR = Mirror(signature(*(spec(name, name, -1, -1, optional=True) for name in DATATYPES)))
REPOSITORY = InventedRepository(MIRROR, Mirror(signature(spec("X", "INT16", -1, 2)), name="single"))
APPLICATION = AsgiApplication(build_application(Catalog(REPOSITORY), REPOSITORY).everything)


@st.composite
def tensors(draw, datatype):
    shape = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    count = math.prod(shape)
    if datatype == "BYTES":
        data = pack_strings(draw(st.lists(st.binary(max_size=4), min_size=count, max_size=count)))
    else:
        data = draw(
            st.binary(min_size=count * ELEMENT_BYTES[datatype], max_size=count * ELEMENT_BYTES[datatype])
        )
    return Tensor(datatype, datatype, shape, data.translate(b"\0\1" * 128) if datatype == "BOOL" else data)


tensor_lists = st.lists(st.sampled_from(DATATYPES), min_size=1, max_size=3, unique=True).flatmap(
    lambda datatypes: st.tuples(*map(tensors, datatypes))
)


def head_for(inputs):
    described = [
        {
            "name": one.name,
            "datatype": one.datatype,
            "shape": list(one.shape),
            "parameters": {"binary_data_size": len(one.data)},
        }
        for one in inputs
    ]
    return {"inputs": described, "parameters": {"binary_data_output": True}}


def tail_of(inputs):
    return b"".join(one.data for one in inputs)


def infer(head, tail):
    return post_to(APPLICATION, "/v2/models/net/infer", head + tail, {JSON_LENGTH: str(len(head))})


def infer_by_grpc(data):
    async def answer():
        call = await parse_infer(await decode_infer(data), MIRROR, None, takes_stream=False)
        response = GrpcResponse()
        return encode(response, await render_infer(response, MIRROR, call, MIRROR.echo(call.request)))

    return GrpcResponse.FromString(b"".join(asyncio.run(answer())))


def grpc_request(inputs):
    described = [{"name": one.name, "datatype": one.datatype, "shape": one.shape} for one in inputs]
    return GrpcRequest(inputs=described, raw_input_contents=[one.data for one in inputs]).SerializeToString()


@given(tensor_lists)
def test_binary_tensors_come_back_whole(inputs):
    reply = infer(to_json(head_for(inputs)), tail_of(inputs))
    head_bytes = int(reply.headers[JSON_LENGTH])
    assert json.loads(reply.content[:head_bytes])["outputs"] == head_for(inputs)["inputs"]
    assert reply.content[head_bytes:] == tail_of(inputs)
    assert infer_by_grpc(grpc_request(inputs)).raw_output_contents == [one.data for one in inputs]


@given(tensor_lists, st.data())
def test_spoilt_binary_tensors_are_answered_or_refused(inputs, data):
    head, tail = head_for(inputs), tail_of(inputs)
    assert_answered_or_refused(infer(data.draw(changed_json(head)), tail))
    assert_answered_or_refused(infer(to_json(head), data.draw(changed_bytes(tail))))


@given(st.lists(st.integers(-(2**15) - 2, 2**15 + 1) | st.sampled_from([-(2**15) - 1, 2**15]), max_size=3))
def test_json_values_arrive_exactly_or_not_at_all(values):
    document = {"inputs": [{"name": "INT16", "datatype": "INT16", "shape": [1, len(values)], "data": values}]}
    reply = infer(to_json(document | {"parameters": {"binary_data_output": True}}), b"")
    if all(-(2**15) <= value < 2**15 for value in values):
        assert reply.content[int(reply.headers[JSON_LENGTH]) :] == struct.pack(f"<{len(values)}h", *values)
    else:
        assert (reply.status_code, "outside the range" in reply.text) == (400, True)


JSON_BODIES = {
    "infer": {
        "id": "a",
        "inputs": [
            {"name": "FP32", "datatype": "FP32", "shape": [1, 2], "data": [[0.5, 1]]},
            {"name": "BYTES", "datatype": "BYTES", "shape": [1, 1], "data": ["é"]},
            {"name": "UINT64", "datatype": "UINT64", "shape": [0, 1], "data": []},
        ],
        "outputs": [{"name": "FP32", "parameters": {"classification": 1, "binary_data": False}}],
        "parameters": {"priority": 1, "timeout": 5, "sequence_id": 0, "sequence_start": False, "own": "a"},
    },
    "generate": {"id": "a", "BYTES": "é", "FP32": [[1, 2.5]], "parameters": {"BOOL": [True], "own": 1}},
}


@pytest.mark.parametrize("action", JSON_BODIES)
@given(data=st.data())
def test_spoilt_json_is_answered_or_refused(action, data):
    path, document = f"/v2/models/net/{action}", JSON_BODIES[action]
    assert post_to(APPLICATION, path, to_json(document)).status_code == 200
    assert_answered_or_refused(post_to(APPLICATION, path, data.draw(changed_json(document))))


@given(st.sampled_from([("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)]), st.data())
def test_a_spoilt_raw_or_compressed_body_is_answered_or_refused(coding, data):
    name, compress = coding
    body = data.draw(changed_bytes(compress(bytes(8), mtime=0) if name == "gzip" else compress(bytes(8))))
    length = data.draw(st.sampled_from(["0", "0", "0", "4", "-1", "", "1e1", "9" * 30]))
    headers = {"content-encoding": name, JSON_LENGTH: length}
    assert_answered_or_refused(post_to(APPLICATION, "/v2/models/single/infer", body, headers))


TYPED = {
    "id": "a",
    "inputs": [
        {"name": "INT8", "datatype": "INT8", "shape": [1, 2], "contents": {"int_contents": [1, -2]}},
        {"name": "FP32", "datatype": "FP32", "shape": [0, 2], "contents": {"fp32_contents": []}},
    ],
    "outputs": [{"name": "INT8", "parameters": {"classification": {"int64_param": 1}}}],
    "parameters": {"priority": {"uint64_param": 1}, "sequence_id": {"string_param": ""}},
}


@given(tensor_lists, st.data())
def test_a_spoilt_grpc_message_is_answered_or_refused(inputs, data):
    typed = GrpcRequest(**TYPED).SerializeToString()
    assert infer_by_grpc(typed).id == "a"
    messages = [data.draw(changed_bytes(message)) for message in (typed, grpc_request(inputs))]
    fields = data.draw(mutations.changed_documents(TYPED))
    with suppress(Exception):  # protobuf cannot write every change
        messages.append(GrpcRequest(**fields).SerializeToString())
    for message in messages:
        with suppress(HandrailError):
            infer_by_grpc(message)
