"""`handrail serve`."""

from typing import TYPE_CHECKING

import click

from handrail.cli import summary
from handrail.cli.flags import TARGET_HELP, Texts, read_flags, remove_key_variable, with_flags
from handrail.cli.help import Subcommand
from handrail.cli.logs import switch_to_json
from handrail.cli.status import showing_progress
from handrail.core.model import Catalog
from handrail.logs.lines import logs_json
from handrail.settings.declarations import SettingValues, triton
from handrail.settings.options import ServerOptions
from handrail.settings.resolve import create_log_file
from handrail.settings.setting import SERVE
from handrail.settings.sources import read_sources

if TYPE_CHECKING:
    from handrail.app.serve import ServerUrls

EXAMPLES = """
    handrail serve HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
    handrail serve ./my-handler --accelerate --port 8080
    handrail serve chat=./checkpoint --lora legal=./adapter
    handrail serve --model-repository ./models
    handrail serve models.toml
"""


class _ServeCommand(Subcommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(triton.screen(args)))


@click.command(cls=_ServeCommand, epilog=EXAMPLES)
@click.argument("targets", nargs=-1, metavar="[NAME=]TARGET...", help=TARGET_HELP)
@with_flags(SERVE)
def serve(targets: tuple[str, ...], **flags: Texts) -> None:
    """Serve models over HTTP and gRPC, with a playground at /ui.

    With no TARGET or repository, HF_MODEL_DIR or HF_MODEL_ID names one.
    """
    given = read_flags(flags)
    _choose_log_format(given)  # first, so that it covers a fault in the file
    remove_key_variable(given["--api-key"])
    sources = read_sources(targets, given)
    _choose_log_format(sources.shared)
    settings = sources.server_settings()
    create_log_file(settings.triton.log)
    _say_if_loopback_only(sources.shared, settings.server)

    from handrail.app.serve import serve

    with showing_progress() as end_progress:

        def on_ready(catalog: Catalog, urls: "ServerUrls") -> None:
            end_progress()
            summary.show_ready(catalog, urls, settings.server.access.key_count)

        serve(settings, sources=sources, on_loading=summary.show_loading, on_ready=on_ready)


def _say_if_loopback_only(values: SettingValues, server: ServerOptions) -> None:
    """Triton listens on every address, so a launch line that is carried over reaches fewer clients."""
    served = (("HTTP", "--http-address", server.http), ("gRPC", "--grpc-address", server.grpc))
    names = " and ".join(name for name, flag, address in served if address and flag not in values)
    if names and values["--model-repository"] and "--host" not in values:
        summary.say(
            f"Unlike Triton, Handrail serves {names} on loopback only; --host 0.0.0.0 lets other machines in."
        )


def _choose_log_format(values: SettingValues) -> None:
    if values["--log-format"] == "json" and not logs_json():
        switch_to_json()
