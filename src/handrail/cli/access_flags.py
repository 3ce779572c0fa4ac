"""The flags that say who may use a server, and what it logs."""

from pathlib import Path
from typing import Annotated

from typer import Option

from handrail.core.access import AccessOptions, TlsFiles
from handrail.core.errors import HandrailError

_PANEL = "Access and logs"

ApiKey = Annotated[
    list[str] | None,
    Option(
        metavar="KEY", envvar="HANDRAIL_API_KEY", help="Ask for this key. Repeatable.", rich_help_panel=_PANEL
    ),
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
        metavar="NAME", help="Another name of a keyless local server. Repeatable.", rich_help_panel=_PANEL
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
    return AccessOptions(tuple(keys or ()), tls, tuple(origins or ()), tuple(hosts or ()))
