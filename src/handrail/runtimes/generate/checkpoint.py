"""Reads a checkpoint's folder: config, weights and tokenizer."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.runtimes.generate.remote_code import needs_remote_code, refuse_if_untrusted, trusts_remote_code


@contextmanager
def reading(what: str, folder: Path) -> Iterator[None]:
    """Libraries report a damaged file with many types of error; this names the file in all of them."""
    try:
        yield
    except (HandrailError, ImportError):
        raise
    except Exception as error:
        refuse_if_untrusted(error)
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise HandrailError(f"The {what} in {folder} cannot be read: {cause}.") from error


def read_json(file: Path) -> dict[str, Any]:
    with reading(file.name, file.parent):
        return dict(json.loads(file.read_bytes()))


def read_config(folder: Path) -> dict[str, Any]:
    with reading("config.json", folder):
        return dict(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict())


def check_remote_code(folder: Path) -> None:
    """Denied a checkpoint's own class, transformers would quietly use that of its family instead."""
    needed: set[str] = set()
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json"):
        stored = read_json(folder / name) if (folder / name).exists() else {}
        classes = set(re.findall(r"\.(\w+?)(?:Fast)?'", str(stored.get("auto_map"))))  # from 'module.Class'
        # A config also lists classes for tasks that the checkpoint was not saved for.
        needed |= {one for one in classes if name != "config.json" or one in str(stored.get("architectures"))}
    # Code that transformers has since adopted is not needed, though it may spell MPT as Mpt.
    if (
        needed
        and not trusts_remote_code()
        and {*map(str.lower, needed)} - {*map(str.lower, dir(transformers))}
    ):
        raise needs_remote_code()


def read_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").exists():
        with reading(file.name, folder):
            return file.read_text(encoding="utf-8-sig")
    file = folder / "tokenizer_config.json"
    template = read_json(file).get("chat_template") if file.exists() else None
    return template if isinstance(template, str) else None


def has_template(folder: Path) -> bool:
    """In any of the places and forms that transformers reads."""
    configs = [folder / "tokenizer_config.json", folder / "processor_config.json"]
    return any(folder.glob("*chat_template*")) or any(
        read_json(file).get("chat_template") for file in configs if file.exists()
    )


class StoredTensors(Mapping[str, Tensor]):
    """Opens a file for each tensor, so that loading never holds a second copy of the model."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self._files: dict[str, Path] = {}
        for file in _weight_files(folder, stem):
            with reading(file.name, folder), safe_open(file, "pt") as stored:
                self._files.update(dict.fromkeys(stored.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        file = self._files[name]
        try:
            with safe_open(file, "pt") as stored:
                # A copy, as a mapped tensor would change with the file.
                tensor: Tensor = stored.get_tensor(name).clone()
        except SafetensorError as error:
            raise HandrailError(f"The weight '{name}' in {file} cannot be read: {error}.") from error
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _weight_files(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise HandrailError(f"{folder} has no {single.name}; no other kind of weights is read.")
    with reading(index.name, folder):
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
