"""Prints help before Typer reads any value. Its validation and its own help take 0.3 s to import."""

import inspect
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from handrail.cli.terminal import bold
from handrail.core.version import __version__

_Rows = list[tuple[str, str]]  # a term and its meaning

_HELP_ROW = ("-h, --help", "Show this help.")
_MEANING_COLUMN = 28
_NARROWEST, _WIDEST = 60, 100


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        word = args[0] if args else "--help"
        if word == "--version":
            _finish(f"handrail {__version__}")
        if word in ctx.help_option_names:
            _finish(self.get_help(ctx))
        if word not in self.commands and not word.isalpha():
            ctx.fail(f"A command comes first: one of {', '.join(self.commands)}. --help has examples.")
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND", "[ARGUMENTS]"]

    def get_help(self, ctx: Any) -> str:
        purposes = [(name, (one.help or "").partition("\n")[0]) for name, one in self.commands.items()]
        options = [("--version", "Show the version."), ("-h, --help", "Show this help, or a command's.")]
        return _page(self, ctx, {"Commands": purposes, "Options": options}, column=14)


class Command(TyperCommand):
    """Its `epilog` holds its examples, one a line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.make_parser(ctx).parse_args(list(args))[0].get("help"):
            _finish(self.get_help(ctx))
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(str(one.metavar) for one in self.params if one.param_type_name == "argument"), "[OPTIONS]"]

    def get_help(self, ctx: Any) -> str:
        sections: dict[str, _Rows] = {}
        parameters: list[Any] = self.params
        for one in parameters:
            if one.param_type_name == "argument":
                sections.setdefault("Arguments", []).append((one.metavar, one.help))
            elif not one.hidden:
                sections.setdefault(one.rich_help_panel or "Options", []).append(_option_row(one))
        sections["Options"] = [*sections.pop("Options", []), _HELP_ROW]
        return _page(self, ctx, sections, _MEANING_COLUMN)


def _option_row(option: Any) -> tuple[str, str]:
    term = option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar}"
    meaning = [option.help]
    if isinstance(option.show_default, str):
        meaning.append(f"Default: {option.show_default}.")
    if option.envvar:
        meaning.append(f"Also from {option.envvar}.")
    return term, " ".join(meaning)


def _page(command: Any, context: Any, sections: dict[str, _Rows], column: int) -> str:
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


def _finish(text: str) -> NoReturn:
    print(text, flush=True)
    raise typer.Exit
