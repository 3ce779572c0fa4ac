"""Reads base64 from a client."""

import base64
import re

_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")
_SLICE_LETTERS = 2**20  # one call into C holds the GIL until it returns
_DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,200};base64,", re.IGNORECASE)


def decode_base64(text: str) -> bytes:
    """With or without a data URL's header, line breaks, padding or URL-safe letters. Else a ValueError."""
    header, decoded, rest = _DATA_URL.match(text), [], b""
    for start in range(header.end() if header else 0, len(text), _SLICE_LETTERS):
        rest += text[start : start + _SLICE_LETTERS].encode("ascii").translate(_URL_SAFE_LETTERS, b" \t\r\n")
        letters = rest.rstrip(b"=")
        if b"=" in letters:
            raise ValueError("Padding may come only at the end")
        whole = len(letters) - len(letters) % 4
        decoded.append(base64.b64decode(letters[:whole], validate=True))
        rest = rest[whole : len(letters) + 1]  # with one mark of any padding
    letters = rest.rstrip(b"=")
    return b"".join([*decoded, base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)])
