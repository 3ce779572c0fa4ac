"""What is read in slices is read as it would be whole, wherever the cuts fall."""

import base64
import json
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.inputs import base64_text, json_text
from handrail.protocols.kserve import bodies, flat_bodies, long_lists
from tests.unit.protocols.invented import signature, spec

CUTS = st.integers(1, 12)
TEXTS = st.text('"\\[]{},: é\N{GRINNING FACE}', max_size=6)
ELEMENTS = {"INT8": st.integers(0, 99), "FP64": st.floats(), "BYTES": TEXTS}


@contextmanager
def cut_every(size, few=0):
    with (
        patch.object(json_text, "SLICE_BYTES", size),
        patch.multiple(long_lists, SLICE_BYTES=size, _LONG_BYTES=0, _FEW_VALUES=few),
        patch.object(flat_bodies, "SLICE_BYTES", 0),
        patch.object(bodies, "SLICE_BYTES", 0),
    ):
        yield


@st.composite
def tensors(draw):
    """A datatype, a shape, and nested lists as JSON that may be damaged."""
    datatype, shape = draw(st.sampled_from(list(ELEMENTS))), draw(st.lists(st.integers(0, 3), max_size=3))
    values = ELEMENTS[datatype]
    for size in reversed(shape := [draw(st.integers(1, 4)), *shape]):
        values = st.lists(values, min_size=size, max_size=size)
    text = json.dumps(draw(values), indent=draw(st.sampled_from([None, 0])))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(text)))
        added = draw(st.sampled_from(["", ",", "[", "]", "[],", "[1],", "1,", '"', "{},"]))
        text = text[:at] + added + text[at + draw(st.integers(0, 1)) :]
    return datatype, shape, text


def outcome(read):
    try:
        return read()
    except HandrailError:
        return "refused"


@given(tensors(), CUTS)
def test_a_long_list_is_the_same_tensor_or_is_refused_alike(tensor, size):
    datatype, shape, text = tensor
    flat = f'{{"X": {text}, "id": "a"}}'.encode()
    entry = f'{{"name": "X", "datatype": "{datatype}", "shape": {shape}, "data": {text}}}'
    infer, ignored = f'{{"inputs": [{entry}]}}'.encode(), f'{{"inputs": [], "x": {text}}}'.encode()
    takes = signature(spec("X", datatype, *[-1] * len(shape)))
    for read in (
        lambda: flat_bodies.parse_generate(flat, takes),
        lambda: bodies.parse_infer(infer, len(infer)),
        lambda: bodies.parse_infer(ignored, len(ignored)),
    ):
        whole = outcome(read)
        with cut_every(size, len(shape)):
            assert outcome(read) == whole


@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)), CUTS)
def test_a_document_and_its_depth_are_exact_wherever_a_string_or_an_escape_is_cut(document, size):
    def depth(value):
        items = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, items), default=0)

    text = json.dumps([document], ensure_ascii=size % 2).encode()
    with cut_every(size):
        assert json_text.parse_json(text, bounded=True) == [document]
        assert json_text.is_too_deep(text, depth(document))
        assert not json_text.is_too_deep(text, depth(document) + 1)


@given(st.binary(max_size=20), st.sampled_from(["", "\r\n"]), CUTS)
def test_base64_is_decoded_wherever_it_is_cut(data, separator, size):
    text = separator.join(base64.urlsafe_b64encode(data).decode())
    with patch.object(base64_text, "_SLICE_LETTERS", size):
        assert base64_text.decode_base64(text) == base64_text.decode_base64(text.rstrip("=")) == data
        with pytest.raises(ValueError, match="Padding"):
            base64_text.decode_base64(f"{text}=AAAA")
