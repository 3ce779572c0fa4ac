"""What the commands say about their models. It goes to standard error, to keep answers apart."""

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from handrail.cli.sample_requests import sample_request
from handrail.cli.terminal import bold, is_terminal
from handrail.core.model import Catalog, Model, ModelState
from handrail.logs.lines import defuse, escape, json_line, logs_json, write_whole
from handrail.settings.declarations.server import KEY_VARIABLE

if TYPE_CHECKING:
    from handrail.app.serve import ServerUrls

_LINE_WIDTH = 80
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def show_loading(catalog: Catalog, urls: "ServerUrls") -> None:
    if urls.grpc:
        say(f"gRPC is at {urls.grpc.partition('://')[2]}.")
    if urls.metrics and not urls.metrics.startswith(f"{urls.http}/"):
        say(f"Metrics are at {urls.metrics}.")
    names = ", ".join(dict.fromkeys(model.info.name for model in catalog))
    probe = f"{urls.http}/health answers 200" if urls.http else f"{urls.grpc} reports ready"
    say(f"Loading {names or 'no model'}; {probe} when that is done.")


def show_models(catalog: Catalog) -> None:
    for model in _loaded(catalog):
        _print(_describe(model))


def show_ready(catalog: Catalog, urls: "ServerUrls", key_count: int) -> None:
    """Scripts wait for the line that begins "Ready at", so all that they may look for comes before it."""
    rows = {"HTTP": urls.http, "gRPC": urls.grpc, "Metrics": urls.metrics}
    rows["Playground"] = urls.http and f"{_reachable(urls.http)}/ui"
    known = {name: url for name, url in rows.items() if url}
    ready = f"Ready at {urls.http or urls.grpc}."
    advice = _advise(catalog, urls, key_count)
    if logs_json():
        show_models(catalog)
        fields = {name.lower(): url for name, url in known.items()}
        write_whole(2, json_line("INFO", f"{ready}{advice}".strip(), urls=fields))
        return
    table = [f"{name:12}{url}" for name, url in known.items()]
    models = "\n".join(map(_describe, _loaded(catalog)))
    parts = filter(None, [models, "\n".join(table), bold(ready, sys.stderr) + defuse(advice)])
    _print("\n" + "\n\n".join(parts) if is_terminal(sys.stderr) else "\n".join(parts))


def say(text: str) -> None:
    _print(escape(text))


def _advise(catalog: Catalog, urls: "ServerUrls", key_count: int) -> str:
    if not urls.http:
        return " Calls need the metadata 'authorization: Bearer KEY'." if key_count else ""
    opening = f"With your key in {KEY_VARIABLE}, try" if key_count else "Try"
    remark = "" if _loaded(catalog) else " No model is loaded."
    return f"{remark} {opening}:\n\n  {sample_request(catalog, _reachable(urls.http), key_count)}\n"


def _describe(model: Model) -> str:
    """One line in a log. On a terminal, a table if that line would wrap."""
    info = model.info
    kind = "ensemble" if info.is_ensemble else "pipeline" if info.task else info.kind.value
    facts = model.details | ({"adapters": ", ".join(info.adapters)} if info.adapters else {})
    if model.state is ModelState.IDLE:
        facts["state"] = "idle until a request comes"
    name, title = escape(info.name), bold(escape(info.name), sys.stderr)
    brief = escape("; ".join([kind, *(f"{label}: {value}" for label, value in facts.items())]))
    if len(f"{name} ({brief})") <= _LINE_WIDTH or not is_terminal(sys.stderr):
        return f"{title} ({brief})"
    return "\n".join([f"{title} ({kind})", *(escape(f"  {key:9} {value}") for key, value in facts.items())])


def _loaded(catalog: Catalog) -> list[Model]:
    return [model for model in catalog if model.state is not ModelState.FAILED]


def _reachable(url: str) -> str:
    """Browsers refuse the address that means "every address"."""
    return re.sub(r"(?<=//).*(?=:)", lambda host: _LOOPBACKS.get(host[0], host[0]), url)


def _print(text: str) -> None:
    with suppress(OSError):  # a closed log must not stop the server
        if sys.stderr:  # given None, print would write among the answers
            print(text, file=sys.stderr, flush=True)
