"""Reads a `multipart/form-data` body that holds one file."""

import io
import logging
from dataclasses import dataclass, field
from typing import cast

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from handrail.core.errors import HandrailError
from handrail.protocols.http import Request
from handrail.protocols.offload import MAX_INLINE_BYTES, offload

_FORM = "multipart/form-data"
_MAX_FIELDS = 64
_MAX_FIELD_BYTES = 2**16

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it logs every bad body before it raises


@dataclass(slots=True)
class UploadForm:
    file_field: str
    file: bytes | None = None
    fields: list[tuple[str, str]] = field(default_factory=list)
    is_whole: bool = False

    def add_field(self, part: Field) -> None:
        if (name := (part.field_name or b"").decode()) == self.file_field:
            raise HandrailError(f"'{name}' must be an uploaded file, as with curl -F {name}=@PATH.")
        self.fields.append((name, (part.value or b"").decode()))

    def add_file(self, part: File) -> None:
        if self.file is not None or part.field_name != self.file_field.encode():
            raise HandrailError(f"The form may hold one file, in the field '{self.file_field}'.")
        self.file = cast(io.BytesIO, part.file_object).getvalue()

    def end(self) -> None:
        self.is_whole = True


async def read_upload(request: Request, file_field: str) -> tuple[bytes, list[tuple[str, str]]]:
    """The file, and the other fields in their order."""
    body, form = request.body, UploadForm(file_field)
    kind, options = parse_options_header(request.headers.get(b"content-type", b""))
    if kind.lower() != _FORM.encode():
        raise HandrailError(f"The body must be {_FORM}, with the field '{file_field}'.")
    await offload(len(body), _parse, body, options.get(b"boundary"), form)
    if not form.is_whole:
        raise HandrailError("The form lacks its closing boundary.")
    if not form.file:
        raise HandrailError(f"The form's field '{file_field}' is missing or empty.")
    return form.file, form.fields


def _parse(body: bytes, boundary: bytes | None, form: UploadForm) -> None:
    config = {
        "MAX_FIELDS": _MAX_FIELDS,
        "MAX_FIELD_SIZE": _MAX_FIELD_BYTES,
        "MAX_MEMORY_FILE_SIZE": float("inf"),  # the body is in memory already, and nothing goes to disk
    }
    try:
        parser = FormParser(_FORM, form.add_field, form.add_file, form.end, boundary, config=config)
        for start in range(0, len(body), MAX_INLINE_BYTES):
            parser.write(body[start : start + MAX_INLINE_BYTES])
        parser.finalize()
    except (FormParserError, UnicodeError) as error:
        raise HandrailError(f"The form cannot be read: {str(error)[:200].removesuffix('.')}.") from error
