"""Bounds on what one request may cost."""

MAX_BODY_BYTES = 64 * 2**20
MAX_MEDIA_ITEMS = 32
MAX_STOP_STRINGS = 16
