"""Reads base64 from a client."""

import binascii

_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")


def decode_base64(text: str) -> bytes:
    """With or without line breaks, padding or URL-safe letters. Anything else is a ValueError."""
    letters = text.encode("ascii").translate(_URL_SAFE_LETTERS, b" \t\r\n").rstrip(b"=")
    return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
