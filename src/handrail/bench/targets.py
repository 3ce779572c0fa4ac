"""What the load loop needs of a protocol."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Protocol

_MAX_DETAIL_CHARACTERS = 300


class RequestError(Exception):
    """`cause` is one of a few phrases, by which failures are counted. `detail` may be the server's text."""

    def __init__(self, cause: str, detail: str = "") -> None:
        self.cause = cause
        self.detail = detail[:_MAX_DETAIL_CHARACTERS] + "..." * (len(detail) > _MAX_DETAIL_CHARACTERS)
        super().__init__(f"{cause}: {self.detail}" if detail else cause)


@dataclass(slots=True)
class RequestSample:
    """One request, filled in as its answer arrives. Times are readings of `perf_counter`."""

    sent_s: float = field(default_factory=perf_counter)
    ended_s: float = 0.0
    chunks_s: list[float] = field(default_factory=list)  # of the events of a stream that held output
    prompt_tokens: int | None = None  # these two are the server's own figures
    output_tokens: int | None = None


class Client(Protocol):
    """One connection, which carries one request at a time and is opened again after it breaks."""

    async def send(self, request: bytes) -> RequestSample:
        """Raises RequestError."""

    async def aclose(self) -> None: ...


@dataclass(frozen=True, slots=True)
class BenchTarget:
    protocol: str
    url: str
    model: str | None
    request: Callable[[int], bytes]  # from its number; it is built before its clock starts
    new_client: Callable[[], Client]
