"""Strategies that spoil good input a little, since random input rarely passes a parser's first check."""

import asyncio
import copy
import json
from functools import partial

import httpx
from hypothesis import strategies as st

_EDGES = [
    0,
    1,
    -1,
    2,
    255,
    2**31,
    2**32,
    2**63 - 1,
    2**63,
    2**64,
    -(2**63) - 1,
    10**400,
    0.5,
    -0.0,
    1e39,
    1e308,
]
_EDGES += [
    float("nan"),
    float("inf"),
    None,
    True,
    False,
    "",
    " ",
    "\0",
    "\ud800",
    "é" * 300,
    "data:",
    "data:,",
    "{",
]
_EDGES += [[], [[]], [[], [1]], [None], [""], {}, {"": {}}, {"type": []}]
_PIECES = [
    b"\0",
    b"\xff",
    b"\r\n",
    b"\n",
    b'"',
    b"\\",
    b"--",
    b"[",
    b"{",
    b";",
    b"=",
    b"*",
    b"'",
    b"%",
    b"-1",
]
_PIECES += [b"\xef\xbb\xbf", b"\xff\xff\xff\xff", b"\\ud800", b"1e999", b"9" * 20, b"9" * 5000, b"[" * 2000]

json_values = st.recursive(
    st.sampled_from(_EDGES) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def _places(value):
    """Each container with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *_places(value[key]))]


@st.composite
def changed_documents(draw, document):
    """Up to three values are replaced, removed, or copied from elsewhere in it."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        if places := _places(document):
            place = st.integers(0, len(places) - 1).map(places.__getitem__)
            container, key = draw(place)
            match draw(st.sampled_from(["edge", "edge", "any", "copy", "remove"])):
                case "edge":
                    container[key] = copy.deepcopy(draw(st.sampled_from(_EDGES)))
                case "any":
                    container[key] = copy.deepcopy(draw(json_values))
                case "copy":
                    source, source_key = draw(place)
                    container[key] = copy.deepcopy(source[source_key])
                case "remove":
                    del container[key]
    return document


@st.composite
def changed_bytes(draw, data):
    """Up to three short stretches are replaced, or the end is lost."""
    for _ in range(draw(st.integers(1, 3))):
        start, length = (
            draw(st.integers(0, len(data))),
            draw(st.sampled_from([0, 1, 1, 1, 2, 4, 8, len(data)])),
        )
        piece = draw(st.binary(min_size=1, max_size=1) | st.binary(max_size=4) | st.sampled_from(_PIECES))
        data = data[:start] + piece + data[start + length :]
    return data


def to_json(document):
    return json.dumps(document).encode()


def changed_json(document):
    changed = changed_documents(document).map(to_json)
    return st.integers(0, 3).flatmap(lambda kind: changed if kind else changed_bytes(to_json(document)))


def in_pieces(data):
    """The same bytes, as a socket might deliver them."""
    return st.lists(st.integers(0, len(data)), max_size=6).map(partial(_cut, data))


def _cut(data, cuts):
    return [
        data[start:end] for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(data)], strict=True)
    ]


def post_to(application, path, body, headers=None):
    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(application), trust_env=False) as client:
            return await client.post(f"http://127.0.0.1{path}", content=body, headers=headers)

    return asyncio.run(post())


def assert_answered_or_refused(reply):
    """A stream's fault comes under 200, so the sentence for a fault of ours is looked for too."""
    assert b"the server's log has the cause" not in reply.content
    if reply.status_code != 200:
        assert reply.status_code in (*range(400, 500), 501), reply.text  # KServe's for what is unsupported
        assert reply.json()["error"]
