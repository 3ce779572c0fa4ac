"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

from collections import defaultdict, deque
from contextlib import ExitStack
from functools import partial

from handrail.core.errors import HandrailError
from handrail.core.requests import Media
from handrail.engine.engine import Prompt, TooLongError
from handrail.engine.models.pictures import PromptLayout
from handrail.engine.models.projection import Adapter
from handrail.engine.vision_cache import VisionCache, digest_of
from handrail.engine.visual import Visual, locate_visuals
from handrail.inputs.generation import media_of
from handrail.media.budget import PixelBudget
from handrail.worker.runtimes.generate.picture_maker import PictureMaker
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import Preparation
from handrail.worker.runtimes.generate.tokens import TextEncoder


class PromptBuilder:
    """Any thread may use it. Without a `maker`, the model reads text only."""

    def __init__(
        self,
        text: TextEncoder,
        maker: PictureMaker | None,
        reader: PixelReader,
        cache: VisionCache,
    ) -> None:
        self._text = text
        self._maker = maker
        self._reader = reader
        self._vision_cache = cache

    def build(self, preparation: Preparation, adapter: Adapter | None, held: ExitStack) -> Prompt:
        """Close `held` when the engine has read the prompt, or is no longer to."""
        request = preparation.request
        salt = request.cache_salt.encode(errors="surrogatepass")
        if not (media := media_of(request)):
            return Prompt(self._text.encode(preparation), (), adapter, salt, owner=preparation.owner)
        pieces = self._split_at_markers(preparation, media)
        scope = (
            (adapter.digest if adapter and adapter.changes_vision else bytes(32)) + self._text.digest + salt
        )
        with self._reader.fetch(preparation) as files:
            visuals = self._read_visuals(self._order(files, pieces[1::2]), scope, preparation, held)
        held.callback(self._vision_cache.keep, visuals)
        pieces[1::2] = [text for visual in visuals for text in visual.texts]
        tokens = self._text.encode(preparation, "".join(pieces))
        return Prompt(
            tokens, tuple(visuals), adapter, salt, self._arrange(tokens, visuals), preparation.owner
        )

    def _arrange(self, tokens: list[int], visuals: list[Visual]) -> PromptLayout | None:
        assert self._maker is not None
        ends = (places[-1] + 1 for places in locate_visuals(tokens, visuals, self._maker.tower))
        return self._maker.tower.arrange(tokens, [*zip((one.facts for one in visuals), ends, strict=True)])

    def _split_at_markers(self, preparation: Preparation, media: list[Media]) -> list[str]:
        """Every second piece is the placeholder of one image or video."""
        text = self._text.text_of(preparation)  # first, as it refuses media for a model that does not see
        assert self._maker is not None
        markers = [self._maker.marker(item.modality) for item in media]
        pieces = self._maker.split(text, (item.modality for item in media))
        if sorted(pieces[1::2]) != sorted(markers):
            counts = f"{len(pieces) // 2} image and video placeholders for {len(media)} images and videos"
            is_chat = isinstance(preparation.request.prompt, tuple)
            advice = "the template adds them, so write none" if is_chat else "write one for each"
            raise HandrailError(f"The prompt has {counts} ({markers[0]}); {advice}.")
        return pieces

    def _order(self, media: list[Media], markers: list[str]) -> list[Media]:
        """A template may put a message's images before its videos. Each kind keeps its order."""
        assert self._maker is not None
        queues = defaultdict[str, deque[Media]](deque)
        for item in media:
            queues[self._maker.marker(item.modality)].append(item)
        return [queues[marker].popleft() for marker in markers]

    def _read_visuals(
        self, media: list[Media], scope: bytes, preparation: Preparation, held: ExitStack
    ) -> list[Visual]:
        maker = self._maker
        assert maker is not None
        groups = maker.group(media)
        digests = [digest_of(group, scope) for group in groups]
        # A request that shares another's pixels takes a slot too, as it may outlive the other.
        found = list(map(self._vision_cache.find_encoded, digests))
        missing = [item for group, one in zip(groups, found, strict=True) if one is None for item in group]
        if missing:
            held.enter_context(self._reader.pixel_slots.hold(preparation, missing))
        budget = PixelBudget(maker.most_pixel_bytes, self._reader.decoders.limits)
        visuals: list[Visual] = []
        for group, digest, visual in zip(groups, digests, found, strict=True):
            make = partial(maker.make, group, digest, budget, preparation.is_cancelled)
            visuals.append(visual or self._vision_cache.find_or_make(digest, make))
            if sum(len(one.layout) for one in visuals) >= self._text.context_tokens:
                raise TooLongError(
                    f"The images and videos alone overflow the context of {self._text.context_tokens} tokens."
                )
        return visuals
