"""The flags that say who may use a server, and what it logs."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from handrail.core.access import ANY_ORIGIN, AccessOptions, TlsFiles
from handrail.core.errors import HandrailError

KEY_VARIABLE = "HANDRAIL_API_KEY"

_PANEL = "Access and logs"
_HOST = r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*"
_ORIGIN = re.compile(rf"([a-z][a-z0-9+.-]*)://({_HOST}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

ApiKey = Annotated[
    list[str] | None,
    Option(metavar="KEY", envvar=KEY_VARIABLE, help="Ask for this key. Repeatable.", rich_help_panel=_PANEL),
]
TlsCert = Annotated[
    Path | None, Option(metavar="FILE", help="Serve over TLS, with this certificate.", rich_help_panel=_PANEL)
]
TlsKey = Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.", rich_help_panel=_PANEL)]
CorsOrigin = Annotated[
    list[str] | None,
    Option(metavar="ORIGIN", help="Let this origin's web pages call. Repeatable.", rich_help_panel=_PANEL),
]
AllowedHost = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A name by which browsers reach a keyless server. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
AccessLog = Annotated[
    bool, Option("--access-log", help="Log a line for each request.", rich_help_panel=_PANEL)
]


def access_options(
    keys: list[str] | None,
    certificate: Path | None,
    key: Path | None,
    origins: list[str] | None,
    hosts: list[str] | None,
) -> AccessOptions:
    if (certificate is None) != (key is None):
        raise HandrailError("--tls-cert and --tls-key go together.")
    tls = TlsFiles(str(certificate), str(key)) if certificate else None
    return AccessOptions(
        take_keys(keys), tls, tuple(map(_origin, origins or ())), tuple(map(_host, hosts or ()))
    )


def take_keys(keys: list[str] | None) -> tuple[str, ...]:
    """Also removes the variable, which every child process would inherit. No message quotes a key."""
    if os.environ.pop(KEY_VARIABLE, None) is not None and not keys:
        raise HandrailError(f"{KEY_VARIABLE} is empty; give it a key, or unset it.")
    for key in keys or ():
        if not key:
            raise HandrailError("--api-key is empty; give a key, or leave the flag out.")
        if not re.fullmatch("[!-~]+", key):
            raise HandrailError("An API key is printable ASCII with no spaces, as it travels in a header.")
    return tuple(keys or ())


def _origin(text: str) -> str:
    """As a browser would spell it."""
    if text == ANY_ORIGIN:
        return text
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise HandrailError(f"--cors-origin takes * or SCHEME://HOST[:PORT], and '{text}' is neither.")
    scheme, host, port = match.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise HandrailError(f"--allowed-host takes a name with no scheme or port, and '{text}' is not one.")
    return text.lower()
