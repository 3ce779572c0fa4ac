"""The application builder for `serve deploy` and KubeRay: `handrail.cli.deploy:application`."""

from typing import Any

from handrail.app.cluster import build_serve_application
from handrail.cli.flags import read_flags, remove_key_variable
from handrail.cli.serve import serve
from handrail.core.errors import HandrailError
from handrail.settings.sources import read_sources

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
    flags = serve.make_context("serve", list(map(str, words)), help_option_names=[]).params
    targets = flags.pop("targets")
    given = read_flags(flags)
    remove_key_variable(given["--api-key"])
    sources = read_sources(targets, given)
    for reason, beginnings in _REFUSED.items():
        if flag := next((name for name in sources.shared if name.startswith(beginnings)), None):
            raise HandrailError(f"{flag} cannot be used in a Serve config: {reason}.")
    return build_serve_application(sources.hiding_secrets().settings())
