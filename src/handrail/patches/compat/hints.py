"""Suggests a remedy for an error in a user's code: `--compat`, or else an older transformers.

What `--compat` would cure is recognised by its text, as a handler may return that and not raise.
"""

import logging
import re
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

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
_OLD_GENERATING = re.compile(
    r"'>' not supported between instances of '(int|NoneType)' and '(int|NoneType)'"
    r"|not used by the model: \[[^]]*'(generation_kwargs|forced_decoder_ids)'|`temperature` \(=0(\.0)?\)"
)
# A lower bound alone is no pin: code written for 4.40 may well ask for >=4.40.
_PINNED = re.compile(
    rb"^[^\w#\n]*transformers\s*(\[.*?\])?\s*(@|[^#;\n]*(==|~=|<|>=?\s*[5-9]))", re.IGNORECASE | re.MULTILINE
)
# The cause may be at either end, and a client's own input in between.
_SEARCHED_CHARACTERS = 4096

# Taken for good by the first suggestion, or by the flag itself.
_only_turn = threading.Lock()
# Taken for good by the first suggestion of a pin, or by a pin that is there.
_pin_turn = threading.Lock()


def suggest_remedy(error: BaseException) -> None:
    """Log what may cure this error: each remedy once in a process."""
    if suggestion := take_remedy(error):
        logger.warning("%s", suggestion)


def take_remedy(error: BaseException) -> str | None:
    """What `suggest_remedy` would log, for a caller that shows it in another way."""
    causes = _with_causes(error)
    if suggestion := _take_suggestion("\n".join(map(str, causes))):
        return suggestion
    version = getattr(sys.modules.get("transformers"), "__version__", "4.")
    if version.startswith("4.") or not any(map(_is_from_transformers, causes)):
        return None
    is_machines_fault = any(isinstance(cause, OSError | MemoryError) for cause in causes)
    if is_machines_fault or not _pin_turn.acquire(blocking=False):
        return None
    return (
        f"This failed inside transformers {version}. If the code was written for an older one, pin that in "
        "the model's requirements.txt, as with the line transformers<5, or install it where --python points."
    )


def note_pin(folder: Path) -> None:
    """An author who chose a version needs no advice to."""
    with suppress(OSError):
        if _PINNED.search((folder / "requirements.txt").read_bytes().replace(b"\0", b"")):  # also in UTF-16
            _pin_turn.acquire(blocking=False)


def suggest_compat(text: str) -> None:
    """Log a suggestion of the flag if it would cure this error: once in a process, and not if it is on."""
    if suggestion := _take_suggestion(text):
        logger.warning("%s", suggestion)


def stop_suggesting() -> None:
    _only_turn.acquire(blocking=False)


def _take_suggestion(text: str) -> str | None:
    suggestion = None if _only_turn.locked() else _suggestion_for(text)
    return suggestion if suggestion and _only_turn.acquire(blocking=False) else None


def _suggestion_for(text: str) -> str | None:
    text = f"{text[:_SEARCHED_CHARACTERS]}\n{text[-_SEARCHED_CHARACTERS:]}"
    if _NO_CUDA.search(text):
        return "This code asks for CUDA, and there is none: --compat runs it on the device that exists."
    if _OLD_QUANTISING.search(text):
        return "transformers 5 dropped load_in_4bit= and load_in_8bit=: --compat makes them work."
    # Other code can fail in the same words, so these are hedged.
    if "transformers" in sys.modules and _OLD_ORDER.search(text):
        return "If this code calls processor(text, image), as transformers 4 allowed, --compat makes it work."
    if "transformers" in sys.modules and _OLD_GENERATING.search(text):
        return "If this code passes a whole generation config, as for transformers 4, --compat makes it work."
    return None


def _with_causes(error: BaseException) -> list[BaseException]:
    """Constructors often catch an error and raise their own in its place."""
    found: dict[int, BaseException] = {}
    cause: BaseException | None = error
    while cause is not None and id(cause) not in found:
        found[id(cause)] = cause
        cause = cause.__cause__ or cause.__context__
    return list(found.values())


def _is_from_transformers(error: BaseException) -> bool:
    if isinstance(error, ImportError):  # any other package that is missing has its own remedy
        modules = [error.name or ""]
    else:
        frames = traceback.walk_tb(error.__traceback__)
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    return any(module.partition(".")[0] == "transformers" for module in modules)
