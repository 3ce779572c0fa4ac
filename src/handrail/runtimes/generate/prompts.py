"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, Media
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models.projection import Adapter
from handrail.media.decoders import Decoders
from handrail.media.fetching import Fetcher
from handrail.runtimes.generate.pictures.cache import VisionCache, WordedVisual, digest_of
from handrail.runtimes.generate.pictures.tilers import Tiler
from handrail.runtimes.generate.tokens import TextEncoder, media_of

# Pixels are far larger than the files they come from, so only so many requests hold them at once.
_REQUESTS_WITH_PIXELS = 4
_REQUESTS_WITH_DOWNLOADS = 16
_POLL_S = 0.1

IsCancelled = Callable[[], bool]


class PromptBuilder:
    """Any thread may use it."""

    def __init__(
        self, text: TextEncoder, engine: Engine, decoders: Decoders, seen: VisionCache, fetcher: Fetcher
    ) -> None:
        encoder = engine.network.encoder
        self._text = text
        self._context_tokens = engine.context_tokens
        self._tiler = Tiler(text.processor, encoder, decoders, engine.context_tokens) if encoder else None
        self._seen = seen
        self._fetcher = fetcher
        self._download_slots = threading.BoundedSemaphore(_REQUESTS_WITH_DOWNLOADS)
        self._pixel_slots = threading.BoundedSemaphore(_REQUESTS_WITH_PIXELS)

    def build(
        self, request: GenerationRequest, adapter: Adapter | None, is_cancelled: IsCancelled, held: ExitStack
    ) -> Prompt:
        """Close `held` when the engine has read the prompt, or is no longer to."""
        salt = request.cache_salt.encode(errors="surrogatepass")
        if not (media := media_of(request)):
            return Prompt(self._text.encode(request), (), adapter, salt)
        if request.truncate:
            raise HandrailError("A prompt with images or videos cannot be truncated.")
        pieces = self._split_at_markers(self._text.text_of(request), media)
        scope = (adapter.digest if adapter and adapter.changes_vision else bytes(32)) + salt
        with _slot(self._download_slots, is_cancelled) if any(item.url for item in media) else nullcontext():
            visuals = self._see(self._fetcher.fetch(media, is_cancelled), scope, is_cancelled, held)
        held.callback(self._seen.keep, visuals)
        pieces[1::2] = [visual.text for visual in visuals]
        return Prompt(self._text.encode(request, "".join(pieces)), tuple(visuals), adapter, salt)

    def _split_at_markers(self, text: str, media: list[Media]) -> list[str]:
        """Every second piece is the placeholder of one image or video."""
        assert self._tiler is not None
        if any(item.modality not in self._tiler.markers for item in media):
            raise HandrailError("This model reads text and images, but the request has a video.")
        markers = [self._tiler.markers[item.modality] for item in media]
        pieces = re.split(f"({'|'.join(map(re.escape, set(markers)))})", text)
        if pieces[1::2] != markers:
            counts = f"{len(pieces) // 2} image and video placeholders for {len(media)} images and videos"
            advice = "a chat's template adds them, so its text must have none"
            raise HandrailError(f"The prompt has {counts} ({markers[0]}); {advice}.")
        return pieces

    def _see(
        self, media: list[Media], scope: bytes, is_cancelled: IsCancelled, held: ExitStack
    ) -> list[WordedVisual]:
        assert self._tiler is not None
        take_slot_once = cache(lambda: held.enter_context(_slot(self._pixel_slots, is_cancelled)))
        visuals: list[WordedVisual] = []
        for item in media:
            digest = digest_of(item, scope)
            if (visual := self._seen.find(digest)) is None:
                take_slot_once()
                visual = self._seen.find_or_make(digest, partial(self._tiler.tile, item, is_cancelled))
            visuals.append(visual)
            if sum(len(visual.layout) for visual in visuals) >= self._context_tokens:
                raise HandrailError(
                    f"The images and videos alone overflow the context of {self._context_tokens} tokens."
                )
        return visuals


@contextmanager
def _slot(slots: threading.Semaphore, is_cancelled: IsCancelled) -> Iterator[None]:
    while not slots.acquire(timeout=_POLL_S):
        if is_cancelled():
            raise HandrailError("The request was cancelled.")
    try:
        yield
    finally:
        slots.release()
