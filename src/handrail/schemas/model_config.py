"""Reads config.pbtxt into Triton's JSON form, and fills in what Triton fills in."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from handrail.core.errors import HandrailError
from handrail.core.specs import ONNX_BACKEND, PYTHON_BACKEND, TORCH_BACKEND
from handrail.schemas.messages import message_class, to_plain

Config = dict[str, Any]

CONFIG_FILE = "config.pbtxt"
MODEL_FILE = "model.py"
# Where a config names no backend, the model's file does. The first of these that is there counts.
BACKENDS_BY_SUFFIX = {
    ".py": PYTHON_BACKEND,
    ".onnx": ONNX_BACKEND,
    ".pt": TORCH_BACKEND,
    ".pt2": "torch_aoti",
    ".plan": "tensorrt",
    ".savedmodel": "tensorflow",
    ".graphdef": "tensorflow",
    ".xml": "openvino",
    ".dali": "dali",
}

_EXPORTED = {
    ONNX_BACKEND: ("onnxruntime_onnx", "model.onnx"),
    TORCH_BACKEND: ("pytorch_libtorch", "model.pt"),
}

_UNKNOWN_FIELD = re.compile(r'Message type "inference\.([\w.]+)" has no field named "(\w+)"$')
_SEQUENCE_IDLE_US = 1_000_000


def read_config(file: Path, name: str, *, renames: bool = False, found_file: str = "") -> Config:
    """`name` is for a config that has none, or with `renames` for any. `found_file` may tell the backend."""
    message: Any = message_class("ModelConfig")()
    try:
        text_format.Parse(_read_text(file), message)
    except text_format.ParseError as error:
        raise HandrailError(f"{CONFIG_FILE}{_describe(error)}") from error
    return _complete(message, name, renames, found_file)


def parse_config(text: str, name: str, *, renames: bool = False, found_file: str = "") -> Config:
    """The same from JSON, as a load request or `auto_complete_config` gives it."""
    message: Any = message_class("ModelConfig")()
    if not text.lstrip().startswith("{"):
        raise HandrailError("its config must be a JSON object")
    try:
        json_format.Parse(text, message)
    except json_format.ParseError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise HandrailError(f"its config is not valid: {cause}") from error
    return _complete(message, name, renames, found_file)


def is_blank(file: Path) -> bool:
    """Whether the file exists, and has nothing but comments."""
    return file.is_file() and all(line.lstrip()[:1] in ("", "#") for line in _read_text(file).split("\n"))


def is_ensemble(config: Config) -> bool:
    return "ensemble_scheduling" in config


def is_exported(config: Config) -> bool:
    """Whether it is an ONNX or a TorchScript model."""
    return config["backend"] in _EXPORTED


def is_decoupled(config: Config) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def _read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))  # Windows PowerShell writes UTF-16
    except OSError as error:
        raise HandrailError(f"cannot read {CONFIG_FILE}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HandrailError(f"{CONFIG_FILE}, line {line}: the text is not UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _describe(error: text_format.ParseError) -> str:
    line, column = error.GetLine(), error.GetColumn()
    cause = str(error).removeprefix(f"{line}:{column} : ").rstrip(".")
    if unknown := _UNKNOWN_FIELD.search(cause):
        known = message_class(unknown[1]).DESCRIPTOR.fields_by_name
        cause += "".join(f' (did you mean "{name}"?)' for name in get_close_matches(unknown[2], known, n=1))
    return f", line {line}, column {column}: {cause}" if line else f": {cause}"


def _complete(message: Any, name: str, renames: bool, found_file: str) -> Config:
    _check_enums(message)
    if renames or not message.name:
        message.name = name
    if not message.version_policy.WhichOneof("policy_choice"):
        message.version_policy.latest.num_versions = 1
    if message.HasField("ensemble_scheduling") or message.platform == "ensemble":
        _fill_ensemble(message)
    else:
        _fill_backend(message, found_file)
        _fill_scheduler(message)
        _fill_groups(message)
    return to_plain(message)


def _check_enums(message: Any) -> None:
    """Protobuf takes any number in place of a name."""
    for field, value in message.ListFields():
        if field.enum_type and value not in field.enum_type.values_by_number:
            raise HandrailError(f"{field.name} is {value}, which is no {field.enum_type.name}")
        if isinstance(value, Message):
            _check_enums(value)
        elif field.message_type:
            for item in value.values() if isinstance(value, Mapping) else value:
                if isinstance(item, Message):
                    _check_enums(item)


def _fill_ensemble(message: Any) -> None:
    if not message.HasField("ensemble_scheduling"):
        raise HandrailError('platform "ensemble" needs ensemble_scheduling')
    if message.backend or message.platform not in ("", "ensemble"):
        raise HandrailError('ensemble_scheduling needs platform "ensemble", and no backend')
    for name in ("instance_group", "model_warmup"):
        if getattr(message, name):
            raise HandrailError(f"an ensemble runs no code of its own, so it cannot have {name}")
    message.platform = "ensemble"
    message.model_transaction_policy.SetInParent()


def _fill_backend(message: Any, found_file: str) -> None:
    if not message.backend:
        by_file = BACKENDS_BY_SUFFIX.get(Path(message.default_model_filename or found_file).suffix)
        message.backend = message.platform.partition("_")[0] or by_file or PYTHON_BACKEND  # "tensorrt_plan"
    platform, file_name = _EXPORTED.get(message.backend, (message.platform, MODEL_FILE))
    if message.platform not in ("", platform):
        raise HandrailError(
            f'platform "{message.platform}" does not go with backend "{message.backend}", '
            f'whose platform is "{platform}"'
        )
    message.platform, message.default_model_filename = platform, message.default_model_filename or file_name
    for name in ("input_pinned_memory", "output_pinned_memory"):
        if not message.optimization.HasField(name):
            getattr(message.optimization, name).enable = True


def _fill_scheduler(message: Any) -> None:
    batcher = message.dynamic_batching if message.HasField("dynamic_batching") else None
    if message.HasField("sequence_batching"):
        sequences = message.sequence_batching
        sequences.max_sequence_idle_microseconds = (
            sequences.max_sequence_idle_microseconds or _SEQUENCE_IDLE_US
        )
        batcher = sequences.oldest if sequences.HasField("oldest") else None
    if batcher is not None and not batcher.preferred_batch_size and message.max_batch_size > 0:
        batcher.preferred_batch_size.append(message.max_batch_size)


def _fill_groups(message: Any) -> None:
    if not message.instance_group:
        message.instance_group.add(name=message.name)
    for index, group in enumerate(message.instance_group):
        group.name = group.name or f"{message.name}_{index}"
        group.count = max(group.count, 1)
