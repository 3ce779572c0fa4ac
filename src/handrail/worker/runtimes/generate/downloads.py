"""Fetches a request's media URLs once, however many replies it asks for."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from handrail.core.requests import Media
from handrail.core.specs import FetchPolicy
from handrail.inputs.generation import media_of
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess
from handrail.worker.runtimes.generate.preparation import Preparation, slot

_REQUESTS_WITH_DOWNLOADS = 16


class Downloads:
    """Any thread may use it. Building one checks the policy."""

    def __init__(self, policy: FetchPolicy) -> None:
        self._fetcher = Fetcher(policy, NetworkAccess())
        self._slots = threading.BoundedSemaphore(_REQUESTS_WITH_DOWNLOADS)

    @contextmanager
    def fetch(self, preparation: Preparation) -> Iterator[list[Media]]:
        """Decode the files inside the block, so that only so many requests hold them at once."""
        media, is_cancelled = media_of(preparation.request), preparation.is_cancelled

        def download() -> list[Media]:
            decoding.enter_context(slot(self._slots, is_cancelled))
            return self._fetcher.fetch(media, is_cancelled)

        with ExitStack() as decoding:
            yield preparation.once("files", download) if any(item.url for item in media) else media
