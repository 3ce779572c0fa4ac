"""Reads a form into its fields by name. A name that is repeated gives a list."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any
from urllib.parse import parse_qsl

from handrail.core.errors import ErrorCode, HandrailError
from handrail.inputs.magic_bytes import detect_media_type

MAX_FIELDS = 1000
_MAX_PART_HEADER_BYTES = 8192
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # first, as UTF-16's mark begins one of these
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}

ReadImage = Callable[[bytes], Any]


def read_label(content_type: str) -> Message:
    """A Content-Type in the form that gives its parameters."""
    label = Message()
    label["content-type"] = content_type
    _check_parameters(label)
    return label


def _check_parameters(headers: Message) -> None:
    """The email package raises on some `name*=` parameters: by their charset, or by their numbering."""
    for header in ("content-type", "content-disposition"):
        try:
            for _, value in headers.get_params([], header):
                collapse_rfc2231_value(value)
        except (ValueError, TypeError) as error:
            raise HandrailError(f"A parameter of the {header.title()} is wrongly encoded.") from error


def read_text(data: bytes, label: Message, subject: str) -> str:
    """As in a browser, a byte-order mark outranks the label, which many clients fill in unasked."""
    marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks))
    charset = next(marked, label.get_content_charset("utf-8"))
    try:
        # These are codecs but not character sets, and take quadratic time.
        if re.search("puny|idna", charset):
            raise LookupError
        return data.decode(charset).removeprefix("\ufeff")
    except UnicodeError as error:
        raise _wrong_charset(subject, charset) from error
    except (LookupError, ValueError) as error:
        raise HandrailError(f"{subject} has the unknown charset '{charset}'.") from error


def read_urlencoded(body: bytes, label: Message) -> dict[str, Any]:
    if body.count(b"&") >= MAX_FIELDS:
        raise _too_many_fields()
    text, charset = read_text(body, label, "The form"), label.get_content_charset("utf-8")
    if not all("=" in field for field in text.split("&") if field):
        raise HandrailError(
            "The body is labelled as a form but is not NAME=VALUE pairs; set its Content-Type."
        )
    try:
        return _by_name(parse_qsl(text, keep_blank_values=True, encoding=charset, errors="strict"))
    except UnicodeError as error:
        raise _wrong_charset("The form", charset) from error


def read_multipart(body: bytes, label: Message, read_image: ReadImage) -> dict[str, Any]:
    if not (boundary := label.get_boundary()):
        raise HandrailError("The multipart Content-Type names no boundary.")
    return _by_name(_read_part(part, read_image) for part in _split(body, boundary.encode(errors="replace")))


def _split(body: bytes, boundary: bytes) -> Iterator[bytes]:
    """Each part comes with the line break before it, so that its headers always end in a blank line."""
    delimiter = re.compile(rb"\r\n--%s(?:(--)|[ \t]*(?=\r\n))" % re.escape(boundary))
    body, start = b"\r\n" + body, None
    for count, match in enumerate(delimiter.finditer(body)):
        if count > MAX_FIELDS:
            raise _too_many_fields()
        if start is not None:
            yield body[start : match.start()]
        if match[1]:
            return
        start = match.end()
    raise HandrailError("The multipart body lacks its closing boundary.")


def _read_part(part: bytes, read_image: ReadImage) -> tuple[str, Any]:
    if (end := part.find(b"\r\n\r\n", 0, _MAX_PART_HEADER_BYTES)) < 0:
        raise HandrailError(f"A part's headers must end within {_MAX_PART_HEADER_BYTES} bytes.")
    headers, data = HeaderParser().parsestr(part[2:end].decode(errors="replace")), part[end + 4 :]
    _check_parameters(headers)
    if not (parameter := headers.get_param("name", header="content-disposition")):
        raise HandrailError("A part of the form has no name in its Content-Disposition.")
    name = collapse_rfc2231_value(parameter)
    if headers.get("content-transfer-encoding", "binary").strip().lower() not in ("binary", "7bit", "8bit"):
        raise HandrailError(
            f"The field '{name}' has a Content-Transfer-Encoding; send its bytes as they are."
        )
    media_type = headers.get_content_type()  # text/plain, if the part has none
    if headers.get_filename() is None and media_type.startswith(("text/", "application/json")):
        return name, read_text(data, headers, f"The field '{name}'")
    if data and (detect_media_type(data) or media_type).startswith("image/"):
        try:
            return name, read_image(data)
        except HandrailError as error:
            raise HandrailError(f"In the field '{name}': {error.message}", error.code) from error
    return name, data


def _by_name(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for name, value in fields:
        values.setdefault(name, []).append(value)
    return {name: found if len(found) > 1 else found[0] for name, found in values.items()}


def _wrong_charset(subject: str, charset: str) -> HandrailError:
    return HandrailError(
        f"{subject} is not valid {charset} text. Name its encoding in its Content-Type, "
        "such as '; charset=windows-1252' for a file that Excel saved."
    )


def _too_many_fields() -> HandrailError:
    return HandrailError(f"A form may have up to {MAX_FIELDS} fields.", ErrorCode.TOO_LARGE)
