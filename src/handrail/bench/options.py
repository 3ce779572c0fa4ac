"""What the user asked for. None means that the flag was not given, so that it can be refused if it was."""

import math
from dataclasses import dataclass

from handrail.core.errors import HandrailError

DEFAULT_REQUESTS = 100_000
DEFAULT_SECONDS = 10.0
DEFAULT_PROMPT_TOKENS = 128
DEFAULT_NEW_TOKENS = 64
_TIMEOUT_S = 120.0


@dataclass(frozen=True, slots=True)
class Workload:
    """What each request holds."""

    model: str | None = None
    prompt_tokens: int | None = None
    max_new_tokens: int | None = None
    data: bytes | None = None

    def __post_init__(self) -> None:
        if self.data is not None and (self.prompt_tokens or self.max_new_tokens):
            raise HandrailError("--data is the whole request; leave out the flags that build one.")
        if self.model is not None and not (self.model and self.model.isprintable()):
            raise HandrailError("--model must be a model's name.")

    @property
    def new_tokens(self) -> int:
        return self.max_new_tokens or DEFAULT_NEW_TOKENS


@dataclass(frozen=True, slots=True)
class LoadProfile:
    """How many requests are sent, and for how long. The first bound that is reached ends the run."""

    clients: int
    requests: int | None
    seconds: float | None
    timeout_s: float  # for one request


def plan_load(clients: int, requests: int | None, seconds: float | None) -> LoadProfile:
    if seconds is not None and not 0 < seconds < math.inf:
        raise HandrailError("--seconds must be a number above 0.")
    if requests is not None and requests < clients:
        raise HandrailError(f"--requests must be at least --clients, which is {clients}.")
    if requests is None and seconds is None:
        requests, seconds = DEFAULT_REQUESTS, DEFAULT_SECONDS
    return LoadProfile(clients, requests, seconds, max(_TIMEOUT_S, seconds or 0))
