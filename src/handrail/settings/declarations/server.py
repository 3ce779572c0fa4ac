"""The settings that say where a server listens, who may use it, and what it logs."""

import re
from functools import partial

from handrail.core.errors import HandrailError
from handrail.settings.options import ANY_ORIGIN, HTTP_PORT
from handrail.settings.setting import Arity, Setting
from handrail.settings.value_types import FILE, PORT, SWITCH, ValueType, text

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


def _origin(given: str) -> str:
    """As a browser would spell it."""
    if given == ANY_ORIGIN:
        return given
    if not (match := _ORIGIN.fullmatch(given.lower())):
        raise ValueError(given)
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


_listening = partial(Setting, section="Listening")
_access = partial(Setting, section="Access and logs")

LISTENING = (
    _listening("--host", text("HOST"), "The address to listen on.", default="127.0.0.1"),
    _listening("--port", PORT, "The HTTP port; 0 takes a free one.", default=HTTP_PORT),
)
ACCESS = (
    _access(
        "--api-key",
        ValueType("KEY", "a string", check_key),
        "Require this API key.",
        "server.access.api_keys",
        arity=Arity.LIST,
        variable=KEY_VARIABLE,
    ),
    _access("--tls-cert", FILE, "Serve over TLS, with this certificate."),
    _access("--tls-key", FILE, "The certificate's key."),
    _access(
        "--cors-origin",
        ValueType("ORIGIN", "* or SCHEME://HOST[:PORT]", _origin),
        "Allow requests from this origin's web pages, or * for any.",
        "server.access.cors_origins",
        arity=Arity.LIST,
    ),
    _access(
        "--allowed-host",
        ValueType("NAME", "a name with no scheme or port", str.lower, accepts=re.compile(_HOST).fullmatch),
        "A public host name by which browsers may reach a server with no key.",
        "server.access.allowed_hosts",
        arity=Arity.LIST,
    ),
    _access(
        "--allow-model-changes",
        SWITCH,
        "Let a settings file's admin keys add, replace and remove models, and so run any code.",
        "server.allows_model_changes",
    ),
    _access("--access-log", SWITCH, "Log a line for each request.", "server.logs_requests"),
)
