"""Reads a tensor's JSON a slice at a time. As Python objects, all of it would take gigabytes.

Each long list of scalars, flat or nested, is cut out of the document, and a list of one key takes its place.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_JSON_NODES
from handrail.inputs.json_text import SLICE_BYTES, as_utf8, blank_strings, check_depth, parse_json

_LONG_BYTES = 2**12
_WHOLE_BYTES = 2**22  # a longer slice holds one huge string
_FEW_VALUES = 32  # a list of so few stays, as it may be a shape
_SPACE = b" \t\r\n"
_OPENS_LIST = re.compile(rb":[ \t\r\n]{0,4096}\[")


class LongList:
    """Cut at commas. A slice is read as JSON of its own, by adding the brackets that are open at its ends."""

    def __init__(self, text: bytes, blanked: bytes, start: int, end: int, max_depth: int) -> None:
        self.count = 0  # of its scalars
        self._max_depth = max_depth
        self._slices: list[tuple[int, memoryview, int]] = []  # between the depths at its two ends
        depth, view = 0, memoryview(text)
        while start < end:
            stop = comma if (comma := blanked.find(b",", start + SLICE_BYTES, end)) > 0 else end
            marks = blanked[start:stop].translate(None, _SPACE)
            after = depth + marks.count(b"[") - marks.count(b"]")
            # The added brackets would hide a stray comma, or one after the list has closed.
            if not marks or marks[:1] == b"]" or marks[-1:] == b"[" or (after > 0) != (stop < end):
                raise HandrailError(
                    f"The body is not valid JSON: a list is broken in bytes {start} to {stop}."
                )
            self.count += marks.count(b",") + 1 - marks.count(b"[]")
            self._slices.append((depth, view[start:stop], after))
            start, depth = stop + 1, after

    def __iter__(self) -> Iterator[list[Any]]:
        for before, part, after in self._slices:
            yield self._parse(b"".join([b"[" * before, part, b"]" * after]))

    def measure_nesting(self) -> tuple[int, ...]:
        """The length of the list, of its first item, of that one's first item, and so on."""
        sizes: list[int] = []
        for (depth, _, _), values in zip(self._slices, self, strict=True):
            more = measure_nesting(values)
            for level in range(min(depth, len(sizes))):
                is_in_first_item = sizes[level] == 1
                sizes[level] += more[level] - (level + 1 < depth)  # its first item may be one that goes on
                if not is_in_first_item:
                    break
            sizes = sizes or list(more)
            if len(sizes) == 1:
                return (self.count,)
        return tuple(sizes)

    def _parse(self, text: bytes) -> Any:
        if len(text) <= _WHOLE_BYTES:
            with suppress(msgspec.DecodeError, UnicodeError):
                return msgspec.json.decode(text)
        try:
            return parse_json(text, self._max_depth, allow_nan=True, bounded=True)
        except HandrailError as error:
            raise HandrailError(f"{error.message} That is within a part of a long list.") from error


Values = list[Any] | LongList


def measure_nesting(values: Any) -> tuple[int, ...]:
    if isinstance(values, LongList):
        return values.measure_nesting()
    return (len(values), *measure_nesting(values[0] if values else None)) if isinstance(values, list) else ()


def cut_long_lists(text: bytes, max_depth: int) -> tuple[bytes, dict[str, LongList]]:
    """The rest of the document, and the lists by their keys, which no client can guess."""
    text = as_utf8(text)
    check_depth(text, max_depth)
    blanked, view, prefix = blank_strings(text), memoryview(text), uuid.uuid4().hex
    kept: list[bytes | memoryview] = []
    lists: dict[str, LongList] = {}
    kept_to, colon = 0, blanked.find(b":")
    for _ in range(MAX_JSON_NODES):  # a document with more keys is about to be refused
        if colon < 0:
            break
        following = blanked.find(b":", colon + 1)
        stop = following if following > 0 else len(text)
        if stop - colon > _LONG_BYTES and (opening := _OPENS_LIST.match(blanked, colon)):
            start, brace = opening.end() - 1, blanked.find(b"}", colon, stop)
            end = blanked.rfind(b"]", start, stop := brace if brace > 0 else stop) + 1
            if end and blanked.find(b"{", start, stop) < 0:
                found = LongList(text, blanked, start, end, max_depth)
                if found.count > _FEW_VALUES:
                    lists[key := f"{prefix}{len(lists)}"] = found
                    kept += (view[kept_to:start], f'["{key}"]'.encode())
                    kept_to = end
        colon = following
    return b"".join([*kept, view[kept_to:]]) if kept else text, lists


def take_list(values: list[Any], lists: dict[str, LongList]) -> Values:
    """The list that `values` stands for, if any."""
    return lists.pop(values[0], values) if values and isinstance(values[0], str) else values
