"""The classes of the commands, which lay out their help in sections, with examples first."""

import inspect
import shutil
import signal
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn

import click

from handrail.cli.terminal import bold
from handrail.core.version import __version__

_Rows = list[tuple[str, str]]  # a term and its meaning

_HELP_ROW = ("-h, --help", "Show this help.")
_MEANING_COLUMN = 28
_NARROWEST, _WIDEST = 60, 100


class SectionOption(click.Option):
    def __init__(self, *arguments: Any, section: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.section = section


class CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # Click would print a line, and exit with 1
            ctx.exit(128 + signal.SIGINT)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        word = args[0] if args else "--help"
        if word == "--version":
            _finish(ctx, f"handrail {__version__}")
        if word in ctx.help_option_names:
            _finish(ctx, self.get_help(ctx))
        if word not in self.commands and not word.isalpha():
            ctx.fail(f"A command comes first: one of {', '.join(self.commands)}. --help has examples.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["COMMAND", "[ARGUMENTS]"]

    def get_help(self, ctx: click.Context) -> str:
        purposes = [(name, (one.help or "").partition("\n")[0]) for name, one in self.commands.items()]
        options = [("--version", "Show the version."), ("-h, --help", "Show this help, or a command's.")]
        return _page(self, ctx, {"Commands": purposes, "Options": options}, column=14)


class Subcommand(click.Command):
    """Its `epilog` holds its examples, one a line."""

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*(str(one.metavar) for one in self.params if isinstance(one, click.Argument)), "[OPTIONS]"]

    def get_help(self, ctx: click.Context) -> str:
        arguments = [one for one in self.params if isinstance(one, click.Argument)]
        sections: dict[str, _Rows] = {"Arguments": [(str(one.metavar), str(one.help)) for one in arguments]}
        for one in self.params:
            if isinstance(one, click.Option) and not one.hidden:
                section = one.section if isinstance(one, SectionOption) else "Options"
                sections.setdefault(section, []).append(_option_row(one))
        sections["Options"] = [*sections.pop("Options", []), _HELP_ROW]
        return _page(self, ctx, sections, _MEANING_COLUMN)


def _option_row(option: click.Option) -> tuple[str, str]:
    term = option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar}"
    meaning = [str(option.help)]
    if isinstance(option.show_default, str):
        meaning.append(f"Default: {option.show_default}.")
    if option.envvar:
        meaning.append(f"Also from {option.envvar}.")
    return term, " ".join(meaning)


def _page(command: Any, context: click.Context, sections: dict[str, _Rows], column: int) -> str:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) - 1
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    lines = [
        f"{bold('Usage:', sys.stdout)} {usage}",
        "",
        textwrap.fill(" ".join(command.help.split()), width),
    ]
    lines += ["", bold("Examples:", sys.stdout), textwrap.indent(inspect.cleandoc(command.epilog), "  ")]
    for title, rows in sections.items():
        lines += ["", bold(f"{title}:", sys.stdout), *_table(rows, column, width)]
    return "\n".join(lines).rstrip()


def _table(rows: _Rows, column: int, width: int) -> Iterator[str]:
    for term, meaning in rows:
        first, *rest = textwrap.wrap(meaning, width - column, break_on_hyphens=False)
        if len(opening := f"  {term}  ") <= column:
            yield opening.ljust(column) + first
        else:
            yield opening.rstrip()
            rest.insert(0, first)
        yield from (" " * column + line for line in rest)


def _finish(context: click.Context, text: str) -> NoReturn:
    print(text, flush=True)
    context.exit()
