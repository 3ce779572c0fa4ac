"""Lets a processor take its text first, as transformers 4 did."""

import functools
import inspect
import os
import re
from typing import Any

from handrail.patches.aliases import Function
from handrail.patches.compat.fixes import FixLog

# transformers 5 also takes a picture as a URL, a path or base64.
_PICTURE_SOURCE = re.compile(r"(https?://|data:image/)\S+|[A-Za-z0-9+/]{64,}=*")


def with_either_order(call: Function, fixes: FixLog) -> Function:
    if list(inspect.signature(call).parameters)[1:3] != ["images", "text"]:
        return call

    @functools.wraps(call)
    def reordered(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and "text" not in kwargs and _is_text_first(args, kwargs):
            fixes.note("the processor was given its text first, and takes it second")
            images = args[1] if len(args) > 1 else kwargs.pop("images", None)
            args = (images, args[0], *args[2:])
        return call(self, *args, **kwargs)

    return reordered


def _is_text_first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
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
