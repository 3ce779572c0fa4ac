"""The settings that bound one request."""

from functools import partial

from handrail.core.limits import DEFAULT_LIMITS
from handrail.settings.options import ModelGroup
from handrail.settings.setting import LOAD, RUN, SERVE, Setting
from handrail.settings.value_types import SIZE_OR_BYTES, whole

_DEEPEST_JSON = 500  # parsers recurse, and Python allows them 1000 calls
_LARGEST = 2**31 - 1
_COUNT = whole(1, _LARGEST)

_of_server = partial(Setting, section="Limits on a request", entry_points=SERVE | RUN | LOAD)
_of_model = partial(_of_server, is_per_model=True, applies_to=ModelGroup.NOT_TRITON)
_of_checkpoint = partial(_of_model, applies_to=ModelGroup.CHECKPOINTS)

ALL = (
    _of_server(
        "--max-body-size",
        SIZE_OR_BYTES,
        "The request body limit, also for gRPC and after decompression.",
        "model.limits.max_body_bytes",
        shown_default=f"{DEFAULT_LIMITS.max_body_bytes >> 20}MiB",
        entry_points=SERVE | RUN,
    ),
    _of_server(
        "--max-json-depth",
        whole(1, _DEEPEST_JSON),
        "Levels of nesting in JSON.",
        "model.limits.max_json_depth",
    ),
    _of_model(
        "--max-pixels",
        _COUNT,
        "Pixels in an image or a video frame; for a handler or pipeline, in all of a request's images.",
        "model.limits.max_image_pixels model.limits.max_frame_pixels",
        shown_default=f"{DEFAULT_LIMITS.max_image_pixels}; in a frame, {DEFAULT_LIMITS.max_frame_pixels}",
    ),
    _of_checkpoint("--max-frames", _COUNT, "Frames sampled from a video.", "model.limits.max_frames"),
    _of_checkpoint(
        "--max-clip-seconds",
        _COUNT,
        "Seconds in a video, or in all of a request's audio.",
        "model.limits.max_video_s model.limits.max_audio_s",
        shown_default=f"{DEFAULT_LIMITS.max_video_s}; of audio, {DEFAULT_LIMITS.max_audio_s}",
    ),
    _of_model(
        "--max-media-items",
        _COUNT,
        "Images, videos and audio files in a request.",
        "model.limits.max_media_items",
    ),
    _of_checkpoint(
        "--max-total-tokens",
        whole(2, _LARGEST),
        "Tokens in a prompt and its reply.",
        "model.limits.max_total_tokens",
        shown_default="the model's context",
    ),
    _of_model(
        "--max-schema-size",
        _COUNT,
        "Characters in a schema or regex, with the tools.",
        "model.limits.max_schema_characters",
        applies_to=ModelGroup.GENERATORS,
    ),
)
