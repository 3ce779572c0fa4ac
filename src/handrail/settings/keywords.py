"""Reads the arguments of `handrail.load`. Its keywords are the flags, with underscores."""

import difflib
import os
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.settings.declarations import SETTINGS, SettingValues
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.settings.options import Settings
from handrail.settings.resolve import create_log_file
from handrail.settings.setting import LOAD, Arity, Setting
from handrail.settings.sources import read_sources
from handrail.settings.toml_file import read_value


def read_keywords(target: object, keywords: Mapping[str, object]) -> Settings:
    """Of a settings file, whatever is for a server is left out."""
    given = SettingValues()
    for keyword, value in keywords.items():
        setting = _find_setting(keyword)
        if value is not None:
            given[setting.name] = read_value(setting, _as_in_a_file(setting, value), keyword, Path.cwd())
    if KEY_VARIABLE in os.environ:  # the workers would inherit it
        given["--env"] = {KEY_VARIABLE: ""} | given["--env"]
    sources = read_sources([_read_target(target)], given).only_for(LOAD)
    if not (sources.file.entries or sources.shared["--model-repository"]):
        raise HandrailError(f"{sources.file.name} names no model.")
    settings = sources.settings(spell=attrgetter("keyword"))
    create_log_file(settings.triton.log)
    return settings


def _find_setting(keyword: str) -> Setting:
    settings = {setting.keyword: setting for setting in SETTINGS.values() if setting.help}
    if not (setting := settings.get(keyword)):
        known = [name for name, one in settings.items() if LOAD in one.entry_points and not one.synonym_of]
        nearest = difflib.get_close_matches(keyword.lower(), known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "the settings are `handrail serve`'s flags."
        raise HandrailError(f"There is no setting {keyword!r}; {hint}")
    if LOAD not in setting.entry_points:
        raise HandrailError(f"{keyword} is a setting of `handrail serve`, and `load` starts no server.")
    if setting.synonym_of:
        raise HandrailError(f"In Python, {keyword} is written {SETTINGS[setting.synonym_of].keyword}.")
    return setting


def _as_in_a_file(setting: Setting, value: object) -> object:
    def plain(item: object) -> object:
        if not isinstance(item, os.PathLike):
            return item
        return _absolute(item) if setting.type.path_kind else os.fsdecode(item)

    if setting.arity is Arity.PAIRS:
        if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
            name, _, meaning = setting.type.metavar.partition("=")
            keyword = setting.keyword
            raise HandrailError(f'{keyword} takes a dict, as in {keyword}={{"{name}": "{meaning}"}}.')
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else plain(value)


def _read_target(target: object) -> str:
    text = _absolute(target) if isinstance(target, os.PathLike) else target
    if not (isinstance(text, str) and text and "\0" not in text):
        raise HandrailError(f"The target is a path or a Hub id, and {target!r} is neither.")
    return text


def _absolute(path: os.PathLike[str]) -> str:
    """`Path("./name")` forgets its dot, and must not be taken for a Hub id."""
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))  # noqa: PTH100, PTH111 (links are kept)
