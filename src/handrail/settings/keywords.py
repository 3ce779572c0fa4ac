"""Reads the arguments of `handrail.load`. Its keywords are the flags, with underscores."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.settings.declarations import FLAGS, Given
from handrail.settings.declarations import cluster as cluster_flags
from handrail.settings.declarations.access import KEY_VARIABLE
from handrail.settings.declarations.server import create_log_file
from handrail.settings.options import Settings
from handrail.settings.setting import Flag, Shape
from handrail.settings.sources import read_choices
from handrail.settings.toml_file import read_value

# The rule is that a flag for models applies, and that one for the server does not. These are the exceptions.
_ALSO_APPLY = ("--max-json-depth", "--exit-timeout-secs")
_NEED_A_SERVER = (
    *("--allow-lora-changes", "--strict-readiness", "--log-format"),
    *(flag.name for flag in cluster_flags.FLAGS),
)


def read_keywords(target: object, keywords: Mapping[str, object]) -> Settings:
    """Of a settings file, whatever is for a server is left out."""
    given = Given()
    for keyword, value in keywords.items():
        flag = _find_flag(keyword)
        if value is not None:
            given[flag.name] = read_value(flag, _as_in_a_file(flag, value), keyword, Path.cwd())
    if KEY_VARIABLE in os.environ:  # the workers would inherit it
        given["--env"] = {KEY_VARIABLE: ""} | given["--env"]
    choices = read_choices([_read_target(target)], given).keeping(_applies)
    if not (choices.file.entries or choices.shared["--model-repository"]):
        raise HandrailError(f"{choices.file.name} names no model.")
    settings = replace(choices, spell=_keyword).settings()
    create_log_file(settings.triton.log)
    return settings


def _keyword(flag: Flag) -> str:
    return flag.key.replace("-", "_")


def _applies(flag: Flag) -> bool:
    is_for_models = flag.is_per_model or flag.subject is not None
    return flag.name in _ALSO_APPLY or (is_for_models and flag.name not in _NEED_A_SERVER)


def _find_flag(keyword: str) -> Flag:
    flags: dict[str, Flag] = {_keyword(flag): flag for flag in FLAGS.values() if flag.help}
    if not (flag := flags.get(keyword)):
        known = [name for name, one in flags.items() if _applies(one) and not one.stands_for]
        nearest = difflib.get_close_matches(keyword.lower(), known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "the settings are `handrail serve`'s flags."
        raise HandrailError(f"There is no setting {keyword!r}; {hint}")
    if not _applies(flag):
        raise HandrailError(f"{keyword} is a setting of `handrail serve`, and `load` starts no server.")
    if flag.stands_for:
        raise HandrailError(f"In Python, {keyword} is written {_keyword(FLAGS[flag.stands_for])}.")
    return flag


def _as_in_a_file(flag: Flag, value: object) -> object:
    def plain(item: object) -> object:
        if not isinstance(item, os.PathLike):
            return item
        return _absolute(item) if flag.kind.place else os.fsdecode(item)

    if flag.shape is Shape.PAIRS:
        if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
            name, _, meaning = flag.kind.metavar.partition("=")
            keyword = _keyword(flag)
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
