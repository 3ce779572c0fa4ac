"""The classes of the commands, whose help has examples first, and then its options in sections."""

import inspect
import signal
import sys
import textwrap
from typing import Any

import click

from handrail.cli.terminal import bold

_TERM_COLUMNS = 24


class SectionOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.section = section


class Subcommand(click.Command):
    """Its `epilog` holds its examples, one a line."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        with formatter.section(bold("Examples", sys.stdout)):
            formatter.write(textwrap.indent(inspect.cleandoc(self.epilog or ""), "  ") + "\n")
        for title, rows in self._sections(ctx).items():
            with formatter.section(bold(title, sys.stdout)):
                formatter.write_dl(rows, _TERM_COLUMNS)

    def _sections(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = {}
        for one in self.get_params(ctx):
            if isinstance(one, click.Argument):
                sections.setdefault("Arguments", []).append(one.get_help_record(ctx))
            elif isinstance(one, click.Option) and not one.hidden:
                title = one.section if isinstance(one, SectionOption) else "Options"
                sections.setdefault(title, []).append((one.get_help_spec(ctx), _meaning(one)))
        sections["Options"] = sections.pop("Options")  # they come last
        return sections


class CommandGroup(Subcommand, click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would print a line, and exit with 1
            ctx.exit(128 + signal.SIGINT)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = args or ["--help"]
        if not (args[0].isalpha() or args[0] in ("--version", *ctx.help_option_names)):
            ctx.fail(f"A command comes first: one of {', '.join(self.commands)}. --help has examples.")
        return super().parse_args(ctx, args)

    def _sections(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        purposes = [(name, (one.help or "").partition("\n")[0]) for name, one in self.commands.items()]
        return {"Commands": purposes} | super()._sections(ctx)


def _meaning(option: click.Option) -> str:
    default = f" Default: {option.show_default}." if option.show_default else ""
    variable = f" Also from {option.envvar}." if option.envvar else ""
    return f"{option.help}{default}{variable}"
