"""Reads a `.toml` TARGET. Its keys are the flags, so it names none itself.

Users keep these files: whatever a version of the format has accepted, it must go on accepting.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError
from handrail.inputs.files import read_file
from handrail.inputs.json_text import as_utf8
from handrail.logs.lines import escape
from handrail.settings.declarations import SETTINGS, SettingValues
from handrail.settings.keys import read_key
from handrail.settings.options import ApiKey
from handrail.settings.setting import Arity, Setting
from handrail.settings.value_types import PathKind

VERSION = 1

_FILE_KEYS = ("version", "models", "keys")
_MODEL_KEYS = ("target", "name")
_NAME = re.compile(r"[^/=\x00-\x1f\x7f-\x9f]+")
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    float: "a decimal number",
    bool: "a boolean",
    list: "an array",
    dict: "a table",
    type(None): "null",
    **dict.fromkeys((date, datetime, time), "a date or time"),
}


@dataclass(frozen=True, slots=True)
class ModelEntry:
    """One of `[[models]]`."""

    target: str  # [NAME=]TARGET, as the command line would have it
    values: SettingValues
    origin: str | None = None


@dataclass(frozen=True, slots=True)
class SettingsFile:
    name: str
    values: SettingValues
    entries: tuple[ModelEntry, ...]
    keys: tuple[ApiKey, ...] = ()


def is_settings_file(target: str) -> bool:
    return target.lower().endswith(".toml") and not os.path.isdir(target)  # noqa: PTH112 (pathlib raises)


def read_settings_file(name: str) -> SettingsFile:
    if re.match("[^/=]+=", name) and not os.path.exists(name):  # noqa: PTH110
        raise HandrailError(f"'{name}' gives a settings file a name; give each model a name in the file.")
    document, folder = _parse(name), _absolute(name, Path.cwd()).parent
    with naming_origin(name, escape):
        _check_version(document.pop("version", VERSION))
        tables = _pop_tables(
            document, "models", "each model starts with the line [[models]], followed by its target."
        )
        keys = _pop_tables(document, "keys", "each key starts with the line [[keys]], followed by its name.")
        values = _read_table(document, folder, is_model=False)
    entries = (_entry(table, folder, f"{name}, model {number}") for number, table in enumerate(tables, 1))
    return SettingsFile(name, values, tuple(entries), _read_keys(keys, folder, name))


def read_model_table(name: str, table: dict[str, Any], file: SettingsFile) -> ModelEntry:
    """One that a client sent. It means what it would in the file."""
    if table.get("name", name) != name:
        raise HandrailError(f"The path names the model '{escape(name)}', and the body another.")
    return _entry(table | {"name": name}, _absolute(file.name, Path.cwd()).parent, "The table")


def _pop_tables(document: dict[str, Any], key: str, fault: str) -> list[dict[str, Any]]:
    tables = document.pop(key, [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise HandrailError(fault)
    return tables


def _read_keys(tables: list[dict[str, Any]], folder: Path, file_name: str) -> tuple[ApiKey, ...]:
    keys: dict[str, ApiKey] = {}
    for number, table in enumerate(tables, 1):
        with naming_origin(f"{file_name}, key {number}", escape):
            key = read_key(table, folder)
            if keys.setdefault(key.name, key) is not key:
                raise HandrailError(f"an earlier key is named '{key.name}' too.")
    return tuple(keys.values())


def _parse(name: str) -> dict[str, Any]:
    try:
        text = as_utf8(read_file(Path(name))).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HandrailError(f"{name}, line {line}: the text is not UTF-8; save it as that.") from error
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        if place.startswith("end"):
            place = f"line {text.rstrip().count(chr(10)) + 1}"
        where = f"{name}, {place.rstrip(')')}" if place else name
        raise HandrailError(f"{where}: this is not valid TOML: {escape(cause)}.") from error


@contextmanager
def naming_origin(origin: str | None, spell: Callable[[str], str] = str) -> Iterator[None]:
    """Starts the message of a fault with its place in a file, if it has one."""
    try:
        yield
    except HandrailError as error:
        if origin is None:
            raise
        raise HandrailError(f"{origin}: {spell(error.message)}", error.code) from error


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise HandrailError(
            f"version is that of the file's format, a whole number; write version = {VERSION}."
        )
    if version > VERSION:
        raise HandrailError(
            f"its format is version {version}, and this Handrail reads up to {VERSION}; upgrade Handrail."
        )


def _entry(table: dict[str, Any], folder: Path, origin: str) -> ModelEntry:
    target, name = table.pop("target", None), table.pop("name", None)
    if isinstance(known_as := name or target, str):
        origin += f" ('{escape(known_as)}')"
    with naming_origin(origin, escape):
        values = _read_table(table, folder, is_model=True)
        if not (isinstance(target, str) and target and "\0" not in target):
            raise HandrailError('it needs a target, as in target = "./folder" or a Hub id.')
        if not (name is None or (isinstance(name, str) and _NAME.fullmatch(name))):
            raise HandrailError(
                "name takes a string that is not empty, with no '/', '=' or control character."
            )
        target = _anchor(_as_argument(target), PathKind.PATH_OR_NAME, folder)
        if is_settings_file(target):
            raise HandrailError("a settings file cannot name another.")
        if re.match("[^/=]+=", target):
            raise HandrailError("target takes no NAME=; the model's name goes in name.")
    return ModelEntry(target if name is None else f"{name}={target}", values, origin)


def _read_table(table: dict[str, Any], folder: Path, *, is_model: bool) -> SettingValues:
    values = SettingValues()
    for key, value in table.items():
        setting = _find_setting(key, is_model=is_model)
        values[setting.name] = read_value(setting, value, key, folder)
    return values


def read_value(setting: Setting, value: object, key: str, folder: Path) -> object:
    """Of one of TOML's types. `key` names it in messages, and paths start from `folder`."""

    def read(item: object, label: str = key) -> object:
        return setting.parse(_text(setting, item, label, folder), key)

    if setting.arity is Arity.ONE:
        return read(value)
    if setting.arity is Arity.LIST:
        return tuple(map(read, value if isinstance(value, list) else [value]))
    if not isinstance(value, dict):
        name, _, meaning = setting.type.metavar.partition("=")
        raise HandrailError(f'{key} takes a table, as in {key} = {{ "{name}" = "{meaning}" }}.')
    if not all(re.fullmatch("[^=\0]+", name) for name in value):
        raise HandrailError(f"a name in {key} is empty, or holds '=' or a null character.")
    return {_as_argument(name): read(item, f"{key}.{name}") for name, item in value.items()}


