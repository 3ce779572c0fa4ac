"""Reads config.pbtxt into Triton's JSON form, and fills in what Triton fills in."""

import codecs
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from handrail.core.errors import HandrailError
from handrail.schemas.messages import message_class, to_plain

Config = dict[str, Any]

CONFIG_FILE = "config.pbtxt"


def read_config(file: Path, default_name: str) -> Config:
    message: Any = message_class("ModelConfig")()
    try:
        text_format.Parse(_read_text(file), message)
    except text_format.ParseError as error:
        raise HandrailError(f"{CONFIG_FILE}{_describe(error)}") from error
    if not message.ListFields():
        raise HandrailError(f"{CONFIG_FILE} is empty; it must declare the model's inputs and outputs")
    message.name = message.name or default_name
    _fill_defaults(message)
    return to_plain(message)


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        # Windows PowerShell writes UTF-16, and Notepad has put a mark before UTF-8.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise HandrailError(f"cannot read {CONFIG_FILE}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HandrailError(f"{CONFIG_FILE}, line {line}: the text is not UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _describe(error: text_format.ParseError) -> str:
    line, column = error.GetLine(), error.GetColumn()
    cause = str(error).removeprefix(f"{line}:{column} : ").rstrip(".")
    return f", line {line}, column {column}: {cause}" if line else f": {cause}"


def _fill_defaults(message: Any) -> None:
    if not message.platform:
        message.backend = message.backend or "python"
    message.default_model_filename = message.default_model_filename or "model.py"
    if not message.version_policy.WhichOneof("policy_choice"):
        message.version_policy.latest.num_versions = 1
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if not message.optimization.HasField(name):
            getattr(message.optimization, name).enable = True
    if not message.instance_group:
        message.instance_group.add(name=message.name)
    for index, group in enumerate(message.instance_group):
        group.name = group.name or f"{message.name}_{index}"
        group.count = max(group.count, 1)
        if group.kind == group.KIND_AUTO:
            group.kind = group.KIND_CPU
