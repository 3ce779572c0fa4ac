"""Bounds on what one request may cost."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class QueueLimits:
    """Of one model."""

    timeout_s: float = 600.0  # for a request, from when a worker takes it; 0: none
    max_waiting: int = 1024


MAX_BODY_BYTES = 64 * 2**20
MAX_MEDIA_ITEMS = 32
MAX_STOP_STRINGS = 16

# One image or video.
MAX_MEDIA_BYTES = 256 * 2**20
MAX_IMAGE_PIXELS = 64_000_000  # admits the 48 and 50 megapixel photos of phones
MAX_ASPECT_RATIO = 200
MAX_FRAME_PIXELS = 4096 * 4096
MAX_VIDEO_DURATION_S = 2 * 3600
MAX_VIDEO_FRAMES = 60 * MAX_VIDEO_DURATION_S
MAX_SAMPLED_FRAMES = 1024
MAX_SAMPLED_BYTES = 2 * 2**30  # as RGB; admits 64 frames of 4K

# The processes that decode them.
MAX_DECODERS = 4
MAX_DECODER_THREADS = 4  # each holds a stack and frames of its own, and the model needs the cores too
MAX_DECODER_MEMORY_BYTES = 2 * 2**30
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
MAX_TOP_TOKENS = 20
MAX_BIASED_TOKENS = 1024
MAX_TOOLS = 128
MAX_DOCUMENT_CHARACTERS = 2**17  # a schema, a pattern, all the tools, or the arguments of a template
MAX_DOCUMENT_DEPTH = 64

# One request to a model that runs on transformers, which holds all of its input at once.
MAX_FALLBACK_PIXEL_BYTES = 512 * 2**20  # as RGB
MAX_FALLBACK_PROMPT_LOGITS = 2**29

# One request to a pipeline.
MAX_PIPELINE_TEXTS = 2048
MAX_PIPELINE_CHARACTERS = 2**22  # of all its texts
MAX_AUDIO_DURATION_S = 30 * 60  # of all its files
