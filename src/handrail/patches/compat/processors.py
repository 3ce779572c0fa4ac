"""Lets a processor take its text first, as transformers 4 did."""

import inspect
import os
import re
from typing import Any

from handrail.patches.compat.fixes import FixLog

# transformers 5 also takes a picture as a URL, a path or base64.
_PICTURE_SOURCE = re.compile(r"(https?://|data:image/)\S+|[A-Za-z0-9+/]{64,}=*")


def takes_images_first(processor: type) -> bool:
    return list(inspect.signature(processor.__call__).parameters)[1:3] == ["images", "text"]


def put_images_first(args: list[Any], kwargs: dict[str, Any], fixes: FixLog) -> None:
    given = args[1:]  # after the processor itself
    if given and "text" not in kwargs and _is_text_first(given, kwargs):
        fixes.note("the processor was given its text first, and takes it second")
        images = given[1] if len(given) > 1 else kwargs.pop("images", None)
        args[1:3] = images, given[0]


def _is_text_first(args: list[Any], kwargs: dict[str, Any]) -> bool:
    first, second = _first_item(args[0]), _first_item(args[1:])
    if not isinstance(first, str):
        return False
    # Beside a real picture, a string is the text even if a client has made it look like a URL or a path.
    if "images" in kwargs or not (second is None or isinstance(second, str)):
        return True
    return not _names_picture(first) and (second is None or _names_picture(second))


def _first_item(value: Any) -> Any:
    while isinstance(value, list | tuple):
        value = value[0] if value else None
    return value


def _names_picture(text: str) -> bool:
    # pathlib raises on an overlong name.
    return bool(_PICTURE_SOURCE.fullmatch(text)) or os.path.isfile(text)  # noqa: PTH113
