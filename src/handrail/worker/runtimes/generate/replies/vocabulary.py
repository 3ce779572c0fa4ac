"""The bytes that each token stands for. A tokenizer tells only text, which loses the parts of a character."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as sentencepiece writes it
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the letters from 256 up.
_UNPRINTABLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF_LETTER = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """Any thread may use it. An id that the tokenizer lacks, as in a padded table, has no bytes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, str] = {token: piece for piece, token in tokenizer.get_vocab().items()}
        added = tokenizer.added_tokens_decoder
        self.added = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(
            [*tokenizer.all_special_ids, *(token for token, entry in added.items() if entry.special)]
        )
        self.special_ids = {self._pieces[token]: token for token in self.special if token in self._pieces}
        self.size = max(self._pieces) + 1
        self._read_piece = self._choose_reader()

    def utf8(self, token: int) -> bytes:
        piece = self._pieces.get(token, "")
        if not piece or token in self.special:
            return piece.encode()
        return self._read_piece(piece) if self._read_piece else self._decode(token).encode()

    def utf8_after(self, previous: int | None, token: int) -> bytes:
        """What an ordinary token adds to a text. Many tokenizers drop the space that begins one."""
        own = self.utf8(token)
        if previous is None:
            return self._decode(token).encode() if own.startswith(b" ") and _is_whole(own) else own
        if self._read_piece or not own:
            return own
        return self._decode(previous, token)[len(self._decode(previous)) :].encode()

    def spell(self, tokens: Sequence[int]) -> str:
        """With the special ones."""
        return b"".join(map(self.utf8, tokens)).decode(errors="replace")

    def _choose_reader(self) -> Callable[[str], bytes] | None:
        """None: the spaces depend on the neighbours, as in WordPiece, so the tokenizer must be asked."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        if "ByteLevel" in kinds or hasattr(self._tokenizer, "byte_decoder"):
            return self._read_byte_level
        if kinds & {"ByteFallback", "Metaspace"} or _SPACE in self._pieces.values():
            return _read_sentencepiece
        is_bytes = all(len(piece) == 1 or piece in self.added for piece in self._pieces.values())
        return self._read_byte_level if is_bytes and not backend else None

    def _read_byte_level(self, piece: str) -> bytes:
        try:
            return (
                piece.encode() if piece in self.added else piece.translate(_BYTE_OF_LETTER).encode("latin-1")
            )
        except UnicodeEncodeError:
            return piece.encode()

    def _decode(self, *tokens: int) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


def _read_sentencepiece(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


def _is_whole(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
