import io
import math
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from handrail.core.errors import ErrorCode
from handrail.core.events import Failure, Reply
from handrail.core.requests import HandlerRequest
from handrail.supervisor.packets import PacketSplitter, write_quickly
from handrail.wire import codec
from handrail.wire.area import create_area, map_area
from handrail.wire.frames import Batch, Stop
from tests.support.packets import split

_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
_keys = st.sampled_from(["buffer", "dict", "Stop"]) | st.text() | st.integers()  # the codec's own tags too
_values = st.recursive(_scalars, lambda inner: st.lists(inner).map(tuple) | st.dictionaries(_keys, inner))


def round_trip(value):
    return codec.read_packet(io.BytesIO(codec.encode(value)))


def from_front(value):
    (packet := codec.PacketBuilder(write_quickly)).add(value)
    return codec.read_packet(io.BytesIO(b"".join(packet.take())))


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(_values)
def test_plain_values_come_back_equal(value):
    assert round_trip(value) == value
    assert split([codec.encode(value)]) == [from_front(value)] == [value]


def test_records_follow_one_another_on_a_stream():
    frames = [
        Batch({7: HandlerRequest(b"\x00\xff", query={"a": "b"}), 8: HandlerRequest(b"")}),
        Reply(7, Failure("no", ErrorCode.USER_CODE), final=True),
        Stop(),
    ]
    stream = io.BytesIO(b"".join(map(codec.encode, frames)))
    assert [codec.read_packet(stream) for _ in frames] == frames


@pytest.mark.parametrize(
    "value",
    [math.nan, -math.inf, "\ud800", "a\udc00", "\ud800b", "é😀", 2**200 + 1, -(2**63) - 1, -0.0],
)
def test_values_that_json_libraries_differ_on_survive(value):
    arrivals = [round_trip(value), from_front(value), *split([codec.encode(value)])]
    assert [*map(repr, arrivals)] == [repr(value)] * 3


def test_the_front_sends_a_subclass_of_a_scalar_as_the_scalar():
    assert from_front(np.float64(0.5)) == 0.5


def test_a_buffer_travels_unescaped_and_arrives_writable():
    data = bytes(range(256))
    assert codec.encode(data).endswith(data)
    assert not round_trip(data).readonly


def test_a_packet_cut_anywhere_is_the_end_of_the_stream():
    packet = codec.encode(HandlerRequest(b"body"))
    for size in range(len(packet)):
        with pytest.raises(EOFError):
            codec.read_packet(io.BytesIO(packet[:size]))


def test_only_records_are_written_or_built():
    with pytest.raises(TypeError):
        codec.encode(object())
    with pytest.raises(codec.CorruptPacketError):
        codec.decode(b'[["Path", "file"]]', b"")


@pytest.mark.parametrize("last", [-(2**63), 2**64, True, 0.5, "a"])
def test_a_long_tuple_comes_back_with_its_types(last):
    value = (b"odd", (*range(5000), last), b"after")
    before, items, after = round_trip(value)
    assert ((before, items, after), type(items[-1])) == (value, type(last))


@pytest.mark.parametrize("size", [*range(2**16 - 52, 2**16 - 40), 2**20, 2**26])
def test_a_large_packet_is_split_from_its_neighbours(size):
    """The first sizes lie about that of the buffer which small packets share."""
    values = [("a",), ((bytes(range(251)) * (size // 250))[:size],), ("b",)] * 2
    data = b"".join(map(codec.encode, values))
    assert split(data[at : at + 2**20] for at in range(0, len(data), 2**20)) == values


@pytest.mark.parametrize(("size", "is_shared"), [(2**10, False), (2**18 - 3, True), (2**18 - 2, False)])
def test_large_buffers_cross_the_area_if_they_fit_and_outlive_its_next_use(size, is_shared):
    area, value = memoryview(bytearray(2**18)), ((bytes(range(251)) * size)[:size], b"end")
    (packet := codec.PacketBuilder()).add(value)
    data, splitter = b"".join(packet.take(area)), PacketSplitter(area)
    assert (len(data) < size) == is_shared
    arrivals = codec.read_values(io.BytesIO(data), area) + split([data], splitter)
    area[:] = bytes(len(area))
    assert arrivals == [value, value]
    assert not arrivals[0][0].readonly


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="there is no area")
def test_the_area_cannot_be_shrunk_under_the_other_process():
    with create_area() as file:
        area = map_area(file.fileno())
        with pytest.raises(PermissionError):
            file.truncate(0)
    assert area[-1] == 0


def test_a_long_text_travels_unescaped():
    text = "é\n\ud800" * 2**15
    assert round_trip(("a", text, b"after")) == ("a", text, b"after")
    assert codec.encode(text).endswith(text.encode(errors="surrogatepass"))
