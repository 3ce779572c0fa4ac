"""`handrail serve`."""

from typing import Annotated

import typer

from handrail.cli import summary
from handrail.cli.flags import TARGET_HELP, read_flags
from handrail.cli.logs import switch_to_json
from handrail.cli.status import showing_progress
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog
from handrail.logs.lines import logs_json
from handrail.settings.declarations import server as server_settings
from handrail.settings.declarations.access import remove_key_variable
from handrail.settings.declarations.cluster import given_scaling_flag
from handrail.settings.options import ServerUrls
from handrail.settings.setting import Values
from handrail.settings.sources import Choices, read_choices

EXAMPLES = """
    handrail serve HuggingFaceTB/SmolLM2-135M-Instruct --weights int8
    handrail serve ./my-handler --accelerate --port 8080
    handrail serve chat=./checkpoint --lora legal=./adapter
    handrail serve --model-repository ./models
    handrail serve models.toml
"""


def serve(
    context: typer.Context,
    targets: Annotated[list[str] | None, typer.Argument(metavar="[NAME=]TARGET...", help=TARGET_HELP)] = None,
) -> None:
    """Serve models over HTTP and gRPC, with a playground at /ui.

    With no TARGET or repository, HF_MODEL_DIR or HF_MODEL_ID names one.
    """
    flags = read_flags(context)
    _choose_log_format(flags)  # first, so that it covers a fault in the file
    remove_key_variable(flags["--api-key"])
    choices = read_choices(targets or (), flags)
    _choose_log_format(choices.shared)
    listeners, settings = server_settings.listeners(choices.shared), choices.settings()
    _refuse_unused_scaling(choices)
    server_settings.create_log_file(settings.triton.log)
    if notice := server_settings.loopback_notice(choices.shared, listeners):
        summary.say(notice)

    from handrail.app.serve import serve

    with showing_progress() as end_progress:

        def on_ready(catalog: Catalog, urls: ServerUrls) -> None:
            end_progress()
            summary.show_ready(catalog, urls, len(listeners.access.api_keys))

        serve(settings, listeners, on_loading=summary.show_loading, on_ready=on_ready)


def _refuse_unused_scaling(choices: Choices) -> None:
    for values in (choices.shared, *(entry.values for entry in choices.file.entries)):
        if (flag := given_scaling_flag(values)) and not choices.shared["--ray"]:
            raise HandrailError(f"{flag} needs --ray.")


def _choose_log_format(values: Values) -> None:
    if values["--log-format"] == "json" and not logs_json():
        switch_to_json()
