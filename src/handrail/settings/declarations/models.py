"""The flags that say how a model is loaded and run, and the settings that they become."""

import os
from functools import partial
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.limits import QueueLimits
from handrail.core.specs import LOOKUP, EngineOptions, FetchPolicy, Weights
from handrail.settings import value_types as kinds
from handrail.settings.declarations.cluster import scaling
from handrail.settings.declarations.limits import request_limits
from handrail.settings.options import CodeOptions, ModelGroup, ModelSettings
from handrail.settings.setting import SERVE_RUN, Flag, Shape, Values
from handrail.settings.value_types import SWITCH, Place

_QUEUE = QueueLimits()
_SERVE_RUN_CHECK = (*SERVE_RUN, "check")

_any = partial(Flag, panel="Any model", is_per_model=True)
_checkpoint = partial(Flag, panel="Checkpoints", is_per_model=True, subject=ModelGroup.GENERATORS)
_code = partial(Flag, panel="Handlers and Triton models", is_per_model=True, subject=ModelGroup.CODE)

FLAGS = (
    _any(
        "--env",
        kinds.text("KEY=VALUE"),
        "Set a variable in the workers.",
        shape=Shape.PAIRS,
        commands=SERVE_RUN,
    ),
    _any(
        "--alias",
        kinds.text("HUB_ID=FOLDER", Place.PATH),
        "Load a hard-coded Hub id from a folder.",
        shape=Shape.PAIRS,
        commands=_SERVE_RUN_CHECK,
    ),
    _any(
        "--timeout",
        kinds.SECONDS,
        "How long a worker may take over a request; 0 is for ever.",
        default=_QUEUE.timeout_s,
        commands=SERVE_RUN,
    ),
    _any(
        "--max-queue",
        kinds.whole(),
        "Requests that a model may hold beyond one for each copy.",
        default=_QUEUE.max_waiting,
    ),
    _checkpoint(
        "--weights",
        kinds.choice(*(weights.value for weights in Weights)),
        "auto and exact keep the checkpoint's values. The others are faster and smaller, but change answers.",
        default=Weights.AUTO.value,
        commands=_SERVE_RUN_CHECK,
        subject=ModelGroup.ENGINE_USERS,
    ),
    _checkpoint(
        "--device",
        kinds.text("DEVICE"),
        "auto, cpu, cuda, cuda:N or mps.",
        default="auto",
        commands=SERVE_RUN,
        subject=ModelGroup.CHECKPOINTS,
    ),
    _checkpoint(
        "--task",
        kinds.text("TASK"),
        "The pipeline's task, if the files do not tell. Sets HF_TASK.",
        commands=SERVE_RUN,
        subject=ModelGroup.NOT_TRITON,
    ),
    _checkpoint(
        "--cache-memory",
        kinds.SIZE,
        "For each model's caches.",
        shown_default="2GiB, or one whole context",
        commands=SERVE_RUN,
        subject=ModelGroup.ENGINE_USERS,
    ),
    _checkpoint(
        "--weight-cache",
        kinds.SIZE_OR_ZERO,
        "Disk space for packed weights, which speed up the next start.",
        default=EngineOptions().weight_cache_bytes,
        shown_default="64GiB",
        commands=SERVE_RUN,
        subject=ModelGroup.ENGINE_USERS,
    ),
    _checkpoint(
        "--draft",
        kinds.text("MODEL", Place.PATH_OR_NAME),
        "What guesses tokens ahead: lookup, none, or a small model's folder or Hub id.",
        default=LOOKUP,
        commands=SERVE_RUN,
        subject=ModelGroup.ENGINE_USERS,
    ),
    _checkpoint(
        "--media-host",
        kinds.text("HOST[:PORT]"),
        "Fetch media from this host even if it is private.",
        shape=Shape.LIST,
        commands=SERVE_RUN,
    ),
    _checkpoint("--media-root", kinds.FOLDER, "Let file: URLs read under this folder.", commands=SERVE_RUN),
    _checkpoint(
        "--lora",
        kinds.text("NAME=ADAPTER", Place.PATH_OR_NAME),
        "A PEFT adapter's folder or Hub id.",
        shape=Shape.PAIRS,
    ),
    _checkpoint("--allow-lora-changes", SWITCH, "Let any client load and unload adapters."),
    _checkpoint(
        "--trust-remote-code",
        SWITCH,
        "Run the Python that a checkpoint names. Sets HF_TRUST_REMOTE_CODE.",
        commands=SERVE_RUN,
        subject=ModelGroup.NOT_TRITON,
    ),
    _code(
        "--python",
        kinds.text("PATH", Place.PATH_OR_NAME),
        "Run in this environment, and install no requirements.txt.",
        commands=SERVE_RUN,
    ),
    _code("--compat", SWITCH, "Run code written for a GPU or for transformers 4.", commands=_SERVE_RUN_CHECK),
    _code(
        "--workers", kinds.whole(1, 256), "Copies of each handler.", default=1, subject=ModelGroup.HANDLERS
    ),
    _code("--shared-tmp", SWITCH, "Do not give each copy a private /tmp.", subject=ModelGroup.HANDLERS),
    _code("--reload", SWITCH, "Load the code again when it is edited.", is_per_model=False),
    _code(
        "--accelerate", SWITCH, "Run the code's generate() calls on the engine.", commands=_SERVE_RUN_CHECK
    ),
    _code(
        "--overlap",
        SWITCH,
        "With --accelerate: the code keeps requests in local variables, so they may share a batch.",
        commands=("serve", "check"),
        subject=ModelGroup.ACCELERATED,
    ),
)


def model_settings(values: Values) -> ModelSettings:
    root = values["--media-root"]
    fetching = FetchPolicy(values["--media-host"], None if root is None else _folder(root))
    return ModelSettings(
        EngineOptions(
            Weights(values["--weights"]),
            values["--device"],
            values["--cache-memory"],
            fetching,
            values["--draft"],
            values["--weight-cache"],
        ),
        _environment(values),
        values["--alias"],
        values["--allow-lora-changes"],
        CodeOptions(
            python=values["--python"],
            compat=values["--compat"],
            workers=values["--workers"],
            shared_tmp=values["--shared-tmp"],
            reload=values["--reload"],
            accelerate=values["--accelerate"],
            overlap=values["--overlap"],
        ),
        QueueLimits(values["--timeout"], values["--max-queue"]),
        request_limits(values),
        scaling(values),
    )


def _environment(values: Values) -> dict[str, str]:
    environment = dict(values["--env"])
    for flag, name, value in (
        ("--task", "HF_TASK", values["--task"]),
        ("--trust-remote-code", "HF_TRUST_REMOTE_CODE", "1" if values["--trust-remote-code"] else "0"),
    ):
        if flag in values and environment.setdefault(name, value) != value:
            raise HandrailError(f"{flag} and --env give '{name}' two values.")
    return environment


def _folder(text: str) -> str:
    folder = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on ~nobody)
    if not (text and folder.is_dir()):
        raise HandrailError(f"--media-root takes a folder, and '{text}' is not one.")
    return str(folder.resolve())
