"""Every flag that is a setting, and the commands' options, which are made from them."""

from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from handrail.cli.help import Command
from handrail.settings import value_types as kinds
from handrail.settings.declarations import FLAGS, Given
from handrail.settings.declarations import triton as triton_flags
from handrail.settings.setting import Flag, Shape

TARGET_HELP = (
    "A folder, .py file or Hub id that holds a handler, Triton models, a checkpoint or an adapter; "
    "or a .toml file of models and their settings."
)


class WithFlags(Command):
    """A command that has its flags from the table, beside its function's own. `read_flags` gives them."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params += _declare([flag for flag in FLAGS.values() if self.name in flag.commands])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(triton_flags.screen(args)) if self.name == "serve" else args)


def read_flags(context: typer.Context) -> Given:
    texts: dict[str, list[str]] = context.meta.get(__name__, {})
    return Given({name: FLAGS[name].read(given, name) for name, given in texts.items()})


def _declare(flags: list[Flag]) -> list[Any]:
    """Typer makes options only of a function's parameters, so this gives it such a function."""

    def carrier() -> None: ...

    vars(carrier)["__signature__"] = Signature([_parameter(flag) for flag in flags])
    commands = typer.Typer(add_completion=False)
    commands.command()(carrier)
    return typer.main.get_command(commands).params


def _parameter(flag: Flag) -> Parameter:
    def keep(context: typer.Context, given: list[str] | bool | None) -> None:
        if given:
            context.meta.setdefault(__name__, {})[flag.name] = ["true"] if given is True else given

    is_switch = flag.kind is kinds.SWITCH
    option = typer.Option(
        flag.name,
        *flag.other_names,
        callback=keep,
        expose_value=False,
        envvar=flag.variable,
        metavar=flag.kind.metavar,
        help=flag.help if flag.shape is Shape.ONE else f"{flag.help} Repeatable.",
        show_default=flag.shown_default
        or (flag.default is not None and str(flag.default).lower().removesuffix(".0")),
        hidden=not flag.help,
        rich_help_panel=flag.panel,
    )
    return Parameter(
        flag.key.replace("-", "_"),
        Parameter.KEYWORD_ONLY,
        default=False if is_switch else None,
        annotation=Annotated[bool, option] if is_switch else Annotated[list[str] | None, option],
    )
