"""Keeps the cached work of one API key from every other."""

import secrets
from contextvars import ContextVar

NO_KEY_SCOPE = ""

# Stands for the API key of the request being served, and reveals nothing of it. Only requests with equal
# scopes share cached work. None is for work that may be any key's, which shares nothing.
cache_scope: ContextVar[str | None] = ContextVar("cache_scope", default=NO_KEY_SCOPE)


def salt_for(scope: str | None) -> str:
    """What a cache's keys are to include. For None, it never comes again."""
    return secrets.token_hex(16) if scope is None else scope
