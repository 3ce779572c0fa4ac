"""`handrail bench`. Names and errors come from the server, so all that it prints is escaped."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, astuple
from functools import partial
from typing import TYPE_CHECKING

import click

from handrail.bench import options
from handrail.bench.options import LoadProfile, Workload
from handrail.cli.flags import WholeNumber, remove_key_variable
from handrail.cli.help import SectionOption, Subcommand
from handrail.cli.terminal import print_line
from handrail.core.errors import HandrailError
from handrail.inputs.files import read_body
from handrail.logs.lines import escape
from handrail.settings.declarations.server import KEY_VARIABLE, check_key

if TYPE_CHECKING:
    from handrail.bench.statistics import BenchReport
    from handrail.bench.targets import BenchTarget

EXAMPLES = """
    handrail bench http://127.0.0.1:8000
    handrail bench http://127.0.0.1:8000/v1/chat/completions --clients 16
    handrail bench grpc://127.0.0.1:8001 --model echo --requests 5000 --json
"""

_INTERRUPTED = 130

_work = partial(click.option, cls=SectionOption, section="What is sent")
_load = partial(click.option, cls=SectionOption, section="How much")


@click.command(cls=Subcommand, epilog=EXAMPLES)
@click.argument("url", metavar="URL", help="A server, one of its routes, or grpc://HOST:PORT.")
@_work("--model", metavar="NAME", help="A model or adapter.", show_default="the first")
@_load(
    "--clients",
    type=WholeNumber(1, 4096),
    default=1,
    metavar="N",
    help="Requests open at once, each on its own connection.",
    show_default="1",
)
@_load("--requests", type=WholeNumber(1), metavar="N", help="Stop after so many requests.")
@_load(
    "--seconds",
    type=float,
    metavar="S",
    help="Start no request after so long.",
    show_default=f"{options.DEFAULT_SECONDS:g}, without --requests",
)
@_work(
    "--prompt-tokens",
    type=WholeNumber(1, 2**20),
    metavar="N",
    help="The length of a prompt.",
    show_default=str(options.DEFAULT_PROMPT_TOKENS),
)
@_work(
    "--max-new-tokens",
    type=WholeNumber(1),
    metavar="N",
    help="The length of an answer.",
    show_default=str(options.DEFAULT_NEW_TOKENS),
)
@_work("--data", metavar="JSON|@FILE", help="A whole request body, to send every time.")
@click.option("--api-key", multiple=True, envvar=KEY_VARIABLE, metavar="KEY", help="The server's key.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def bench(
    url: str,
    model: str | None,
    clients: int,
    requests: int | None,
    seconds: float | None,
    prompt_tokens: int | None,
    max_new_tokens: int | None,
    data: str | None,
    api_key: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure a running server's latency and throughput."""
    from handrail.bench.measure import measure

    work = Workload(model, prompt_tokens, max_new_tokens, None if data is None else read_body(data))
    load = options.plan_load(clients, requests, seconds)
    remove_key_variable(api_key)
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
    sys.exit(_INTERRUPTED if report.interrupted else int(bool(report.failures)))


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
