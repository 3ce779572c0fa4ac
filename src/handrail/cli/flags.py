"""The flags that say how models are loaded, and the reading of their values."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Option

from handrail.core.errors import HandrailError
from handrail.core.specs import EngineOptions, FetchPolicy, Weights

TARGET_HELP = "A folder, .py file or Hub id that holds a handler, Triton models, a checkpoint or an adapter."
_ENGINE = "Checkpoints"
_CODE = "Handlers and Triton models"

Host = Annotated[str | None, Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[
    int | None, Option(min=0, max=65535, help="The HTTP port; 0 takes a free one.", show_default="8000")
]
Env = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Set a variable in the workers. Repeatable.")
]
Alias = Annotated[
    list[str] | None,
    Option(metavar="HUB_ID=FOLDER", help="Load a hard-coded Hub id from a folder. Repeatable."),
]
Python = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Run in this environment, and install no requirements.txt.",
        rich_help_panel=_CODE,
    ),
]
Compat = Annotated[
    bool, Option("--compat", help="Run code written for a GPU or for transformers 4.", rich_help_panel=_CODE)
]
Workers = Annotated[int, Option(min=1, max=256, help="Copies of each handler.", rich_help_panel=_CODE)]
SharedTmp = Annotated[
    bool, Option("--shared-tmp", help="Do not give each copy a private /tmp.", rich_help_panel=_CODE)
]
Reload = Annotated[
    bool, Option("--reload", help="Load the code again when it is edited.", rich_help_panel=_CODE)
]
Accelerate = Annotated[
    bool, Option("--accelerate", help="Run the code's generate() calls on the engine.", rich_help_panel=_CODE)
]
Overlap = Annotated[
    bool,
    Option(
        "--overlap",
        help="With --accelerate: the code keeps requests in local variables, so they may share a batch.",
        rich_help_panel=_CODE,
    ),
]
Timeout = Annotated[
    float, Option(min=0, metavar="SECONDS", help="How long a worker may take over a request; 0 is for ever.")
]
MaxQueue = Annotated[int, Option(min=0, metavar="N", help="Requests that may wait for each model.")]
WeightsFlag = Annotated[
    Weights,
    Option(help="How weights are held: exact keeps the checkpoint's values.", rich_help_panel=_ENGINE),
]
Task = Annotated[
    str | None,
    Option(help="The pipeline's task, if the files do not tell. Sets HF_TASK.", rich_help_panel=_ENGINE),
]
TrustRemoteCode = Annotated[
    bool,
    Option(
        "--trust-remote-code",
        help="Run the Python that a checkpoint names. Sets HF_TRUST_REMOTE_CODE.",
        rich_help_panel=_ENGINE,
    ),
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_ENGINE)]
CacheMemory = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="For each model's caches.",
        show_default="2GiB, or one whole context",
        rich_help_panel=_ENGINE,
    ),
]
Lora = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=ADAPTER", help="A PEFT adapter's folder or Hub id. Repeatable.", rich_help_panel=_ENGINE
    ),
]
AllowLoraChanges = Annotated[
    bool,
    Option("--allow-lora-changes", help="Let any client load and unload adapters.", rich_help_panel=_ENGINE),
]
MediaHost = Annotated[
    list[str] | None,
    Option(
        metavar="HOST[:PORT]",
        help="Fetch media from this host even if it is private. Repeatable.",
        rich_help_panel=_ENGINE,
    ),
]
MediaRoot = Annotated[
    str | None,
    Option(metavar="FOLDER", help="Let file: URLs read under this folder.", rich_help_panel=_ENGINE),
]


def pairs(flag: str, values: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in values or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise HandrailError(f"{flag} takes a name, '=' and a value, and '{text}' is not that.")
        if found.setdefault(key, value) != value:
            raise HandrailError(f"{flag} gives '{key}' two values.")
    return found


def environment(env: list[str] | None, task: str | None, trust_remote_code: bool) -> dict[str, str]:
    implied = [] if task is None else [f"HF_TASK={task}"]
    implied += ["HF_TRUST_REMOTE_CODE=1"] if trust_remote_code else []
    return pairs("--env", [*(env or ()), *implied])


def engine_options(
    weights: Weights, device: str, cache_memory: str | None, hosts: list[str] | None, root: str | None
) -> EngineOptions:
    fetching = FetchPolicy(tuple(hosts or ()), None if root is None else _folder(root))
    cache_bytes = None if cache_memory is None else size_in_bytes("--cache-memory", cache_memory)
    return EngineOptions(weights, device, cache_bytes, fetching)


def size_in_bytes(flag: str, size: str, *, allows_bare: bool = False) -> int:
    """Without `allows_bare` a unit is required: of memory, a bare 4 could mean bytes or gigabytes."""
    if allows_bare and re.fullmatch(r"[1-9][0-9]{0,17}", size):
        return int(size)
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([kmgt])(i?)b", size.strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))
    if not count:
        raise HandrailError(f"{flag} takes a size such as 512MiB or 4GB, and '{size}' is not that.")
    return count


def _folder(text: str) -> str:
    folder = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on ~nobody)
    if not (text and folder.is_dir()):
        raise HandrailError(f"--media-root takes a folder, and '{text}' is not one.")
    return str(folder.resolve())
