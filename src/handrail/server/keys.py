"""The API keys of a server, which all its ports share."""

import difflib
import hashlib
import hmac
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from handrail.core.access import Caller
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog
from handrail.core.repository import Repository
from handrail.settings.keys import KeySecrets
from handrail.settings.options import AccessOptions

NO_KEY = "This server needs an API key; send it in the header 'Authorization: Bearer KEY'."
WRONG_KEY = "The API key is wrong."

STRANGER = Caller(scope=None, is_admin=False, models=())  # has no valid key, and gets only the open routes


class Admission(NamedTuple):
    objection: str | None
    caller: Caller = STRANGER


class Keys:
    def __init__(self, access: AccessOptions) -> None:
        self.are_required = False
        self._scope_secret = access.scope_secret
        self._secrets = KeySecrets()
        self._callers: dict[bytes, Caller] = {}  # by the digest of the secret
        self._watchers: dict[Callable[[], None], Caller] = {}
        self.replace(access)

    @property
    def callers(self) -> list[Caller]:
        return list(self._callers.values())

    def replace(self, access: AccessOptions) -> None:
        """On the event loop, for the requests that arrive from now on. If it raises, nothing has changed.

        A secret that stays keeps its scope, and so its cached work and its sequences.
        """
        keys = self._secrets.read(access)
        if self.are_required and not keys:
            raise HandrailError("Without its last key the server would be open to all; that takes a restart.")
        self._callers = {
            hashlib.sha256(secret).digest(): Caller(
                key.name,
                self._scope(secret),
                key.is_admin,
                key.models,
                may_change_models=key.is_admin and key in access.named_keys,
            )
            for secret, key in keys.items()
        }
        self.are_required = bool(keys)
        for on_change, caller in list(self._watchers.items()):
            if keys and caller not in self._callers.values():
                on_change()

    @contextmanager
    def watching(self, caller: Caller, on_change: Callable[[], None]) -> Iterator[None]:
        """For what is admitted once and then carries many requests: it must not outlive its rights."""
        self._watchers[on_change] = caller
        try:
            yield
        finally:
            del self._watchers[on_change]

    def admit(self, authorization: bytes, api_key: bytes) -> Admission:
        """From the headers Authorization and X-Api-Key. One may be meant for a gateway, so either will do."""
        scheme, _, token = authorization.partition(b" ")
        is_bearer = scheme.lower() == b"bearer"
        if caller := (is_bearer and self._find(token)) or (api_key and self._find(api_key)):
            return Admission(None, caller)
        return Admission(WRONG_KEY if is_bearer or api_key else NO_KEY)

    def is_secret(self, name: bytes, value: bytes) -> bool:
        """Whether a header must be kept from header forwarding, which would hand it to a model."""
        return name == b"authorization" or (name == b"x-api-key" and self._find(value) is not None)

    def _find(self, secret: bytes) -> Caller | None:
        """Digests are compared, and all of them, so that the time shows neither a length nor a prefix."""
        digest = hashlib.sha256(secret.strip()).digest()
        found = [caller for known, caller in self._callers.items() if hmac.compare_digest(digest, known)]
        return found[0] if found else None

    def _scope(self, secret: bytes) -> str:
        return hmac.digest(self._scope_secret, secret, "sha256")[:16].hex()


def warn_of_unknown_models(keys: Keys, catalog: Catalog, repository: Repository) -> None:
    """It is no error, as a model may be added later."""
    listed = [(caller.name, name) for caller in keys.callers for name in caller.models or ()]
    if not listed:
        return
    known = {model.info.name for model in catalog} | {entry.name for entry in repository.index()}
    bases = {adapter: model.info.name for model in catalog for adapter in model.info.adapters}
    for key, name in listed:
        if name in known:
            continue
        if name in bases:
            hint = f"; it is an adapter, and comes with '{bases[name]}'."
        else:
            nearest = difflib.get_close_matches(name.rpartition("/")[2], known, n=1)
            hint = f"; did you mean '{nearest[0]}'?" if nearest else "."
        logging.getLogger("handrail").warning(
            "The key '%s' lists '%s', which is no model here%s", key, name, hint
        )
