"""Recognises the errors that `--compat` would cure, from their text: a handler may return it, not raise."""

import logging
import re
import sys
import threading

logger = logging.getLogger("handrail")

_NO_CUDA = re.compile(
    "Torch not compiled with CUDA enabled|Found no NVIDIA driver|No CUDA GPUs are available"
    "|CUDA driver version is insufficient|no CUDA-capable device is detected"
    "|Attempting to deserialize object on a CUDA device|Cannot access accelerator device when none"
    "|PyTorch is not linked with support for cuda|Cannot get CUDA generator without"
    "|has no attribute '_cuda_|invalid argument to reset_peak_memory_stats"
)
_OLD_QUANTISING = re.compile("unexpected keyword argument '(load_in_[48]bit|bnb_4bit_|llm_int8_)")
_OLD_ORDER = re.compile(
    r"Image(File)?' object is not (iterable|subscriptable)|multiple values for argument 'images'"
    "|Incorrect image source|Invalid input text. Please provide a string"
)
# The cause may be at either end, and a client's own input in between.
_SEARCHED_CHARACTERS = 4096

# Taken for good by the first suggestion, or by the flag itself.
_only_turn = threading.Lock()


def suggest_compat(text: str) -> None:
    """Log a suggestion of the flag if it would cure this error: once in a process, and not if it is on."""
    if suggestion := take_suggestion(text):
        logger.warning("%s", suggestion)


def take_suggestion(text: str) -> str | None:
    """What `suggest_compat` would log, for a caller that shows it in another way."""
    suggestion = None if _only_turn.locked() else _suggestion_for(text)
    return suggestion if suggestion and _only_turn.acquire(blocking=False) else None


def stop_suggesting() -> None:
    _only_turn.acquire(blocking=False)


def _suggestion_for(text: str) -> str | None:
    text = f"{text[:_SEARCHED_CHARACTERS]}\n{text[-_SEARCHED_CHARACTERS:]}"
    if _NO_CUDA.search(text):
        return "This code asks for CUDA, and there is none: --compat runs it on the device that exists."
    if _OLD_QUANTISING.search(text):
        return "transformers 5 dropped load_in_4bit= and load_in_8bit=: --compat makes them work."
    # Other code can fail in the same words, so this one is hedged.
    if "transformers" in sys.modules and _OLD_ORDER.search(text):
        return "If this code calls processor(text, image), as transformers 4 allowed, --compat makes it work."
    return None
