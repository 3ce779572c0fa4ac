"""From a request's images and videos to the engine's visuals, through the model's processor.

Each is processed alone, so that it can be cached alone. Whether a processor does otherwise when it has
several is found out at load; a request's media are then one visual.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from handrail.core import limits
from handrail.core.requests import Media, Modality
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.models.pictures import Processed, TiledPicture, Tower, join_tilings
from handrail.engine.visual import Visual
from handrail.media.budget import PixelBudget
from handrail.worker.runtimes.generate.media_processor import Clip, MediaProcessor
from handrail.worker.runtimes.generate.preparation import IsCancelled

_Decoded = Image.Image | Clip


class PictureMaker:
    """Any thread may use it."""

    most_pixel_bytes = limits.MAX_FALLBACK_PIXEL_BYTES  # a processor takes a whole video at once

    def __init__(self, media: MediaProcessor, tower: Tower) -> None:
        self.media, self.tower = media, tower
        self._chats: dict[Modality, str] = {}  # with one marker each; its neighbours may decide token types
        self._wrapped: dict[str, str] = {}  # a marker, with what the processor replaces along with it
        self._is_joint = False

    def marker(self, modality: Modality) -> str:
        return str(getattr(self.media.processor, f"{modality.value}_token"))

    def split(self, text: str, modalities: Iterable[Modality]) -> list[str]:
        """Every second piece is a marker."""
        markers = set(map(self.marker, modalities))
        for marker in markers & self._wrapped.keys():
            text = text.replace(self._wrapped[marker], marker)
        return re.split(f"({'|'.join(map(re.escape, markers))})", text)

    def group(self, media: list[Media]) -> list[list[Media]]:
        return [media] if self._is_joint else [[item] for item in media]

    def make(
        self, group: list[Media], digest: bytes, budget: PixelBudget, is_cancelled: IsCancelled
    ) -> Visual:
        tiling, texts = self._tile(group, budget, is_cancelled)
        visual = Visual(digest, tiling.tiles, tiling.layout, tiling.facts)
        visual.texts = texts
        return visual

    def prove(self) -> None:
        """On samples. Raises an error if prompts cannot be put together from their pictures, or batched."""
        pictures: list[_Decoded] = [Image.fromarray(_make_noise(112, 224))]
        if hasattr(self.media.processor, "video_processor"):
            frames = torch.from_numpy(_make_noise(4, 112, 112)).permute(0, 3, 1, 2)
            pictures.append(Clip(frames, VideoMetadata(4, 1.0, 112, 112, 4.0, frames_indices=[0, 1, 2, 3])))
        for picture in pictures:
            self._chats[_modality(picture)] = self._write_chat([picture], "What is this?")
            processed, texts = self._process([picture])
            self._require_same_tokens([picture], texts)
            self.tower.cut(processed)  # which proves it for this kind of picture
        several = [*pictures, Image.fromarray(_make_noise(900, 400)), *pictures[1:]]
        self._is_joint = not self._has_same_tokens(several, [self._process([one])[1][0] for one in several])
        if self._is_joint:
            self._require_same_tokens(several, self._process(several)[1])

    def _tile(
        self, group: list[Media], budget: PixelBudget, is_cancelled: IsCancelled
    ) -> tuple[TiledPicture, list[str]]:
        self.media.check_details(group)
        decoded = [self.media.decode(item, budget, is_cancelled) for item in group]
        processed, texts = self._process(decoded, one_tile=any(item.one_tile for item in group))
        return join_tilings(self.tower.cut(processed)), texts

    def _process(self, decoded: Sequence[_Decoded], *, one_tile: bool = False) -> tuple[Processed, list[str]]:
        """With what each marker becomes."""
        chat = "".join(self._chats.get(kind) or self.marker(kind) for kind in map(_modality, decoded))
        processed = self.media.process(chat, decoded, one_tile=one_tile, return_text_replacement_offsets=True)
        (found,) = processed.pop("text_replacement_offsets", [[]])
        if len(found) != len(decoded):
            raise unsupported("processor", type(self.media.processor).__name__)
        for picture, replaced in zip(decoded, found, strict=True):
            self._wrapped.setdefault(self.marker(_modality(picture)), replaced["text"])
        return processed, [one["replacement"] for one in found]

    def _write_chat(self, decoded: Sequence[_Decoded], question: str) -> str:
        processor, markers = self.media.processor, [self.marker(_modality(one)) for one in decoded]
        if processor.chat_template:
            parts = [*({"type": _modality(one).value} for one in decoded), {"type": "text", "text": question}]
            chat = str(processor.apply_chat_template([{"role": "user", "content": parts}], tokenize=False))
            if self.split(chat, map(_modality, decoded))[1::2] == markers:
                return chat
            if len(decoded) == 1 and isinstance(decoded[0], Image.Image):
                raise unsupported("chat template", f"one that does not write {markers[0]}")
        return "\n".join([*markers, question])

    def _has_same_tokens(self, decoded: Sequence[_Decoded], texts: list[str]) -> bool:
        chat = self._write_chat(decoded, "Describe it.")
        pieces = self.split(chat, map(_modality, decoded))
        pieces[1::2] = texts
        tokens = self.media.processor.tokenizer("".join(pieces), add_special_tokens=False)["input_ids"]
        return bool(tokens == self.media.process(chat, decoded)["input_ids"][0].tolist())

    def _require_same_tokens(self, decoded: Sequence[_Decoded], texts: list[str]) -> None:
        if not self._has_same_tokens(decoded, texts):
            raise unsupported("processor", "one that rewrites the text around a picture")


def _modality(decoded: _Decoded) -> Modality:
    return Modality.VIDEO if isinstance(decoded, Clip) else Modality.IMAGE


def _make_noise(*shape: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
