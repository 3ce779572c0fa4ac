"""From a request to text and from text to tokens, as transformers does it."""

import re
from typing import Any

from handrail.core.errors import HandrailError
from handrail.core.events import Tokenized
from handrail.core.requests import GenerationRequest, MarkedText, TokenIds
from handrail.engine.engine import TooLongError
from handrail.inputs.generation import media_of
from handrail.worker.runtimes.generate.chats import ChatTemplate

_MARKDOWN_IMAGE = re.compile(r"!\[\]\((data|https?):")  # how TGI's clients put one in a string


class TextEncoder:
    """Any thread may use it."""

    def __init__(self, processor: Any, context_tokens: int, *, sees: bool, digest: bytes = bytes(32)) -> None:
        """`processor` is a tokenizer unless the model sees. `digest` tells an adapter's own from others."""
        self.processor = processor
        self.tokenizer = processor.tokenizer if sees else processor
        self.digest = digest
        self._template = ChatTemplate(self.processor, sees=sees)
        self.sees = sees
        self.context_tokens = context_tokens
        self._most_characters = context_tokens * max(map(len, self.tokenizer.get_vocab()))
        # The first call clears any truncation or padding that was saved, and must not race with another.
        self.tokenizer.encode("")

    def text_of(self, request: GenerationRequest) -> str:
        """With one placeholder for each image and video."""
        if (media := media_of(request)) and not self.sees:
            item = {"image": "an image", "video": "a video"}[media[0].modality.value]
            raise HandrailError(f"This model reads text only, but the request has {item}.")
        match request.prompt:
            case str(text) if self.sees and _MARKDOWN_IMAGE.search(text):
                raise HandrailError("An image written as ![](URL) would be read as text; send it in a chat.")
            case str(text) | MarkedText(text):
                return text
            case TokenIds():
                raise HandrailError("The prompt is already made of tokens.")
            case _:
                return self._template.render(request)

    def encode(self, request: GenerationRequest, text: str | None = None) -> list[int]:
        """`text` is the request's, with its placeholders expanded."""
        if isinstance(request.prompt, TokenIds):
            tokens = list(request.prompt.ids)
        else:
            tokens = self._split(request, self.text_of(request) if text is None else text)["input_ids"]
        return tokens[-request.truncate :] if request.truncate else tokens

    def tokenize(self, request: GenerationRequest) -> Tokenized:
        if media_of(request):
            raise HandrailError("Only text can be tokenized; leave out the images and videos.")
        text = self.text_of(request)
        split = self._split(request, text, return_offsets_mapping=True)
        kept = slice(-request.truncate if request.truncate else 0, None)
        return Tokenized(text, tuple(split["input_ids"][kept]), tuple(split["offset_mapping"][kept]))

    def adds_special_tokens(self, request: GenerationRequest, text: str) -> bool:
        """A tokenizer leaves them to a chat's template; a processor adds them unless the template has."""
        opened = self.tokenizer.bos_token is not None and text.startswith(self.tokenizer.bos_token)
        return not isinstance(request.prompt, tuple) or (self.sees and not opened)

    def _split(self, request: GenerationRequest, text: str, **options: bool) -> Any:
        # Tokenising megabytes would take minutes, only to find them too long.
        if len(text) > self._most_characters:
            context = f"the context of {self.context_tokens} tokens"
            raise TooLongError(f"The prompt has {len(text)} characters, far more than fit in {context}.")
        adds_special = self.adds_special_tokens(request, text)
        return self.tokenizer(text, add_special_tokens=adds_special, verbose=False, **options)
