"""Replaces the URLs in a request by their bytes, within the operator's policy and the request's limits."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from handrail.core import limits
from handrail.core.requests import Media, Modality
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

    def fetch(self, items: Sequence[Media], is_cancelled: Callable[[], bool]) -> list[Media]:
        """Blocks. Give it all of a request's items at once, as they share the limits."""
        deadline = time.monotonic() + limits.FETCH_TIMEOUT_S
        left_bytes = limits.MAX_FETCHED_BYTES
        fetched = list(items)
        for index, item in enumerate(items):
            if item.url:
                data = self._read(item.url, _limits_for(item.modality, left_bytes, deadline, is_cancelled))
                left_bytes -= len(data)
                fetched[index] = replace(item, data=data, url="")
        return fetched

    def _read(self, url: str, file_limits: FetchLimits) -> bytes:
        file_limits.check_time()
        if url[:5].lower() == "file:":
            return read_file(url, self._root, file_limits)
        return self._downloader.download(url, file_limits)


def _limits_for(
    modality: Modality, left_bytes: int, request_deadline: float, is_cancelled: Callable[[], bool]
) -> FetchLimits:
    """The item's own limits, or what remains of the request's where that is less."""
    max_bytes, timeout_s = {
        Modality.IMAGE: (limits.MAX_FETCHED_IMAGE_BYTES, limits.FETCH_IMAGE_TIMEOUT_S),
        Modality.VIDEO: (limits.MAX_MEDIA_BYTES, limits.FETCH_VIDEO_TIMEOUT_S),
    }[modality]
    too_large = f"The {modality.value} at the URL is larger than the limit of {max_bytes >> 20} MiB."
    if left_bytes < max_bytes:
        max_bytes = left_bytes
        too_large = f"The request's URLs together hold more than {limits.MAX_FETCHED_BYTES >> 20} MiB."
    deadline = time.monotonic() + timeout_s
    too_slow = f"Fetching the {modality.value} took more than {timeout_s:g} s."
    if request_deadline < deadline:
        deadline = request_deadline
        too_slow = f"Fetching the request's URLs took more than {limits.FETCH_TIMEOUT_S:g} s in all."
    return FetchLimits(max_bytes, too_large, deadline, too_slow, is_cancelled)
