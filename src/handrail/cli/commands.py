"""The commands. Each imports what it runs only when it is chosen, to keep help quick."""

import typer

from handrail.cli import bench, check, run, serve
from handrail.cli.flags import WithFlags
from handrail.cli.help import Command, Commands

commands = typer.Typer(
    cls=Commands,
    help="Serve Hugging Face handlers, Triton Python models and generative checkpoints.",
    epilog="""
        handrail serve HuggingFaceTB/SmolLM2-135M-Instruct
        handrail run ./my-handler --data '{"inputs": "Hello"}'
        handrail check ./my-handler
        handrail bench http://127.0.0.1:8000
    """,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_help_option=False,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
commands.command(cls=WithFlags, epilog=serve.EXAMPLES)(serve.serve)
commands.command(cls=WithFlags, epilog=run.EXAMPLES)(run.run)
commands.command(cls=WithFlags, epilog=check.EXAMPLES)(check.check)
commands.command(cls=Command, epilog=bench.EXAMPLES)(bench.bench)
