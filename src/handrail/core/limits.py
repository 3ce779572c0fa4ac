"""Bounds on what one request may cost."""

from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.records import record


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """Of one model."""

    timeout_s: float = 1800.0  # for a request, from when a worker takes it; 0: none
    max_waiting: int = 4096  # open requests, beyond one for each copy


@record
@dataclass(frozen=True, slots=True)
class RequestLimits:
    """Those that have a flag."""

    max_body_bytes: int = 64 * 2**20
    max_json_depth: int = 100
    max_image_pixels: int = 64_000_000  # admits the 48 and 50 megapixel photos of phones
    max_frame_pixels: int = 4096 * 4096
    max_frames: int = 1024  # sampled from one video
    max_video_s: int = 2 * 3600
    max_audio_s: int = 30 * 60  # of all the files in a request
    max_media_items: int = 32
    max_total_tokens: int | None = None  # of a prompt and its reply; None: the model's context
    max_schema_characters: int = 2**17  # of a schema or regex with the tools, or of a template's arguments

    @property
    def max_video_packets(self) -> int:
        """A short limit on length must still admit slow motion, so only a long one moves this."""
        return 60 * max(self.max_video_s, DEFAULT_LIMITS.max_video_s)

    @property
    def decoder_memory_bytes(self) -> int:
        return max(MAX_DECODER_MEMORY_BYTES, 32 * self.max_image_pixels)


DEFAULT_LIMITS = RequestLimits()


def past_limit(
    found: str, limit: int, flag: str, code: ErrorCode = ErrorCode.TOO_LARGE, *, unit: str = ""
) -> HandrailError:
    """`found` is the start of a sentence that says what the request has."""
    most = f"{limit:,} {unit}".strip()
    return HandrailError(f"{found}; the limit is {most} ({flag}).", code)


MAX_STOP_STRINGS = 16

# JSON that the front parses, apart from the elements of its tensors.
MAX_JSON_NODES = 2**18  # strings, keys, lists and objects
MAX_JSON_VALUES = 2**20 + MAX_JSON_NODES  # items of lists and objects; admits MAX_PROMPT_IDS

MAX_CLASSES = 2**18  # in one output of the classification extension
MAX_LABEL_CHARACTERS = 2**22  # of a KServe request's id, names and parameters together

# One image or video.
MAX_MEDIA_BYTES = 256 * 2**20
MAX_ASPECT_RATIO = 200
MAX_SAMPLED_BYTES = 2 * 2**30  # as RGB; admits 64 frames of 4K
MAX_DECODED_BYTES = 4 * 2**30  # as RGB, of all the images and videos in a request

# The processes that decode them.
MAX_DECODERS = 6  # one for each request that may hold pixels
MAX_DECODER_THREADS = 4  # each holds a stack and frames of its own, and the model needs the cores too
MAX_DECODER_MEMORY_BYTES = 2 * 2**30  # with the default limit on pixels
DECODE_TIMEOUT_S = 120.0

# Media given by URL.
MAX_URL_CHARACTERS = 8192
MAX_REDIRECTS = 5
MAX_FETCHED_IMAGE_BYTES = 64 * 2**20  # a video may have MAX_MEDIA_BYTES
MAX_FETCHED_BYTES = 256 * 2**20  # of all the URLs in a request
FETCH_IMAGE_TIMEOUT_S = 10.0
FETCH_VIDEO_TIMEOUT_S = 30.0
FETCH_TIMEOUT_S = 60.0  # for all the URLs in a request

# The options of one request for generation.
MAX_CHOICES = 16  # replies to one prompt
MAX_GENERATIONS = 128  # replies to all of its prompts
MAX_PROMPT_IDS = 2**20
MAX_PROMPT_CHARACTERS = 2**24
MAX_MESSAGES = 2**14
MAX_TOKENIZED = 2**17  # tokens in an answer of /tokenize, unless the context holds more
MAX_TOP_TOKENS = 20
MAX_BIASED_TOKENS = 1024
MAX_TOOLS = 128
MAX_DOCUMENT_DEPTH = 64  # of a schema, the tools, or the arguments of a template

# One request to a model that runs on transformers, which holds all of its input at once.
MAX_FALLBACK_PIXEL_BYTES = 512 * 2**20  # as RGB
MAX_FALLBACK_PROMPT_LOGITS = 2**29

# One request to a pipeline.
MAX_PIPELINE_TEXTS = 2048
MAX_PIPELINE_CHARACTERS = 2**22  # of all its texts
MAX_PIPELINE_QUESTIONS = 32
MAX_PIPELINE_WINDOWS = 2048
MAX_PIPELINE_FILLINGS = 4096  # of one text's masks; each is answered with the whole text
MAX_SPARSE_CHARACTERS = 2**19  # of one text, that do not fill the context
MAX_PIPELINE_TOKENS = 8192  # to generate
