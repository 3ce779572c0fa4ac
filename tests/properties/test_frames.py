"""Frames between processes come back equal however they are cut, and spoilt ones are called corrupt."""

import io
from contextlib import suppress
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

import handrail.wire.tensor_packets  # noqa: F401 (adds the outlines that both ends use for tensors)
from handrail.core.errors import ErrorCode
from handrail.core.events import Failure, Finished, FinishReason, Reply, TensorResult, Text
from handrail.core.requests import GenerationRequest, HandlerRequest, Message, Sampling, TensorRequest
from handrail.core.tensors import Tensor
from handrail.core.upstream import Usage
from handrail.wire import codec
from handrail.wire.frames import Batch, BatchTaken, Cancel, Stop
from tests.support.mutations import changed_bytes, in_pieces
from tests.support.packets import split

texts, numbers = st.text(st.characters(), max_size=3), st.integers(0, 2**64)
parameters = st.dictionaries(texts, texts | numbers | st.booleans() | st.floats(allow_nan=False), max_size=2)
shapes = st.lists(numbers, max_size=2).map(tuple)
tensors = st.lists(st.builds(Tensor, texts, texts, shapes, st.binary(max_size=8)), max_size=2).map(tuple)
requests = st.one_of(
    st.builds(TensorRequest, tensors, st.tuples(texts), texts, parameters, st.booleans()),
    st.builds(HandlerRequest, st.binary(max_size=8), texts),
    texts.map(lambda text: GenerationRequest((Message("user", (text,)),), Sampling(logit_bias={1: 0.5}))),
)
contents = st.one_of(
    st.none(),
    st.builds(TensorResult, tensors, parameters, st.booleans()),
    st.builds(Text, texts),
    st.builds(Finished, st.sampled_from(FinishReason), numbers, numbers),
    st.builds(Failure, texts, st.sampled_from(ErrorCode)),
)
frames = st.one_of(
    st.builds(Batch, st.dictionaries(numbers, requests, max_size=2), st.booleans()),
    st.builds(Reply, numbers, contents, st.booleans()),
    st.builds(Cancel, numbers) | st.sampled_from([Stop(), BatchTaken(), Usage({"a": 1.5})]),
)
conversations = st.lists(frames, min_size=1, max_size=3)


@given(conversations, st.data())
def test_frames_come_back_equal_however_they_are_cut(sent, data):
    stream = io.BytesIO(b"".join(map(codec.encode, sent)))
    assert split(data.draw(in_pieces(stream.getvalue()))) == sent
    assert [codec.read_packet(stream) for _ in sent] == sent


@given(st.lists(conversations, min_size=1, max_size=2), st.data())
def test_frames_that_share_a_packet_come_back_in_order(groups, data):
    builder, parts = codec.PacketBuilder(), []
    for group in groups:
        for frame in group:
            builder.add(frame)
        parts += builder.take()
    stream = io.BytesIO(b"".join(parts))
    assert split(data.draw(in_pieces(stream.getvalue()))) == [frame for group in groups for frame in group]
    assert [codec.read_values(stream) for _ in groups] == groups


@given(conversations, st.data())
def test_a_spoilt_stream_is_read_or_found_corrupt(sent, data):
    spoilt = data.draw(changed_bytes(b"".join(map(codec.encode, sent))))
    with suppress(codec.CorruptPacketError):
        split(data.draw(in_pieces(spoilt)))
    stream = io.BytesIO(spoilt)
    # A spoilt length may otherwise be believed up to gigabytes, which the reader then sets aside.
    with patch.object(codec, "MAX_PACKET_BYTES", 2**20), suppress(codec.CorruptPacketError, EOFError):
        for _ in spoilt:
            codec.read_packet(stream)


@given(frames, st.data())
def test_a_spoilt_outline_is_read_or_found_corrupt(frame, data):
    packet = codec.encode(frame)
    end = codec.PREFIX.size + codec.PREFIX.unpack_from(packet)[0]
    with suppress(codec.CorruptPacketError):
        codec.decode(data.draw(changed_bytes(packet[codec.PREFIX.size : end])), packet[end:])
