"""Fetches a request's media URLs once, however many replies it asks for."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import Family, GenerationRequest, Media
from handrail.core.specs import FetchPolicy
from handrail.inputs.generation import media_of
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess

_REQUESTS_WITH_DOWNLOADS = 16
_FAMILY_WAIT_S = 30.0  # its members come at once, unless their client leaves meanwhile
_POLL_S = 0.1

IsCancelled = Callable[[], bool]


@contextmanager
def slot(slots: threading.Semaphore, is_cancelled: IsCancelled) -> Iterator[None]:
    while not slots.acquire(timeout=_POLL_S):
        if is_cancelled():
            raise HandrailError("The request was cancelled.", ErrorCode.CANCELLED)
    try:
        yield
    finally:
        slots.release()


class _Download:
    def __init__(self) -> None:
        self.members = 0
        self.expiry: threading.Timer | None = None
        self.turn = threading.Semaphore()
        self.result: list[Media] | HandrailError | None = None


class Downloads:
    """Any thread may use it. Building one checks the policy."""

    def __init__(self, policy: FetchPolicy) -> None:
        self._fetcher = Fetcher(policy, NetworkAccess())
        self._slots = threading.BoundedSemaphore(_REQUESTS_WITH_DOWNLOADS)
        self._lock = threading.Lock()
        self._by_family: dict[Family, _Download] = {}

    @contextmanager
    def fetch(self, request: GenerationRequest, is_cancelled: IsCancelled) -> Iterator[list[Media]]:
        """Decode the files inside the block, so that only so many requests hold them at once."""
        media = media_of(request)
        if not any(item.url for item in media):
            yield media
            return
        download = self._join(request.family) if request.family else _Download()
        with ExitStack() as decoding:
            with slot(download.turn, is_cancelled):
                if download.result is None:
                    decoding.enter_context(slot(self._slots, is_cancelled))
                    try:
                        download.result = self._fetcher.fetch(media, is_cancelled)
                    except HandrailError as error:
                        download.result = HandrailError(error.message, error.code)
            if isinstance(download.result, HandrailError):
                raise HandrailError(download.result.message, download.result.code)
            yield download.result

    def _join(self, family: Family) -> _Download:
        with self._lock:
            download = self._by_family.setdefault(family, _Download())
            if download.expiry is None:
                download.expiry = threading.Timer(_FAMILY_WAIT_S, self._by_family.pop, (family, None))
                download.expiry.daemon = True
                download.expiry.start()
            download.members += 1
            if download.members == family.size:
                download.expiry.cancel()
                self._by_family.pop(family, None)
        return download
