"""Bounds the requests that libraries make to the Hub while a checkpoint loads from its folder.

bitsandbytes looks for a kernel there as it is imported, which PEFT does too. The Hub's client would wait
for ever, so a silent Hub would hold up a model that needs nothing from it.
"""

from typing import Any

from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory


def bound_hub_requests() -> None:
    """For the whole process, so not where the user's own code runs."""
    set_client_factory(_make_client)


def _make_client() -> Any:
    client = default_client_factory()
    client.event_hooks["request"].append(_fill_timeouts)
    return client


def _fill_timeouts(request: Any) -> None:
    """Callers pass None, which would override a default of the client's."""
    given = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: given[phase] or constants.HF_HUB_ETAG_TIMEOUT for phase in given}
