"""The flags that say who may use a server, and what it logs."""

import os
import re
from collections.abc import Sequence
from functools import partial

from handrail.core.errors import HandrailError
from handrail.settings import value_types as kinds
from handrail.settings.options import ANY_ORIGIN, AccessOptions, TlsFiles
from handrail.settings.setting import Flag, Shape, Values
from handrail.settings.value_types import Kind

KEY_VARIABLE = "HANDRAIL_API_KEY"

_HOST = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://({_HOST}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def check_key(key: str) -> str:
    """No message quotes a key."""
    if not key:
        raise HandrailError("--api-key is empty; give a key, or leave it out.")
    if not re.fullmatch("[!-~]+", key):
        raise HandrailError("An API key is printable ASCII with no spaces, as it travels in a header.")
    return key


def _origin(text: str) -> str:
    """As a browser would spell it."""
    if text == ANY_ORIGIN:
        return text
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise ValueError(text)
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise ValueError(text)
    return text.lower()


_access = partial(Flag, panel="Access and logs")

FLAGS = (
    _access(
        "--api-key",
        Kind("KEY", "a string", check_key),
        "Ask for this key.",
        shape=Shape.LIST,
        variable=KEY_VARIABLE,
    ),
    _access("--tls-cert", kinds.FILE, "Serve over TLS, with this certificate."),
    _access("--tls-key", kinds.FILE, "The certificate's key."),
    _access(
        "--cors-origin",
        Kind("ORIGIN", "* or SCHEME://HOST[:PORT]", _origin),
        "Let this origin's web pages call.",
        shape=Shape.LIST,
    ),
    _access(
        "--allowed-host",
        Kind("NAME", "a name with no scheme or port", _host),
        "A name by which browsers reach a keyless server.",
        shape=Shape.LIST,
    ),
    _access("--access-log", kinds.SWITCH, "Log a line for each request."),
)


def access_options(values: Values) -> AccessOptions:
    certificate, key = values["--tls-cert"], values["--tls-key"]
    if (certificate is None) != (key is None):
        raise HandrailError("--tls-cert and --tls-key go together.")
    tls = None if certificate is None else TlsFiles(certificate, key)
    return AccessOptions(values["--api-key"], tls, values["--cors-origin"], values["--allowed-host"])


def remove_key_variable(keys: Sequence[str]) -> None:
    """Every child process would inherit it. `keys` are those that it, or the flag, gave."""
    if os.environ.pop(KEY_VARIABLE, None) is not None and not keys:
        raise HandrailError(f"{KEY_VARIABLE} is empty; give it a key, or unset it.")
