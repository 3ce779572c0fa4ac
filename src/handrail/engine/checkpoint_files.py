"""Reads a checkpoint's folder: config, weights and tokenizer."""

import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from handrail.core.errors import HandrailError
from handrail.targets.remote_code import needs_remote_code, refuse_if_untrusted, trusts_remote_code
from handrail.targets.weight_files import weight_files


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


def has_template(folder: Path) -> bool:
    """In any of the places and forms that transformers reads."""
    configs = [folder / "tokenizer_config.json", folder / "processor_config.json"]
    return any(folder.glob("*chat_template*")) or any(
        read_json(file).get("chat_template") for file in configs if file.exists()
    )


class LazyTensors(Mapping[str, Tensor]):
    """Reads a tensor when it is asked for, so that loading never holds a second copy of the model."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]], *, from_files: bool = False) -> None:
        self.readers, self.from_files = readers, from_files

    def __getitem__(self, name: str) -> Tensor:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


def reader_of(tensors: Mapping[str, Tensor], name: str) -> Callable[[], Tensor]:
    """To put a tensor into another mapping. A reader may offer more than floats, and this keeps it."""
    return tensors.readers[name] if isinstance(tensors, LazyTensors) else partial(tensors.__getitem__, name)


def is_from_files(tensors: Mapping[str, Tensor]) -> bool:
    """Then they are named and arranged as they were saved, rather than as a live model holds them."""
    return isinstance(tensors, LazyTensors) and tensors.from_files


class StoredTensors(LazyTensors):
    """The files stay open, so they may be deleted or replaced. One that was overwritten is not read again."""

    def __init__(self, folder: Path, stem: str = "model") -> None:
        self._files: dict[str, _WeightsFile] = {}
        for path in weight_files(folder, stem):
            with reading(path.name, folder):
                file = _WeightsFile(path)
            self._files.update(dict.fromkeys(file.names, file))
        super().__init__(
            {name: partial(file.read, name) for name, file in self._files.items()}, from_files=True
        )

    @property
    def stored_bytes(self) -> int:
        return sum(file.opened.st_size for file in set(self._files.values()))

    @property
    def identity(self) -> str:
        """It changes with the files. A copy may keep a file's size and time, but no program sets st_ctime."""
        opened = {file.path.resolve(): file.opened for file in self._files.values()}
        return str([(path, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for path, one in opened.items()])


class _WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path, self.opened = path, path.stat()
        self._read: Callable[[str], Tensor]
        if path.suffix == ".safetensors":
            # Not mapped: the system refuses to map a file that is larger than its memory.
            stored = safe_open(path, "pt", backend="pread")
            self.names, self._read = list(stored.keys()), stored.get_tensor
        else:
            tensors = _unpickle(path)
            self.names = list(tensors)
            self._read = lambda name: tensors[name].detach().clone(memory_format=torch.contiguous_format)

    def read(self, name: str) -> Tensor:
        self._check_unchanged()
        with reading(f"weight '{name}'", self.path):
            return self._read(name)

    def _check_unchanged(self) -> None:
        with suppress(OSError):
            now, then = self.path.stat(), self.opened
            if now.st_ino == then.st_ino and (now.st_size, now.st_mtime_ns) != (
                then.st_size,
                then.st_mtime_ns,
            ):
                raise HandrailError(
                    f"{self.path} has changed since the model was loaded; restart the server."
                )


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:  # torch's own message advises turning the guard off
        raise ValueError(
            "it is damaged, or holds objects other than tensors, which could run code"
        ) from error
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}
