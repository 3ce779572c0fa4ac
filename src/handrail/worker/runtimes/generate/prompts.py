"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

import re
from contextlib import ExitStack
from functools import cache, partial

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_DECODED_BYTES
from handrail.core.requests import Media
from handrail.engine.engine import Prompt, TooLongError
from handrail.engine.models import TileEncoder
from handrail.engine.models.projection import Adapter
from handrail.engine.vision_cache import VisionCache, digest_of
from handrail.inputs.generation import media_of
from handrail.media.budget import PixelBudget
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import IsCancelled, Preparation, slot
from handrail.worker.runtimes.generate.tilers import PromptVisual, Tiler
from handrail.worker.runtimes.generate.tokens import TextEncoder


class PromptBuilder:
    """Any thread may use it. Without an `encoder`, the model reads text only."""

    def __init__(
        self,
        text: TextEncoder,
        encoder: TileEncoder | None,
        reader: PixelReader,
        cache: VisionCache[PromptVisual],
    ) -> None:
        self._text = text
        self._tiler = Tiler(text, encoder, reader) if encoder else None
        self._reader = reader
        self._vision_cache = cache

    def build(self, preparation: Preparation, adapter: Adapter | None, held: ExitStack) -> Prompt:
        """Close `held` when the engine has read the prompt, or is no longer to."""
        request = preparation.request
        salt = request.cache_salt.encode(errors="surrogatepass")
        if not (media := media_of(request)):
            return Prompt(self._text.encode(preparation), (), adapter, salt)
        pieces = self._split_at_markers(preparation, media)
        scope = (
            (adapter.digest if adapter and adapter.changes_vision else bytes(32)) + self._text.digest + salt
        )
        with self._reader.fetch(preparation) as files:
            visuals = self._read_visuals(files, scope, preparation.is_cancelled, held)
        held.callback(self._vision_cache.keep, visuals)
        pieces[1::2] = [visual.text for visual in visuals]
        return Prompt(self._text.encode(preparation, "".join(pieces)), tuple(visuals), adapter, salt)

    def _split_at_markers(self, preparation: Preparation, media: list[Media]) -> list[str]:
        """Every second piece is the placeholder of one image or video."""
        text = self._text.text_of(preparation)  # first, as it refuses media for a model that does not see
        assert self._tiler is not None
        markers = list(map(self._tiler.marker, media))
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
        take_slot_once = cache(lambda: held.enter_context(slot(self._reader.pixel_slots, is_cancelled)))
        budget = PixelBudget(MAX_DECODED_BYTES, self._reader.decoders.limits)
        visuals: list[PromptVisual] = []
        for item in media:
            digest = digest_of(item, scope)
            if (visual := self._vision_cache.find(digest)) is None:
                take_slot_once()
                visual = self._vision_cache.find_or_make(
                    digest, partial(self._tiler.tile, item, digest, budget, is_cancelled)
                )
            visuals.append(visual)
            if sum(len(visual.layout) for visual in visuals) >= self._text.context_tokens:
                raise TooLongError(
                    f"The images and videos alone overflow the context of {self._text.context_tokens} tokens."
                )
        return visuals
