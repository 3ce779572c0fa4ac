"""The commands. Each imports what it runs only when it is chosen, to keep help quick."""

import click

from handrail.cli import bench, check, run, serve
from handrail.cli.help import CommandGroup
from handrail.core.version import __version__

commands = CommandGroup(
    commands=[serve.serve, run.run, check.check, bench.bench],
    help="Serve Hugging Face handlers, Triton repositories and generative checkpoints.",
    epilog="""
        handrail serve HuggingFaceTB/SmolLM2-135M-Instruct
        handrail run ./my-handler --data '{"inputs": "Hello"}'
        handrail check ./my-handler
        handrail bench http://127.0.0.1:8000
    """,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(__version__, message="handrail %(version)s")(commands)
