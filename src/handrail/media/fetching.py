"""Replaces the URLs in a request by their bytes, within the operator's policy and the request's limits."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from handrail.core import limits
from handrail.core.requests import Media
from handrail.core.specs import FetchPolicy
from handrail.media.addresses import read_hosts
from handrail.media.downloads import Downloader
from handrail.media.fetch_limits import FetchLimits
from handrail.media.files import read_file
from handrail.media.network import NetworkAccess


class Fetcher:
    """Building one checks the policy. Any thread may use it."""

    def __init__(self, policy: FetchPolicy, network: NetworkAccess) -> None:
        self._root = policy.root
        self._downloader = Downloader(read_hosts(policy.hosts), network)

    def for_request(self, is_cancelled: Callable[[], bool]) -> "UrlReader":
        return UrlReader(self._downloader, self._root, is_cancelled)

    def fetch(self, items: Sequence[Media], is_cancelled: Callable[[], bool]) -> list[Media]:
        """Blocks. Give it all of a request's items at once, as they share the limits."""
        urls = self.for_request(is_cancelled)
        return [
            replace(item, data=urls.read(item.url, item.modality.value), url="") if item.url else item
            for item in items
        ]


class UrlReader:
    """For one request, whose URLs share the limits."""

    def __init__(self, downloader: Downloader, root: str | None, is_cancelled: Callable[[], bool]) -> None:
        self._downloader = downloader
        self._root = root
        self._is_cancelled = is_cancelled
        self._left_bytes = limits.MAX_FETCHED_BYTES
        self._left_s = limits.FETCH_TIMEOUT_S

    def read(self, url: str, noun: str) -> bytes:
        """Blocks. `noun` is image, audio or video."""
        began = time.monotonic()
        file_limits = self._limits_for(noun, began)
        file_limits.check_time()
        if url[:5].lower() == "file:":
            data = read_file(url, self._root, file_limits)
        else:
            data = self._downloader.download(url, file_limits)
        self._left_bytes -= len(data)
        self._left_s -= time.monotonic() - began
        return data

    def _limits_for(self, noun: str, now: float) -> FetchLimits:
        """The file's own limits, or what remains of the request's where that is less."""
        max_bytes, timeout_s = limits.MAX_MEDIA_BYTES, limits.FETCH_VIDEO_TIMEOUT_S
        if noun == "image":
            max_bytes, timeout_s = limits.MAX_FETCHED_IMAGE_BYTES, limits.FETCH_IMAGE_TIMEOUT_S
        too_large = f"The {noun} at the URL is larger than the limit of {max_bytes >> 20} MiB."
        if self._left_bytes < max_bytes:
            max_bytes = self._left_bytes
            too_large = f"The request's URLs together hold more than {limits.MAX_FETCHED_BYTES >> 20} MiB."
        too_slow = f"Fetching the {noun} took more than {timeout_s:g} s."
        if self._left_s < timeout_s:
            timeout_s = self._left_s
            too_slow = f"Fetching the request's URLs took more than {limits.FETCH_TIMEOUT_S:g} s in all."
        return FetchLimits(max_bytes, too_large, now + timeout_s, too_slow, self._is_cancelled)
