"""From a request to text and from text to tokens, as transformers does it.

A tokenizer needs over a hundred bytes of memory for each one that it reads. So a text that may be too long is
first counted in pieces, and long texts wait for one of a few threads.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Tokenized
from handrail.core.limits import MAX_TOKENIZED
from handrail.core.requests import GenerationRequest, MarkedText, Modality, TokenIds
from handrail.engine.engine import TooLongError
from handrail.inputs.generation import count_characters, media_of
from handrail.worker.runtimes.generate.chats import ChatTemplate
from handrail.worker.runtimes.generate.preparation import Preparation, check_cancelled
from handrail.worker.runtimes.generate.turns import FairSlots

_T = TypeVar("_T")

_THREADS = 2
_SHORT_CHARACTERS = 2**13  # so few are read on the request's own thread
_PIECE_CHARACTERS = 2**14
_ALWAYS_READ_CHARACTERS = 2**19  # however short the context, as a tokenizer may drop much of a text
# The tokens that two cuts may add to a piece. WordPiece spells out 100 letters of a word that it would drop.
_CUT_TOKENS = 256
_USUAL_TOKEN_BYTES = 6  # more than prose or code has, so that an ordinary prompt is not counted first
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)|(?<=[^\s])\n(?=\w)")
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
        self.sees_video = hasattr(processor, "video_processor")
        self.context_tokens = context_tokens
        longest = max(map(len, self.tokenizer.get_vocab()))
        self._most_characters = max(context_tokens * longest, _ALWAYS_READ_CHARACTERS)
        self._pool = ThreadPoolExecutor(_THREADS, "tokenize")
        self._turns = FairSlots(_THREADS)
        # The first call clears any truncation or padding that was saved, and must not race with another.
        self.tokenizer.encode("")

    def text_of(self, preparation: Preparation) -> str:
        """With one placeholder for each image and video."""
        request = preparation.request
        self._check_media(request)
        match request.prompt:
            case str(text) if self.sees and _MARKDOWN_IMAGE.search(text):
                raise HandrailError("An image written as ![](URL) would be read as text; send it in a chat.")
            case str(text) | MarkedText(text):
                return text
            case TokenIds():
                raise HandrailError("The prompt is already made of tokens.")
            case _:
                render = partial(self._template.render, request, preparation.is_cancelled)
                return self._run(preparation, "text", count_characters(request), render)

    def encode(self, preparation: Preparation, text: str | None = None) -> list[int]:
        """`text` is the request's, with its placeholders expanded."""
        request = preparation.request
        kept = slice(-(request.truncate or 0), None)
        if isinstance(request.prompt, TokenIds):
            return list(request.prompt.ids[kept])
        whole = self.text_of(preparation) if text is None else text

        def split() -> list[int]:
            if (start := self._find_start(preparation, whole, self.context_tokens)) is None:
                context = f"the context of {self.context_tokens} tokens"
                raise TooLongError(f"The prompt has {len(whole)} characters, far more than fit in {context}.")
            return list(self._split(request, whole, start)["input_ids"][kept])

        return self._run(preparation, "tokens", len(whole), split).copy()

    def tokenize(self, preparation: Preparation) -> Tokenized:
        if media_of(request := preparation.request):
            raise HandrailError("Only text can be tokenized; leave out the images and videos.")
        text, kept = self.text_of(preparation), slice(-(request.truncate or 0), None)
        most = max(self.context_tokens, MAX_TOKENIZED)

        def split() -> Tokenized:
            if (start := self._find_start(preparation, text, most)) is not None:
                found = self._split(request, text, start, return_offsets_mapping=True)
                if len(ids := found["input_ids"][kept]) <= most:
                    # A token that the tokenizer adds is at (0, 0), wherever the text was cut.
                    spans = found["offset_mapping"][kept]
                    starts = tuple(first + start if stop else 0 for first, stop in spans)
                    return Tokenized(
                        text, tuple(ids), starts, tuple(stop and stop + start for _, stop in spans)
                    )
            limits = f"{most:,} tokens and {self._most_characters:,} characters"
            raise HandrailError(f"The text is too long; the limits are {limits}.", ErrorCode.TOO_LONG)

        return self._run(preparation, "offsets", len(text), split)

    def adds_special_tokens(self, request: GenerationRequest, text: str) -> bool:
        """A tokenizer leaves them to a chat's template; a processor adds them unless the template has."""
        opened = self.tokenizer.bos_token is not None and text.startswith(self.tokenizer.bos_token)
        return not isinstance(request.prompt, tuple) or (self.sees and not opened)

    def _check_media(self, request: GenerationRequest) -> None:
        if not (media := media_of(request)):
            return
        if not self.sees:
            item = {"image": "an image", "video": "a video"}[media[0].modality.value]
            raise HandrailError(f"This model reads text only, but the request has {item}.")
        if not self.sees_video and any(item.modality is Modality.VIDEO for item in media):
            raise HandrailError("This model reads text and images, but the request has a video.")
        if request.truncate:
            raise HandrailError("A prompt with images or videos cannot be truncated.")

    def _run(self, preparation: Preparation, step: str, characters: int, work: Callable[[], _T]) -> _T:
        def if_wanted() -> _T:
            check_cancelled(preparation.is_cancelled)
            return work()

        def in_turn() -> _T:
            with self._turns.hold(preparation.owner, preparation.is_cancelled):
                return self._pool.submit(if_wanted).result()

        key = (step, self.digest)  # an adapter may be replaced between two of a group
        return preparation.once(key, work if characters <= _SHORT_CHARACTERS else in_turn)

    def _find_start(self, preparation: Preparation, text: str, most_tokens: int) -> int | None:
        """Where to begin reading for the tokens that are kept. None: they are over `most_tokens`."""
        truncate = preparation.request.truncate or most_tokens + 1
        usual_bytes = max(_PIECE_CHARACTERS, _USUAL_TOKEN_BYTES * min(truncate, most_tokens))
        if len(text) <= usual_bytes and len(text.encode(errors="surrogatepass")) <= usual_bytes:
            return 0
        at_least = 0
        for end in range(len(text), 0, -_PIECE_CHARACTERS):
            check_cancelled(preparation.is_cancelled)
            start = max(end - _PIECE_CHARACTERS, 0)
            if at_least >= truncate:
                # Inside a word, a cut could shift every later token, as in a long run of digits.
                if cut := _BETWEEN_WORDS.search(text, start, end):
                    return cut.start()
            else:
                piece = text[start:end].strip()  # a special token may swallow the spaces beside it
                count = len(self.tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])
                at_least += max(count - _CUT_TOKENS, 0)
            if min(at_least, truncate) > most_tokens or len(text) - start > self._most_characters:
                return None
        return 0

    def _split(self, request: GenerationRequest, text: str, start: int, **options: bool) -> Any:
        adds_special = self.adds_special_tokens(request, text)
        return self.tokenizer(text[start:], add_special_tokens=adds_special, verbose=False, **options)
