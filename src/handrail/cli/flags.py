"""Gives a command a flag for each of its settings, and reads them."""

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum

import click

from handrail.cli.help import SectionOption
from handrail.core.errors import HandrailError
from handrail.settings.declarations import SETTINGS, SettingValues
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.settings.setting import Arity, EntryPoint, Setting
from handrail.settings.value_types import SWITCH

_Function = Callable[..., None]
Texts = tuple[str, ...] | bool  # what Click gives for a flag: each value of it, or whether a switch is there

TARGET_HELP = (
    "A folder, .py file or Hub id that holds a handler, Triton models, a checkpoint or an adapter; "
    "or a .toml file of models and their settings."
)


class WholeNumber(click.IntRange):
    name = "whole number"  # in messages, which would say "integer range"


def with_flags(command: EntryPoint) -> Callable[[_Function], _Function]:
    """A decorator. The function gets them as keywords, for `read_flags`."""

    def decorate(function: _Function) -> _Function:
        for setting in reversed([*SETTINGS.values()]):
            if command in setting.entry_points:
                function = _option(setting)(function)
        return function

    return decorate


def read_flags(flags: Mapping[str, Texts]) -> SettingValues:
    values = SettingValues()
    for keyword, texts in flags.items():
        if texts:
            name = f"--{keyword.replace('_', '-')}"
            values[name] = True if texts is True else SETTINGS[name].read(texts)
    return values


def remove_key_variable(keys: Sequence[str]) -> None:
    """Every child process would inherit it. `keys` are those that it, or the flag, gave."""
    if os.environ.pop(KEY_VARIABLE, None) is not None and not keys:
        raise HandrailError(f"{KEY_VARIABLE} is empty; give it a key, or unset it.")


def _option(setting: Setting) -> Callable[[_Function], _Function]:
    return click.option(
        setting.keyword,
        setting.name,
        *setting.other_names,
        cls=SectionOption,
        is_flag=setting.type is SWITCH or None,  # to Click, False means that the value may be left out
        multiple=setting.type is not SWITCH,
        envvar=setting.variable,
        metavar=setting.type.metavar,
        help=setting.help if setting.arity is Arity.ONE else f"{setting.help} Repeatable.",
        show_default=setting.shown_default or _spell_default(setting),
        hidden=not setting.help,
        section=setting.section,
    )


def _spell_default(setting: Setting) -> str | None:
    default = setting.default_value()
    if default is None or setting.type is SWITCH or setting.arity is not Arity.ONE or setting.synonym_of:
        return None
    return str(default.value if isinstance(default, Enum) else default).lower().removesuffix(".0")
