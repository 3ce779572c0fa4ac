"""`handrail bench`. Names and errors come from the server, so all that it prints is escaped."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, astuple
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from handrail.bench import options
from handrail.bench.options import LoadProfile, Workload
from handrail.cli.terminal import print_line
from handrail.core.errors import HandrailError
from handrail.inputs.files import read_body
from handrail.logs.lines import escape
from handrail.settings.declarations.access import KEY_VARIABLE, check_key, remove_key_variable

if TYPE_CHECKING:
    from handrail.bench.statistics import BenchReport
    from handrail.bench.targets import BenchTarget

EXAMPLES = """
    handrail bench http://127.0.0.1:8000
    handrail bench http://127.0.0.1:8000/v1/chat/completions --clients 16
    handrail bench grpc://127.0.0.1:8001 --model echo --requests 5000 --json
"""

_INTERRUPTED = 130

_work = partial(Option, rich_help_panel="What is sent")
_load = partial(Option, rich_help_panel="How much")

_Url = Annotated[str, Argument(metavar="URL", help="A server, one of its routes, or grpc://HOST:PORT.")]
_Model = Annotated[str | None, _work(metavar="NAME", help="A model or adapter.", show_default="the first")]
_Clients = Annotated[
    int,
    _load(
        metavar="N",
        min=1,
        max=4096,
        help="Requests open at once, each on its own connection.",
        show_default="1",
    ),
]
_Requests = Annotated[int | None, _load(metavar="N", min=1, help="Stop after so many requests.")]
_Seconds = Annotated[
    float | None,
    _load(
        metavar="S",
        help="Start no request after so long.",
        show_default=f"{options.DEFAULT_SECONDS:g}, without --requests",
    ),
]
_PromptTokens = Annotated[
    int | None,
    _work(
        metavar="N",
        min=1,
        max=2**20,
        help="The length of a prompt.",
        show_default=str(options.DEFAULT_PROMPT_TOKENS),
    ),
]
_NewTokens = Annotated[
    int | None,
    _work(metavar="N", min=1, help="The length of an answer.", show_default=str(options.DEFAULT_NEW_TOKENS)),
]
_Data = Annotated[str | None, _work(metavar="JSON|@FILE", help="A whole request body, to send every time.")]
_ApiKey = Annotated[list[str] | None, Option(metavar="KEY", envvar=KEY_VARIABLE, help="The server's key.")]
_Json = Annotated[bool, Option("--json", help="Print the figures as JSON.")]


def bench(
    url: _Url,
    model: _Model = None,
    clients: _Clients = 1,
    requests: _Requests = None,
    seconds: _Seconds = None,
    prompt_tokens: _PromptTokens = None,
    max_new_tokens: _NewTokens = None,
    data: _Data = None,
    api_key: _ApiKey = None,
    as_json: _Json = False,
) -> None:
    """Measure a running server's latency and throughput."""
    from handrail.bench.measure import measure

    work = Workload(model, prompt_tokens, max_new_tokens, None if data is None else read_body(data))
    load = options.plan_load(clients, requests, seconds)
    remove_key_variable(api_key or ())
    key = check_key(api_key[-1]) if api_key else None  # the variable may list several, and any will do
    try:
        target, report = measure(url, work, load, partial(_announce, work, load), key)
    except HandrailError as error:
        raise HandrailError(escape(error.message)) from error
    if as_json:
        chosen = {"protocol": target.protocol, "url": target.url, "model": target.model, "clients": clients}
        print(json.dumps(chosen | asdict(report), indent=2), flush=True)
    else:
        for line in render(report):
            print_line(line)
    raise typer.Exit(_INTERRUPTED if report.interrupted else int(bool(report.failures)))


def render(report: "BenchReport") -> Iterator[str]:
    if report.interrupted:
        yield "Interrupted; requests that were still open are left out."
    rate = f": {report.requests_per_second:,.2f} a second" if report.requests_per_second else ""
    yield f"{_counted(report.requests, 'request')} succeeded in {report.seconds:,.2f} s{rate}"
    for name, tokens, per_second in (
        ("Prompt", report.prompt_tokens, report.prompt_tokens_per_second),
        ("Output", report.output_tokens, report.output_tokens_per_second),
    ):
        if tokens is not None and per_second is not None:
            yield f"{name} tokens: {per_second:,.1f} a second, {tokens / report.requests:,.1f} a request"
    yield from _table(report)
    for failure in report.failures:
        yield f"{failure.count:,} failed, {failure.cause}" + (
            f": {failure.example}" if failure.example else ""
        )
    yield f"This client used {report.client_cpu:.0%} of a core."
    if report.client_saturated:
        yield "The client was saturated, so the server may be faster than this."


def _table(report: "BenchReport") -> Iterator[str]:
    rows = {
        "latency": report.latency_ms,
        "first chunk" if report.output_tokens is None else "first token": report.first_token_ms,
        "between tokens": report.between_tokens_ms,
        "between chunks": report.between_chunks_ms,
    }
    if report.latency_ms:
        yield ""
        yield f"{'ms':14}" + "".join(f"{name:>11}" for name in asdict(report.latency_ms))
        for name, spread in rows.items():
            if spread:
                yield f"{name:14}" + "".join(f" {value:10,.2f}" for value in astuple(spread))
        yield ""


def _announce(work: Workload, load: LoadProfile, target: "BenchTarget") -> None:
    print_line(f"Measuring {target.model or 'the server'} at {target.url} ({target.protocol}).", sys.stderr)
    bounds = [f"{load.seconds:g} s"] if load.seconds else []
    bounds += [_counted(load.requests, "request")] if load.requests else []
    print_line(f"{_counted(load.clients, 'client')}, for {' or '.join(bounds)}, after a warm-up.", sys.stderr)
    if work.data is not None:
        print_line("Every request has the same body, so the server's caches may help.", sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
