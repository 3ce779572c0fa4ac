"""The settings that say how a model is loaded and run."""

import os
from functools import partial
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.specs import LOOKUP, NO_DRAFTS, Weights
from handrail.settings.options import ModelGroup
from handrail.settings.setting import CHECK, LOAD, RUN, SERVE, Arity, Setting
from handrail.settings.value_types import (
    FOLDER,
    SECONDS,
    SIZE,
    SIZE_OR_ZERO,
    SWITCH,
    PathKind,
    ValueType,
    enum_choice,
    text,
    whole,
)


def _media_root(given: str) -> str:
    folder = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises on ~nobody)
    if not (given and folder.is_dir()):
        raise HandrailError(f"--media-root takes a folder, and '{given}' is not one.")
    return str(folder.resolve())


_EVERYWHERE = SERVE | RUN | CHECK | LOAD
_any = partial(Setting, section="Any model", entry_points=SERVE | RUN | LOAD, is_per_model=True)
_checkpoint = partial(_any, section="Checkpoints", applies_to=ModelGroup.GENERATORS)
_engine = partial(_checkpoint, applies_to=ModelGroup.ENGINE_USERS)
_code = partial(_any, section="Handlers and Triton models", applies_to=ModelGroup.CODE)
_copies = partial(_code, applies_to=ModelGroup.HANDLERS, entry_points=SERVE | LOAD)

ALL = (
    _any(
        "--env", text("KEY=VALUE"), "Set a variable in the workers.", "model.environment", arity=Arity.PAIRS
    ),
    _any(
        "--alias",
        text("HUB_ID=FOLDER", PathKind.PATH),
        "Load a hard-coded Hub id from a folder.",
        "model.aliases",
        arity=Arity.PAIRS,
        entry_points=_EVERYWHERE,
    ),
    _any(
        "--timeout",
        SECONDS,
        "The time limit of a request, not counting the queue; 0 is none.",
        "model.queue.timeout_s",
    ),
    _any(
        "--max-queue",
        whole(),
        "The requests that a model may have open, beyond one for each worker.",
        "model.queue.max_waiting",
        entry_points=SERVE | LOAD,
    ),
    _any(
        "--lazy",
        SWITCH,
        "Load a model at its first request.",
        "model.residency.is_lazy",
        entry_points=SERVE | LOAD,
    ),
    _any(
        "--idle-unload",
        SECONDS,
        "Unload a model that has had no request for this long; 0 is never.",
        "model.residency.idle_unload_s",
        entry_points=SERVE | LOAD,
    ),
    _any(
        "--memory-budget",
        SIZE,
        "Memory for all the models. The least recently used is unloaded when it runs out.",
        "memory_budget_bytes",
        is_per_model=False,
    ),
    _engine(
        "--weights",
        enum_choice(Weights),
        "auto and exact keep the checkpoint's values. The others are faster and smaller, but change answers.",
        "model.engine.weights",
        applies_to=ModelGroup.WEIGHT_HOLDERS,
        entry_points=_EVERYWHERE,
    ),
    _checkpoint(
        "--device",
        text("DEVICE"),
        "Where to compute: auto, cpu, cuda, cuda:N or mps.",
        "model.engine.device",
        applies_to=ModelGroup.CHECKPOINTS,
    ),
    _checkpoint(
        "--task",
        text("TASK"),
        "The pipeline's task, if the files do not tell. Sets HF_TASK.",
        entry_points=_EVERYWHERE,
        applies_to=ModelGroup.NOT_TRITON,
    ),
    _engine(
        "--cache-memory",
        SIZE,
        "Memory for each model's KV and vision caches.",
        "model.engine.cache_bytes",
        shown_default="2GiB, or one whole context",
    ),
    _engine(
        "--weight-cache",
        SIZE_OR_ZERO,
        "Disk space for packed weights, which speed up the next start.",
        "model.engine.weight_cache_bytes",
        shown_default="64GiB",
    ),
    _engine(
        "--draft",
        ValueType("MODEL", "a string", path_kind=PathKind.PATH_OR_NAME, reserved=(LOOKUP, NO_DRAFTS)),
        "Speculative decoding: lookup, none, or a draft model's folder or Hub id.",
        "model.engine.draft",
    ),
    _checkpoint(
        "--media-host",
        text("HOST[:PORT]"),
        "Fetch media from this host even if it is private.",
        "model.engine.fetching.hosts",
        applies_to=ModelGroup.CHECKPOINTS,
        arity=Arity.LIST,
    ),
    _checkpoint(
        "--media-root",
        FOLDER,
        "Let file: URLs read under this folder.",
        "model.engine.fetching.root",
        applies_to=ModelGroup.CHECKPOINTS,
        convert=_media_root,
    ),
    _checkpoint(
        "--lora",
        text("NAME=ADAPTER", PathKind.PATH_OR_NAME),
        "A PEFT adapter's folder or Hub id.",
        arity=Arity.PAIRS,
        entry_points=SERVE | LOAD,
    ),
    _checkpoint(
        "--allow-lora-changes",
        SWITCH,
        "Let any client load and unload adapters.",
        "model.allows_adapter_changes",
        entry_points=SERVE,
    ),
    _checkpoint(
        "--trust-remote-code",
        SWITCH,
        "Run the Python that a checkpoint names. Sets HF_TRUST_REMOTE_CODE.",
        default=False,
        entry_points=_EVERYWHERE,
        applies_to=ModelGroup.NOT_TRITON,
    ),
    _code(
        "--python",
        text("PATH", PathKind.PATH_OR_NAME),
        "Run in this environment, and install no requirements.txt.",
        "model.code.python",
    ),
    _code(
        "--compat",
        SWITCH,
        "Run code written for a GPU or for transformers 4.",
        "model.code.compat",
        entry_points=_EVERYWHERE,
    ),
    _copies(
        "--workers", whole(1, 256), "Worker processes for each handler or pipeline.", "model.code.workers"
    ),
    _copies("--shared-tmp", SWITCH, "Do not give each worker a private /tmp.", "model.code.shared_tmp"),
    _code(
        "--reload",
        SWITCH,
        "Reload when the code or the settings file changes.",
        "model.code.reload",
        entry_points=SERVE | LOAD,
        is_per_model=False,
    ),
    _code(
        "--accelerate",
        SWITCH,
        "Run the code's generate() calls and encoders on the engine.",
        "model.code.accelerate",
        entry_points=_EVERYWHERE,
    ),
    _code(
        "--overlap",
        SWITCH,
        "With --accelerate, batch concurrent requests. The code must keep their data in local variables.",
        "model.code.overlap",
        entry_points=SERVE | CHECK | LOAD,
        applies_to=ModelGroup.ACCELERATED,
    ),
)
