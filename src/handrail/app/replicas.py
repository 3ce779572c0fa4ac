"""The models of one replica: the same as on a single machine, with its folders where this node has them."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from handrail.app.manager import LocalModelManager
from handrail.app.targets import ResolvedTarget
from handrail.app.workers import WorkerPlanner, count_copies
from handrail.cluster.units import Locate
from handrail.core.model import Model
from handrail.core.specs import EngineOptions, EngineSpec, HandlerSpec, PipelineSpec, RuntimeSpec
from handrail.repository.load_jobs import scan_locations
from handrail.settings.options import ModelGroup, ModelSettings, Scaling, TritonOptions
from handrail.targets.environments import find_python
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import Location


@dataclass(frozen=True, slots=True)
class ReplicaBuilder:
    """Travels to each replica, and is called there."""

    resolved: tuple[ResolvedTarget, ...]
    triton: TritonOptions
    scaling: Scaling
    sharers: int  # the most replicas that may run this handler's file on one node, under any name

    def __call__(self, locate: Locate, neighbours: Sequence[Model]) -> LocalModelManager:
        resolved = [self._move(one, locate) for one in self.resolved]
        specs = [one.found.spec for one in resolved if isinstance(one.found, ModelPlan)]
        uses = {Path(spec.file).resolve(): self.sharers for spec in specs if isinstance(spec, HandlerSpec)}
        workers = WorkerPlanner(Counter(uses), self.triton.finalize_s, print_to_stderr=True)
        return LocalModelManager(resolved, self.triton, workers, neighbours=neighbours)

    def _move(self, resolved: ResolvedTarget, locate: Locate) -> ResolvedTarget:
        found, own = resolved.found, resolved.target.settings
        if isinstance(found, Location):
            root = _root_of(found)
            found, copies = replace(found, path=locate(root) / found.path.relative_to(root)), 1
        else:
            found, copies = replace(found, spec=_move_spec(found.spec, locate)), count_copies(found, own)
        python = own.code.python if resolved.belongs_to(ModelGroup.CODE) else None
        settings = replace(
            own,
            engine=_move_draft(own.engine, locate),
            environment=self._variables(own, copies),
            aliases={hub_id: str(locate(Path(folder))) for hub_id, folder in own.aliases.items()},
            allows_adapter_changes=True,  # for the replica's own loads; the ingress refuses those of clients
            code=replace(own.code, python=python and find_python(python)),
        )
        return ResolvedTarget(replace(resolved.target, settings=settings), found)

    def _variables(self, own: ModelSettings, copies: int) -> dict[str, str]:
        """To Ray, a reservation is only a count. This keeps a worker within it."""
        hidden = {} if self.scaling.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        return {"OMP_NUM_THREADS": str(max(int(self.scaling.cpus) // copies, 1)), **hidden, **own.environment}


def _move_spec(spec: RuntimeSpec, locate: Locate) -> RuntimeSpec:
    if isinstance(spec, HandlerSpec):
        folder = locate(Path(spec.model_folder))
        file = folder / os.path.relpath(spec.file, spec.model_folder)
        return replace(spec, file=str(file), folder=spec.folder and str(folder))
    assert isinstance(spec, EngineSpec | PipelineSpec)
    if isinstance(spec, EngineSpec):  # a named adapter is loaded when the first request for it comes
        default = spec.default_adapter and str(locate(Path(spec.default_adapter)))
        spec = replace(spec, adapters={}, default_adapter=default, options=_move_draft(spec.options, locate))
    return replace(spec, folder=str(locate(Path(spec.folder))))


def _move_draft(options: EngineOptions, locate: Locate) -> EngineOptions:
    return (
        options if options.draft_model is None else replace(options, draft=str(locate(Path(options.draft))))
    )


def _root_of(location: Location) -> Path:
    """An ensemble's members may lie beside the folder that was given."""
    sources = scan_locations([location]).values()
    return Path(os.path.commonpath([location.path, *(one.folder for named in sources for one in named)]))
