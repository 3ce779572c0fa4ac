"""Loads a checkpoint's tokenizer or processor, and an adapter's, whose folder may hold any part of one."""

import hashlib
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from handrail.engine.checkpoint_files import read_json, reading
from handrail.targets.remote_code import trusts_remote_code

_VOCABULARY = (
    "tokenizer.json",
    "tekken.json",
    "*vocab*.json",
    "*vocab*.txt",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
)
_SPECIAL_TOKENS = ("tokenizer_config.json", "special_tokens_map.json")
_PICTURES = ("*processor_config.json",)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_ALL = (*_VOCABULARY, *_SPECIAL_TOKENS, "added_tokens.json", *_PICTURES, *_TEMPLATES)


def load_processor(folder: Path, *, sees: bool) -> Any:
    with reading("tokenizer or processor", folder):
        return _load(folder, sees=sees)


def digest_processor(adapter: Path) -> bytes | None:
    """Of the adapter's files that `adapt_processor` reads; None if it has none."""
    digest, files = hashlib.sha256(), _find(adapter, _ALL)
    for name, file in files.items():
        with reading(name, adapter), file.open("rb") as stream:
            digest.update(name.encode() + hashlib.file_digest(stream, "sha256").digest())
    return digest.digest() if files else None


def adapt_processor(base: Any, folder: Path, adapter: Path, *, sees: bool) -> Any:
    """A new one from the adapter's files, and from those of the base, in `folder`, for what it lacks."""
    with reading("tokenizer or processor", adapter), tempfile.TemporaryDirectory() as joined:
        _join_folders(folder, adapter, Path(joined))
        processor = _load(Path(joined), sees=sees)
    if isinstance(template := processor.chat_template, str):
        template = template.removeprefix("\ufeff")  # Notepad's byte-order mark
    # A tokenizer that was saved alone brings its template for text, which has no place for pictures.
    if not template or (sees and template == base.tokenizer.chat_template):
        template = base.chat_template
    processor.chat_template = (processor.tokenizer if sees else processor).chat_template = template
    return processor


def _load(folder: Path, *, sees: bool) -> Any:
    loader: Any = AutoProcessor if sees else AutoTokenizer
    return loader.from_pretrained(folder, trust_remote_code=trusts_remote_code())


def _join_folders(base: Path, adapter: Path, joined: Path) -> None:
    own = _find(adapter, _ALL)
    kept = ["config.json", "*.py", *_PICTURES]
    # Each of these parts has an older and a newer form, and the base's in one would override the other.
    if not _find(adapter, _VOCABULARY):
        kept += (*_VOCABULARY, "added_tokens.json")
    if "tokenizer_config.json" not in own:
        kept += _SPECIAL_TOKENS
    for name, file in (_find(base, kept) | own).items():
        (joined / name).parent.mkdir(exist_ok=True)
        if not name.endswith("_config.json"):
            (joined / name).symlink_to(file.absolute())
            continue
        settings = read_json(file)
        if name in own:
            settings = _with_code_of(read_json(base / name) if (base / name).is_file() else {}, settings)
        else:
            # transformers would prefer these parts of the base's file to the adapter's own files.
            settings.pop("chat_template", None)
            if "tokenizer.json" in own or "special_tokens_map.json" in own:
                settings.pop("added_tokens_decoder", None)
            if "preprocessor_config.json" in own:
                settings.pop("image_processor", None)
        (joined / name).write_text(json.dumps(settings))


def _with_code_of(base: Any, settings: Any) -> Any:
    """A client may load an adapter, so only the base may name code to run."""
    if not isinstance(settings, dict):
        return settings
    base = base if isinstance(base, dict) else {}
    own = {key: _with_code_of(base.get(key), value) for key, value in settings.items() if key != "auto_map"}
    return own | ({"auto_map": base["auto_map"]} if "auto_map" in base else {})


def _find(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    files = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return {str(file.relative_to(folder)): file for file in files}
