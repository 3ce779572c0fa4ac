"""Header forwarding: the headers that the operator chose reach a model as string parameters."""

import re
from collections.abc import Iterable
from dataclasses import replace

from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.requests import TensorRequest
from handrail.core.signature import RESERVED_PARAMETERS


def compile_header_pattern(pattern: str | None) -> re.Pattern[str] | None:
    """None when nothing is to be forwarded."""
    try:
        return re.compile(pattern, re.IGNORECASE) if pattern else None
    except re.error as error:
        raise HandrailError(
            f"The header pattern '{pattern}' is not a regular expression: {error}."
        ) from error


def forward_headers(
    request: TensorRequest, info: ModelInfo, headers: Iterable[tuple[str, str]], pattern: re.Pattern[str]
) -> TensorRequest:
    """A header replaces a parameter of its name, so that a body cannot overrule what a gateway set."""
    if info.kind is not ModelKind.TRITON:  # the others cannot read one, and refuse what they do not know
        return request
    forwarded = {name: value for name, value in headers if pattern.search(name) and not _is_reserved(name)}
    return replace(request, parameters=request.parameters | forwarded) if forwarded else request


def _is_reserved(name: str) -> bool:
    """Browsers send a Priority header, which under a wide pattern would fail all their requests."""
    return name in RESERVED_PARAMETERS or name == "headers" or name.startswith("triton_")
