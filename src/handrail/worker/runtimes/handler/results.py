"""Turns what a handler returned into a body of a type that the client accepts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import HandlerResult
from handrail.core.records import Buffer
from handrail.inputs.magic_bytes import detect_media_type
from handrail.worker.runtimes.handler.images import is_image, save_image
from handrail.worker.runtimes.handler.json_output import write_json

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
_BINARY = "application/octet-stream"
_JSON_IN_UTF8 = (
    "application/json; charset=UTF-8"  # Inference Endpoints answers with this spelling if asked to
)
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif", "image/tiff", "image/bmp")

# Other names for a type. A container's first bytes do not say whether it holds sound or video.
_ALIASES = {
    "image/jpg": "image/jpeg",
    "image/x-image": "image/*",
    "audio/x-audio": "audio/*",
    "audio/wave": "audio/wav",
    "audio/x-wav": "audio/wav",
    "audio/x-flac": "audio/flac",
    "audio/mp3": "audio/mpeg",
    "audio/x-mpeg-3": "audio/mpeg",
    "audio/amr-wb": "audio/amr",
    "audio/m4a": "audio/mp4",
    "audio/x-m4a": "audio/mp4",
    "audio/webm": "video/webm",
    "video/ogg": "audio/ogg",
}


def render_result(result: Any, accept: str = "") -> HandlerResult:
    if isinstance(result, Buffer):
        result = bytes(result)
        offers = [detect_media_type(result) or _BINARY, _BINARY, JSON]
    else:
        offers = [JSON, *_IMAGE_TYPES] if is_image(result) else [JSON]
    media_type = negotiate(accept, offers)
    if media_type == JSON:
        return HandlerResult(render_json(result), accept if accept == _JSON_IN_UTF8 else JSON)
    if isinstance(result, bytes):
        return HandlerResult(result, media_type)
    image_format = media_type.removeprefix("image/").upper()
    with _blaming_the_result(image_format):
        return HandlerResult(save_image(result, image_format), media_type)


def render_json(result: object) -> bytes:
    with _blaming_the_result("JSON"):
        return write_json(result).encode()


def negotiate(accept: str, offers: list[str]) -> str:
    """The client's weights decide, then its order, then the order of the offers."""
    entries = [_read_entry(entry) for entry in accept.split(",") if entry.strip()] or [("*/*", 1.0)]
    excluded = {name for name, weight in entries if weight <= 0}
    for name, weight in sorted(entries, key=lambda entry: -entry[1]):
        for offer in offers:
            if (
                weight > 0
                and offer not in excluded
                and name in (offer, f"{offer.partition('/')[0]}/*", "*/*")
            ):
                return offer
    message = f"For this result the handler answers in {', '.join(dict.fromkeys(offers))}, not {accept}."
    raise HandrailError(message, ErrorCode.UNSUPPORTED)


def _read_entry(entry: str) -> tuple[str, float]:
    name, *parameters = (part.strip() for part in entry.lower().split(";"))
    weight = 1.0
    for parameter in parameters:
        if parameter.startswith("q="):
            with suppress(ValueError):
                weight = float(parameter[2:])
    return _ALIASES.get(name, name), weight


@contextmanager
def _blaming_the_result(form: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the result's own methods run here, and may raise anything
        message = f"The handler's result cannot be written as {form}: {error}."
        raise HandrailError(message, ErrorCode.USER_CODE) from error
