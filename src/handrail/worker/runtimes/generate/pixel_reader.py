"""From a request's URLs and files to pixels, within bounds that all of a model's requests share."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers.video_utils import VideoMetadata

from handrail.core.owner import Owner
from handrail.core.requests import Media, Modality
from handrail.core.specs import FetchPolicy
from handrail.inputs.generation import media_of
from handrail.media.budget import PixelBudget
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from handrail.media.network import NetworkAccess
from handrail.media.records import Picture
from handrail.system.cores import usable_cores
from handrail.worker.runtimes.generate.preparation import IsCancelled, Preparation
from handrail.worker.runtimes.generate.turns import FairSlots

_REQUESTS_WITH_DOWNLOADS = 16
_FEW_IMAGES = 4


class MediaSlots:
    """A video keeps its slot for minutes, so a key's large requests and its small ones count as two keys.

    There are two spare slots, and large requests can take only one of them.
    """

    def __init__(self, count: int) -> None:
        self._all, self._large = FairSlots(count, spare=2), FairSlots(count, spare=1)

    @contextmanager
    def hold(self, preparation: Preparation, media: Sequence[Media]) -> Iterator[None]:
        is_large = len(media) > _FEW_IMAGES or any(item.modality is Modality.VIDEO for item in media)
        key, request = preparation.owner
        owner = Owner(repr((key, is_large)), request)
        with ExitStack() as held:
            for slots in (self._large, self._all) if is_large else (self._all,):
                held.enter_context(slots.hold(owner, preparation.is_cancelled))
            yield


class PixelReader:
    """Any thread may use it. Building one checks the policy."""

    def __init__(self, policy: FetchPolicy, decoders: Decoders, requests_with_pixels: int) -> None:
        self.decoders = decoders
        # Pixels are far larger than the files they come from, so only so many requests hold them at once.
        # Each uses one decoder at a time, so with a decoder for each slot no other queue forms.
        self.pixel_slots = MediaSlots(requests_with_pixels)
        # For resizing a video's frames, which takes cores and the GIL from the model's steps.
        self.frame_slots = threading.BoundedSemaphore(max(usable_cores() // 4, 1))
        self._download_slots = MediaSlots(_REQUESTS_WITH_DOWNLOADS)
        self._fetcher = Fetcher(policy, NetworkAccess())

    @contextmanager
    def fetch(self, preparation: Preparation) -> Iterator[list[Media]]:
        """Once, however many replies are asked for. Decode the files inside the block, which holds a slot."""
        media, is_cancelled = media_of(preparation.request), preparation.is_cancelled

        def download() -> list[Media]:
            decoding.enter_context(self._download_slots.hold(preparation, media))
            return self._fetcher.fetch(media, is_cancelled)

        with ExitStack() as decoding:
            yield preparation.once("files", download) if any(item.url for item in media) else media

    @contextmanager
    def read_video(
        self,
        media: Media,
        choose_frames: Callable[[Any], list[int]],
        budget: PixelBudget,
        is_cancelled: IsCancelled,
    ) -> Iterator[tuple[Iterator[Picture], Any]]:
        """The chosen frames, each decoded when it is asked for, and what a processor must be told of them."""
        with self.decoders.open_video(media.data, is_cancelled) as video:
            facts = video.facts
            metadata = VideoMetadata(
                facts.frame_count, facts.fps, facts.width, facts.height, facts.duration_s
            )
            metadata.frames_indices = indices = choose_frames(metadata)
            budget.spend(facts.width, facts.height, len(indices))
            yield video.frames(indices), metadata
