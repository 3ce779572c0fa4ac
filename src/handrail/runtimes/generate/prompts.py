"""From a request's text, chat and media to the engine's prompt, token for token as transformers builds it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, Media, Message
from handrail.engine.engine import Engine, Prompt
from handrail.media.decoders import Decoders
from handrail.runtimes.generate.checkpoint import reading
from handrail.runtimes.generate.pixels import Tiler


def media_of(request: GenerationRequest) -> list[Media]:
    messages = () if isinstance(request.prompt, str) else request.prompt
    return [part for message in messages for part in message.parts if isinstance(part, Media)]


class PromptBuilder:
    """Any thread may use it."""

    def __init__(self, folder: Path, engine: Engine, decoders: Decoders) -> None:
        self._context_tokens = engine.context_tokens
        encoder = engine.network.encoder
        loader: Any = AutoProcessor if encoder else AutoTokenizer
        with reading("tokenizer or processor", folder):
            self._templater = loader.from_pretrained(folder, trust_remote_code=False)
        self._tokenizer = self._templater.tokenizer if encoder else self._templater
        self._tiler = Tiler(self._templater, decoders) if encoder else None
        self._most_tiles = self._context_tokens // encoder.tile_tokens if encoder else 0
        self._most_characters = self._context_tokens * max(map(len, self._tokenizer.get_vocab()))
        # The first call clears any truncation or padding that was saved, and must not race with another.
        self._tokenizer.encode("")

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def build(self, request: GenerationRequest, is_cancelled: Callable[[], bool]) -> Prompt:
        if isinstance(request.prompt, str):
            return Prompt(self._encode(request.prompt, add_special_tokens=True))
        media = media_of(request)
        if media and self._tiler is None:
            raise HandrailError(f"This model reads text only, but the request has {_a(media[0])}.")
        text = self._render(request.prompt)
        text, tiles = self._expand(text, media, is_cancelled) if media else (text, [])
        # A tokenizer leaves special tokens to the template; a processor adds them unless the template has.
        opened = self._tokenizer.bos_token is not None and text.startswith(self._tokenizer.bos_token)
        return Prompt(
            self._encode(text, add_special_tokens=self._tiler is not None and not opened), tuple(tiles)
        )

    def _render(self, messages: tuple[Message, ...]) -> str:
        if not self._templater.chat_template:
            raise HandrailError(
                "This model has no chat template; send text to continue as 'inputs' to POST /."
            )
        chat = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            return str(self._templater.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise HandrailError(f"The model's chat template refused the messages: {error}.") from error

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if self._tiler is None:
            return "".join(part for part in message.parts if isinstance(part, str))
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality.value}
            for part in message.parts or ("",)
        ]

    def _expand(
        self, text: str, media: list[Media], is_cancelled: Callable[[], bool]
    ) -> tuple[str, list[Tensor]]:
        """Replace each marker that the template wrote by the text of its image or video."""
        assert self._tiler is not None
        markers = [self._tiler.markers[item.modality] for item in media]
        pieces = re.split(f"({'|'.join(map(re.escape, set(markers)))})", text)
        if pieces[1::2] != markers:
            counts = f"{len(pieces) // 2} image and video placeholders for {len(media)} images and videos"
            raise HandrailError(f"The prompt has {counts}; its text must not contain {markers[0]}.")
        tiles: list[Tensor] = []
        for index, item in enumerate(media):
            tiled = self._tiler.tile(item, is_cancelled)
            pieces[2 * index + 1] = tiled.text
            tiles += tiled.tiles
            if len(tiles) > self._most_tiles:
                raise HandrailError(
                    f"The images and videos alone overflow the context of {self._context_tokens} tokens."
                )
        return "".join(pieces), tiles

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Tokenising megabytes would take minutes, only to find them too long.
        if len(text) > self._most_characters:
            context = f"the context of {self._context_tokens} tokens"
            raise HandrailError(f"The prompt has {len(text)} characters, far more than fit in {context}.")
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _a(media: Media) -> str:
    return {"image": "an image", "video": "a video"}[media.modality.value]
