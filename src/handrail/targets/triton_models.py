"""Finds the Triton models under a path.

A model is only ever looked up among the results of a scan. No name from a request becomes a path.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.schemas.model_config import CONFIG_FILE, read_config

VERSION = re.compile(r"0|[1-9][0-9]{0,17}")
# A handler or a checkpoint may keep a Triton export in a subfolder; that does not make it a repository.
_OTHER_TARGET_FILES = ("handler.py", "pipeline.py", "config.json")


@dataclass(frozen=True, slots=True)
class ModelSource:
    """Where one model lies."""

    name: str
    folder: Path  # holds config.pbtxt, if there is one
    file: Path | None = None  # the model's file, if that alone was named
    is_renamed: bool = False

    @property
    def path(self) -> Path:
        return self.file or self.folder


@dataclass(frozen=True, slots=True)
class Location:
    """A repository, one model's folder or a bare file."""

    path: Path
    given_name: str | None = None
    is_repository: bool = False  # by the user's word, whatever it holds

    def scan(self) -> list[ModelSource]:
        """Empty if it is none of the three."""
        sources = self._find()
        if not self.given_name:
            return sources
        if len(sources) > 1:
            raise HandrailError(f"'{self.path}' holds {len(sources)} models, so it cannot be given one name.")
        return [
            ModelSource(self.given_name, source.folder, source.file, is_renamed=True) for source in sources
        ]

    def _find(self) -> list[ModelSource]:
        path = self.path
        if path.is_file():
            is_model = path.suffix.lower() == ".py" and b"TritonPythonModel" in path.read_bytes()
            return [_file_source(path)] if is_model or path.suffix == ".onnx" else []
        if (path / CONFIG_FILE).is_file():
            return [_folder_source(path)]
        if not self.is_repository and any((path / name).is_file() for name in _OTHER_TARGET_FILES):
            return []
        models = [_folder_source(folder) for folder in _subfolders(path) if self._is_model(folder)]
        return models or ([_folder_source(path)] if _has_code(path) else [])

    def _is_model(self, folder: Path) -> bool:
        is_versioned = bool(versions_in(folder)) if self.is_repository else _has_code(folder)
        return is_versioned or (folder / CONFIG_FILE).is_file()


def versions_in(folder: Path) -> list[int]:
    return sorted(int(child.name) for child in _subfolders(folder) if VERSION.fullmatch(child.name))


def _subfolders(folder: Path) -> list[Path]:
    try:
        children = [child for child in folder.iterdir() if child.name.isprintable() and child.name[0] != "."]
    except OSError:  # it has just been deleted, or is a volume's lost+found, which only root may read
        return []
    return sorted(child for child in children if os.access(child, os.X_OK) and child.is_dir())


def _has_code(folder: Path) -> bool:
    return any(any((folder / str(version)).glob("model.*")) for version in versions_in(folder))


def _folder_source(folder: Path) -> ModelSource:
    return ModelSource(folder.name if versions_in(folder) else _declared_name(folder, folder.name), folder)


def _file_source(file: Path) -> ModelSource:
    folder, name = file.parent, file.stem
    if VERSION.fullmatch(folder.name) and not (folder / CONFIG_FILE).is_file():
        folder, name = folder.parent, folder.parent.name
    return ModelSource(_declared_name(folder, name), folder, file)


def _declared_name(folder: Path, default: str) -> str:
    with suppress(HandrailError):  # planning reports it
        return str(read_config(folder / CONFIG_FILE, default)["name"])
    return default
