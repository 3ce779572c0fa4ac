"""Reads base64 from a client."""

import base64
import re

_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")
_DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,200};base64,", re.IGNORECASE)


def decode_base64(text: str) -> bytes:
    """With or without a data URL's header, line breaks, padding or URL-safe letters. Else a ValueError."""
    if header := _DATA_URL.match(text):
        text = text[header.end() :]
    letters = text.encode("ascii").translate(_URL_SAFE_LETTERS, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
