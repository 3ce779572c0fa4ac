"""The application builder for `serve deploy` and KubeRay: `handrail.cli.deploy:application`."""

from typing import Any

import typer

from handrail.app.cluster import build_serve_application
from handrail.cli.flags import WithFlags, read_flags
from handrail.cli.serve import serve
from handrail.core.errors import HandrailError
from handrail.settings.declarations import server as server_settings
from handrail.settings.declarations.access import remove_key_variable
from handrail.settings.sources import read_choices

# Each is refused with any flag whose name it begins.
_REFUSED = {
    "the config is already on a cluster": ("--ray",),
    "Serve's proxy holds the port, so set it in http_options": (
        *("--host", "--port", "--http-address", "--http-port", "--allow-http"),
        *("--metrics-address", "--metrics-port", "--tls-"),
    ),
    "gRPC needs `handrail serve --ray`": ("--grpc-", "--allow-grpc"),
    "Ray writes the log, so set it in logging_config": ("--log-format", "--access-log"),
}


def application(args: dict[str, Any]) -> Any:
    """`args` has one key, `serve`: the list of words that would follow `handrail serve`."""
    words = args.get("serve")
    if set(args) != {"serve"} or not isinstance(words, list) or {*map(type, words)} - {str, int, float}:
        raise HandrailError("args takes one key, serve, with a list of the words after `handrail serve`.")
    commands = typer.Typer(add_completion=False)
    commands.command(cls=WithFlags, add_help_option=False)(serve)
    context: Any = typer.main.get_command(commands).make_context("serve", list(map(str, words)))
    flags = read_flags(context)
    remove_key_variable(flags["--api-key"])
    choices = read_choices(context.params["targets"] or (), flags)
    for reason, beginnings in _REFUSED.items():
        if flag := next((name for name in choices.shared if name.startswith(beginnings)), None):
            raise HandrailError(f"{flag} cannot be used in a Serve config: {reason}.")
    return build_serve_application(choices.settings(), server_settings.listeners(choices.shared))
