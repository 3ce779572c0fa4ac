"""Logs a handler's errors: those that it raises, and those that it returns as ordinary values."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Call
from handrail.patches.compat.hints import suggest_compat, suggest_remedy
from handrail.worker.faults import retire_if_gpu_failed

logger = logging.getLogger("handrail")

_MAX_LOGGED_CHARACTERS = 2000


@contextmanager
def reporting_exceptions() -> Iterator[None]:
    try:
        yield
    except HandrailError:  # already fit to show, and has its own code
        raise
    except (Exception, asyncio.CancelledError) as error:
        logger.exception("The handler raised an exception.")
        suggest_remedy(error)
        # InferenceClient reads this text to decide on a retry, so nothing is added to it.
        text, name = str(error), type(error).__name__
        raise HandrailError(text or name, ErrorCode.USER_CODE, name if text else "") from error


def report_returned_error(result: object, call: Call) -> bool:
    """Whether a dict, or any dict in a list, has a truthy "error". The first is logged."""
    for item in result if isinstance(result, list | tuple) else [result]:
        with suppress(Exception):  # an array has no truth value, and is a measurement anyway
            if isinstance(item, dict) and (error := item.get("error")):
                text = str(error)
                # Quoted, as it may repeat a client's input, whose line breaks could forge entries.
                logger.warning("The handler returned an error: %r", text[:_MAX_LOGGED_CHARACTERS])
                suggest_compat(text)
                retire_if_gpu_failed(text, call)
                return True
    return False
