"""A response whose outputs are joined on by hand."""

import pytest

from handrail.core.errors import HandrailError
from handrail.protocols.grpc import wire
from handrail.schemas.messages import message_class

Response = message_class("ModelInferResponse")


def test_raw_outputs_given_apart_are_encoded_as_protobuf_would():
    outputs = [b"x" * size for size in (0, 1, 127, 128, 2**14 - 1, 2**14, 2**21)]
    whole = Response(id="a", raw_output_contents=outputs)
    assert wire.encode(Response(id="a"), map(memoryview, outputs)) == whole.SerializeToString()


def test_they_count_toward_the_limit(monkeypatch):
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 100)
    with pytest.raises(HandrailError, match="larger than"):
        wire.encode(Response(), [bytes(50), bytes(50)])
