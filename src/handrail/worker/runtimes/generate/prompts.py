"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

import copy
import re
import threading
from contextlib import ExitStack
from functools import cache, partial

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_DECODED_BYTES
from handrail.core.requests import Media
from handrail.engine.engine import Engine, Prompt, TooLongError
from handrail.engine.models.projection import Adapter
from handrail.engine.vision_cache import VisionCache, digest_of
from handrail.engine.visual import Visual
from handrail.inputs.generation import media_of
from handrail.media.budget import PixelBudget
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.downloads import Downloads
from handrail.worker.runtimes.generate.preparation import IsCancelled, Preparation, slot
from handrail.worker.runtimes.generate.tilers import Tiled, Tiler
from handrail.worker.runtimes.generate.tokens import TextEncoder

# Pixels are far larger than the files they come from, so only so many requests hold them at once.
_REQUESTS_WITH_PIXELS = 4


class PromptVisual(Visual):
    def __init__(self, digest: bytes, tiled: Tiled) -> None:
        super().__init__(digest, tiled.tiles, tiled.layout)
        self.text = tiled.text


def _tile(
    tiler: Tiler, media: Media, digest: bytes, budget: PixelBudget, is_cancelled: IsCancelled
) -> PromptVisual:
    return PromptVisual(digest, tiler.tile(media, budget, is_cancelled))


class PromptBuilder:
    """Any thread may use it."""

    def __init__(
        self,
        text: TextEncoder,
        engine: Engine,
        decoders: Decoders,
        vision_cache: VisionCache[PromptVisual],
        downloads: Downloads,
    ) -> None:
        self._encoder, self._decoders = engine.network.encoder, decoders
        self._text = text
        self._context_tokens = text.context_tokens
        self._limits = decoders.limits
        self._tiler = self._make_tiler(text)
        self._vision_cache = vision_cache
        self._downloads = downloads
        self._pixel_slots = threading.BoundedSemaphore(_REQUESTS_WITH_PIXELS)

    def with_text(self, text: TextEncoder) -> "PromptBuilder":
        """For an adapter. The caches and the bounds on downloads and pixels stay shared."""
        other = copy.copy(self)
        other._text, other._tiler = text, self._make_tiler(text)
        return other

    def build(self, preparation: Preparation, adapter: Adapter | None, held: ExitStack) -> Prompt:
        """Close `held` when the engine has read the prompt, or is no longer to."""
        request = preparation.request
        salt = request.cache_salt.encode(errors="surrogatepass")
        if not (media := media_of(request)):
            return Prompt(self._text.encode(preparation), (), adapter, salt)
        if request.truncate:
            raise HandrailError("A prompt with images or videos cannot be truncated.")
        pieces = self._split_at_markers(preparation, media)
        scope = (
            (adapter.digest if adapter and adapter.changes_vision else bytes(32)) + self._text.digest + salt
        )
        with self._downloads.fetch(preparation) as files:
            visuals = self._read_visuals(files, scope, preparation.is_cancelled, held)
        held.callback(self._vision_cache.keep, visuals)
        pieces[1::2] = [visual.text for visual in visuals]
        return Prompt(self._text.encode(preparation, "".join(pieces)), tuple(visuals), adapter, salt)

    def _make_tiler(self, text: TextEncoder) -> Tiler | None:
        if self._encoder is None:
            return None
        return Tiler(text.processor, self._encoder, self._decoders, text.context_tokens)

    def _split_at_markers(self, preparation: Preparation, media: list[Media]) -> list[str]:
        """Every second piece is the placeholder of one image or video."""
        text = self._text.text_of(preparation)  # first, as it refuses media for a model that does not see
        assert self._tiler is not None
        if any(item.modality not in self._tiler.markers for item in media):
            raise HandrailError("This model reads text and images, but the request has a video.")
        markers = [self._tiler.markers[item.modality] for item in media]
        pieces = re.split(f"({'|'.join(map(re.escape, set(markers)))})", text)
        if pieces[1::2] != markers:
            counts = f"{len(pieces) // 2} image and video placeholders for {len(media)} images and videos"
            is_chat = isinstance(preparation.request.prompt, tuple)
            advice = "the template adds them, so write none" if is_chat else "write one for each"
            raise HandrailError(f"The prompt has {counts} ({markers[0]}); {advice}.")
        return pieces

    def _read_visuals(
        self, media: list[Media], scope: bytes, is_cancelled: IsCancelled, held: ExitStack
    ) -> list[PromptVisual]:
        assert self._tiler is not None
        take_slot_once = cache(lambda: held.enter_context(slot(self._pixel_slots, is_cancelled)))
        budget = PixelBudget(MAX_DECODED_BYTES, self._limits)
        visuals: list[PromptVisual] = []
        for item in media:
            digest = digest_of(item, scope)
            if (visual := self._vision_cache.find(digest)) is None:
                take_slot_once()
                visual = self._vision_cache.find_or_make(
                    digest, partial(_tile, self._tiler, item, digest, budget, is_cancelled)
                )
            visuals.append(visual)
            if sum(len(visual.layout) for visual in visuals) >= self._context_tokens:
                raise TooLongError(
                    f"The images and videos alone overflow the context of {self._context_tokens} tokens."
                )
        return visuals
