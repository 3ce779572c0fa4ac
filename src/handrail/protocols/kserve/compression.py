"""gzip and deflate, in both directions."""

import re
import sys
import zlib

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.http import body_too_large

# zlib takes the container with the window's size. HTTP's "deflate" is the zlib container.
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_WEIGHT = re.compile(r"q=([01](?:\.[0-9]*)?)")


def decompress(body: bytes | bytearray, encoding: str, max_body_bytes: int) -> bytes:
    """Stops at the limit, however much more the body would come to."""
    if encoding not in _WINDOW_BITS:
        message = f"Handrail does not support Content-Encoding: {encoding}; use gzip or deflate."
        raise HandrailError(message, ErrorCode.UNSUPPORTED)
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        content = stream.decompress(body, min(max_body_bytes + 1, sys.maxsize))
    except zlib.error as error:
        raise HandrailError(f"The body is not valid {encoding} data: {error}.") from error
    if len(content) > max_body_bytes:
        raise body_too_large(max_body_bytes, "decompressed body")
    if not stream.eof:
        raise HandrailError(f"The body's {encoding} data is cut short.")
    if stream.unused_data:
        raise HandrailError(f"The body has {len(stream.unused_data)} bytes after its {encoding} data.")
    return content


def compress(body: bytes, encoding: str) -> bytes:
    """At the fastest level: most HTTP libraries accept gzip unasked, and their users should not pay much."""
    return zlib.compress(body, zlib.Z_BEST_SPEED, _WINDOW_BITS[encoding])


def choose_encoding(accept_encoding: str) -> str | None:
    """The one with the highest weight, the first of equals, or None for a plain body."""
    chosen, highest = "identity", 0.0
    for offer in accept_encoding.lower().split(","):
        name, _, options = offer.partition(";")
        name = name.strip()
        weight = float(match[1]) if (match := _WEIGHT.search(options)) else 1.0
        if weight > highest and (name in _WINDOW_BITS or name == "identity"):
            chosen, highest = name, weight
    return None if chosen == "identity" else chosen