def _find_setting(key: str, *, is_model: bool) -> Setting:
    settings: dict[str, Setting] = {setting.key: setting for setting in SETTINGS.values() if setting.help}
    setting = settings.get(key)
    if setting and setting.synonym_of:
        raise HandrailError(f"in a file, {key} is written {SETTINGS[setting.synonym_of].key}.")
    if is_model and (key in _FILE_KEYS or (setting and not setting.is_per_model)):
        raise HandrailError(f"{key} is for the whole server; move it above the first [[models]].")
    if key in _MODEL_KEYS:
        raise HandrailError(f"{key} is for one model; put it under a line [[models]].")
    if setting:
        return setting
    known = [name for name, one in settings.items() if not one.synonym_of]
    known += _MODEL_KEYS if is_model else _FILE_KEYS
    nearest = difflib.get_close_matches(key.lower().replace("_", "-"), known, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else "the settings are the flags of `handrail serve`."
    raise HandrailError(f"there is no setting '{key}'; {hint}")


def _text(setting: Setting, value: object, label: str, folder: Path) -> str:
    """A value of the wrong type is not quoted, as it may be a key or a token."""
    value_type = setting.type
    if type(value) not in value_type.toml_types:
        quotes = ", in quotes" if str in value_type.toml_types else ""
        found = _TYPE_NAMES.get(type(value), f"of type {type(value).__name__}")
        raise HandrailError(f"{label} takes {value_type.expected}{quotes}, and this is {found}.")
    if "\0" in (text := _as_argument(str(value))):
        raise HandrailError(f"{label} holds a null character.")
    if value_type.path_kind and not text:
        raise HandrailError(f"{label} is empty.")
    if value_type.path_kind and text not in value_type.reserved:
        return _anchor(text, value_type.path_kind, folder)
    return text


def _as_argument(text: str) -> str:
    """Under an ASCII locale, other text can reach a path or a variable only in this form."""
    return os.fsdecode(text.encode())


def _anchor(text: str, kind: PathKind, folder: Path) -> str:
    """A file means the same from any working folder."""
    if re.match(r"\w+://", text):  # whatever reads the value says why it takes no URL
        return text
    path = _absolute(text, folder)
    looks_like_path = text.startswith((".", "/", "~")) or text.endswith((".py", "/"))
    if kind is PathKind.PATH or looks_like_path or os.path.exists(path):  # noqa: PTH110
        return str(path)
    if os.path.exists(text):  # noqa: PTH110
        raise HandrailError(f"'{text}' is in the working folder, but paths start from the file's, {folder}.")
    return text


def _absolute(text: str, folder: Path) -> Path:
    """Links are kept: they make an interpreter an environment's, and give a model its name."""
    return Path(os.path.normpath(folder / os.path.expanduser(text)))  # noqa: PTH111
