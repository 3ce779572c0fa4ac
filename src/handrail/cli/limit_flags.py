"""The flags that bound one request."""

from typing import Annotated, Any

from typer import Option

from handrail.cli.flags import size_in_bytes
from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits

_PANEL = "Limits on a request"
_DEFAULTS = RequestLimits()
_DEEPEST_JSON = 500  # parsers recurse, and Python allows them 1000 calls


def _count(help_text: str, default: object, least: int = 1, most: int = 2**31 - 1) -> Any:
    return Option(
        min=least, max=most, metavar="N", help=help_text, show_default=str(default), rich_help_panel=_PANEL
    )


MaxBodySize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="An HTTP body, before and after decompression.",
        show_default=f"{_DEFAULTS.max_body_bytes >> 20}MiB",
        rich_help_panel=_PANEL,
    ),
]
MaxJsonDepth = Annotated[
    int | None, _count("Levels of nesting in JSON.", _DEFAULTS.max_json_depth, most=_DEEPEST_JSON)
]
MaxPixels = Annotated[
    int | None,
    _count(
        "Pixels in an image or a video's frame.",
        f"{_DEFAULTS.max_image_pixels}; in a frame, {_DEFAULTS.max_frame_pixels}",
    ),
]
MaxFrames = Annotated[int | None, _count("Frames sampled from a video.", _DEFAULTS.max_frames)]
MaxClipSeconds = Annotated[
    int | None,
    _count("The length of video or audio.", f"{_DEFAULTS.max_video_s}; of audio, {_DEFAULTS.max_audio_s}"),
]
MaxMediaItems = Annotated[int | None, _count("Images, videos and audio files.", _DEFAULTS.max_media_items)]
MaxTotalTokens = Annotated[
    int | None, _count("Tokens in a prompt and its reply.", "the model's context", least=2)
]
MaxSchemaSize = Annotated[
    int | None, _count("Characters in a schema or regex, with the tools.", _DEFAULTS.max_schema_characters)
]


def request_limits(
    body_size: str | None,
    json_depth: int | None,
    pixels: int | None,
    frames: int | None,
    clip_seconds: int | None,
    media_items: int | None,
    total_tokens: int | None,
    schema_size: int | None,
    *,
    http_max_input_size: int | None = None,
) -> RequestLimits:
    body_bytes = None if body_size is None else size_in_bytes("--max-body-size", body_size, allows_bare=True)
    if body_bytes and http_max_input_size and body_bytes != http_max_input_size:
        raise HandrailError("--max-body-size and --http-max-input-size mean the same, and they disagree.")
    return RequestLimits(
        max_body_bytes=body_bytes or http_max_input_size or _DEFAULTS.max_body_bytes,
        max_json_depth=json_depth or _DEFAULTS.max_json_depth,
        max_image_pixels=pixels or _DEFAULTS.max_image_pixels,
        max_frame_pixels=pixels or _DEFAULTS.max_frame_pixels,
        max_frames=frames or _DEFAULTS.max_frames,
        max_video_s=clip_seconds or _DEFAULTS.max_video_s,
        max_audio_s=clip_seconds or _DEFAULTS.max_audio_s,
        max_media_items=media_items or _DEFAULTS.max_media_items,
        max_total_tokens=total_tokens,
        max_schema_characters=schema_size or _DEFAULTS.max_schema_characters,
    )
