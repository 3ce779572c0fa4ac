"""Which files hold a checkpoint's weights, chosen as transformers chooses them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError

_INDEX = ".index.json"
# By the stem of the safetensors file; in order of preference.
WEIGHTS_NAMES = {
    "model": (
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ),
    "adapter_model": ("adapter_model.safetensors", "adapter_model.bin"),
}


def find_weights(folder: Path, stem: str = "model") -> Path | None:
    """The one file that holds the weights, or the index of their shards."""
    named = stored_config(folder).get("transformers_weights") if stem == "model" else None
    names = (named,) if isinstance(named, str) and Path(named).name == named else WEIGHTS_NAMES[stem]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    """A shard that the index names is listed whether or not it is there."""
    if (file := find_weights(folder, stem)) is None:
        names = (name for name in WEIGHTS_NAMES[stem] if not name.endswith(_INDEX))
        raise HandrailError(f"{folder} has no {' or '.join(names)}.")
    if not file.name.endswith(_INDEX):
        return [file]
    try:
        return [folder / name for name in sorted(set(json.loads(file.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise HandrailError(f"The {file.name} in {folder} cannot be read: {error}.") from error


def stored_config(folder: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged, which loading the model reports."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}
