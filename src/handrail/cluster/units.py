"""A unit is what one deployment serves: a handler, a checkpoint, or all the Triton models."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from handrail.core.limits import QueueLimits
from handrail.core.manager import ModelManager
from handrail.core.model import Model, ModelInfo, ModelKind
from handrail.core.specs import EngineSpec
from handrail.settings.options import Scaling

INGRESS = "ingress"

Locate = Callable[[Path], Path]  # from one of a unit's folders to the same files on this node


@dataclass(frozen=True, slots=True)
class DeclaredModel:
    """A model as the ingress knows it before any replica has loaded."""

    info: ModelInfo
    queue: QueueLimits
    engine: EngineSpec | None = None


@dataclass(frozen=True, slots=True)
class Unit:
    name: str  # of the deployment
    models: tuple[DeclaredModel, ...]
    scaling: Scaling
    copies: int  # of the worker, in one replica
    concurrency: int  # the requests that keep one replica busy
    # Runs on the replica. It is given the other units' models, which Triton models may call.
    build: Callable[[Locate, Sequence[Model]], ModelManager]
    adapters: dict[str, str] = field(default_factory=dict)  # name -> folder
    has_sequences: bool = False
    application: str | None = None  # the one that holds the deployment; None: that of the replica which asks

    @property
    def is_triton(self) -> bool:
        return self.models[0].info.kind is ModelKind.TRITON

    @property
    def timeout_s(self) -> float:
        """The longest of its models'. 0: none."""
        timeouts = [declared.queue.timeout_s for declared in self.models]
        return max(timeouts) if all(timeouts) else 0

    @property
    def label(self) -> str:
        return ", ".join(f"'{declared.info.name}'" for declared in self.models)


@dataclass(frozen=True, slots=True)
class Layout:
    units: tuple[Unit, ...]
    names: tuple[str, ...]  # of all the models, in the user's order
    has_strict_readiness: bool = True


def deployment_name(wanted: str, taken: Sequence[str]) -> str:
    """Ray puts it in the names of actors and files, so it is kept plain."""
    name = re.sub("[^A-Za-z0-9_.-]", "_", wanted)[:64]
    while name in (INGRESS, *taken):
        name += "_"
    return name
