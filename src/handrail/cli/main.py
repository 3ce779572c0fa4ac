"""The commands. Each imports what it runs only when it is chosen, to keep help quick."""

import sys

import typer

from handrail.cli import bench, check, run, serve
from handrail.cli.flags import WithFlags
from handrail.cli.logs import start_logging
from handrail.core.errors import HandrailError

commands = typer.Typer(
    help="Serve Hugging Face handlers, Triton Python models and generative checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
commands.command(cls=WithFlags)(serve.serve)
commands.command(cls=WithFlags)(run.run)
commands.command(cls=WithFlags)(check.check)
commands.command()(bench.bench)


def main() -> None:
    start_logging()
    try:
        commands()
    except HandrailError as error:
        sys.exit(f"error: {error.message}")
