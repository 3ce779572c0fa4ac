"""Python's objects as files and as JSON, and the check of a call's options."""

import base64
import difflib
import io
import json
import os
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_EXIF_ORIENTATION = 0x0112


def check_options(given: Iterable[str], known: Collection[str], taker: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            hint = f"did you mean '{nearest[0]}'?" if nearest else f"it has: {', '.join(sorted(known))}."
            raise HandrailError(f"{taker} has no option '{name}'; {hint}")


def read_file(source: object) -> bytes | None:
    """The bytes of a buffer, a path or a PIL image. None for anything else."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        try:
            return Path(os.path.expanduser(source)).read_bytes()  # noqa: PTH111 (pathlib raises on ~nobody)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise HandrailError(f"Cannot read '{os.fsdecode(source)[:200]}': {cause}.") from error
    pillow = sys.modules.get("PIL.Image")  # whoever has an image has imported it
    return _as_png(source, pillow.Exif()) if pillow and isinstance(source, pillow.Image) else None


def write_json(value: object) -> bytes:
    """A file becomes base64, and an array nested lists."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_json).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise HandrailError(f"The request cannot be written as JSON: {error}.") from error


def _as_json(value: Any) -> object:
    if (data := read_file(value)) is not None:
        return base64.b64encode(data).decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _as_png(image: Any, exif: Any) -> bytes:
    """It keeps the tag that says which way is up, so that a photograph is read as its file would be."""
    file = io.BytesIO()
    try:
        image.load()  # this turns a TIFF, and drops its tag
        if orientation := image.getexif().get(_EXIF_ORIENTATION):
            exif[_EXIF_ORIENTATION] = orientation
        if image.mode == "La":  # Pillow converts it to nothing else
            image = image.convert("LA")
        plain_mode = "RGBA" if image.has_transparency_data else "RGB"
        storable = image if image.mode in _PNG_MODES else image.convert(plain_mode)
        storable.save(file, "PNG", compress_level=1, exif=exif or None)
    except (OSError, ValueError) as error:
        raise HandrailError(f"The image cannot be read: {error}.") from error
    return file.getvalue()
