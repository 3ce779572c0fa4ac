"""What the repository knows of one name: the versions that serve, are on their way, or have gone."""

import asyncio
from dataclasses import dataclass, field

from handrail.core.model import Model, ModelState
from handrail.core.repository import IndexEntry, IndexState, TensorModel
from handrail.repository.fingerprints import Fingerprint
from handrail.repository.load_jobs import LoadJob
from handrail.repository.pending import PendingModel
from handrail.settings.options import ModelSettings
from handrail.supervisor.model import SupervisedModel
from handrail.targets.plan import ModelPlan

UNLOADED = "unloaded"


@dataclass(frozen=True, slots=True, eq=False)
class LoadedVersion:
    model: TensorModel
    listed: Model  # as the catalog has it; unless that is a Triton model, `model` is a view of it
    workers: SupervisedModel | None  # an ensemble has none
    # These three tell whether a load would change anything.
    plan: ModelPlan  # as its files gave it
    files: Fingerprint
    settings: ModelSettings


@dataclass(slots=True, eq=False)
class RepositoryEntry:
    name: str
    served: dict[int, LoadedVersion] = field(default_factory=dict)
    job: LoadJob | None = None  # the one in force, or else the last that failed; None once it is unloaded
    is_requested: bool = False  # by name, and not only as a member of an ensemble
    pending: list[PendingModel] = field(default_factory=list)  # during a load, if nothing serves meanwhile
    loading: set[int] = field(default_factory=set)
    retiring: list[LoadedVersion] = field(default_factory=list)
    lingering: list[LoadedVersion] = field(
        default_factory=list
    )  # retiring, but still open to ensembles' steps
    reasons: dict[int | None, str] = field(default_factory=dict)  # why versions do not serve
    failure: str | None = None  # why none does, although it should
    reload_failure: str | None = None  # why those that serve are not the newest
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def models(self) -> list[TensorModel]:
        return [version.model for version in self.served.values()]

    @property
    def is_hosted(self) -> bool:
        return bool(self.job and self.job.is_hosted)

    @property
    def members(self) -> tuple[str, ...]:
        return self.job.members if self.job else ()

    def serve(self, versions: dict[int, LoadedVersion], reason: str = UNLOADED) -> list[LoadedVersion]:
        """Returns those that this displaces, which are now retiring."""
        displaced = [old for number, old in self.served.items() if versions.get(number) is not old]
        self.reasons = dict.fromkeys([*filter(_is_number, self.reasons), *self.served], reason)
        self.served, self.failure, self.reload_failure = versions, None, None
        self.retiring += displaced
        return displaced

    def fail(self, job: LoadJob, reason: str) -> None:
        self.reasons.pop(None, None)
        self.reasons |= dict.fromkeys([plan.info.version for plan in job.plans], reason)
        if self.served:
            self.reload_failure = reason
        else:
            self.job, self.failure = job, reason
            if not job.plans:
                self.reasons[None] = reason

    def fail_reload(self, reason: str) -> None:
        for version in self.served.values():
            self.reload_failure = reason = version.workers.hide_paths(reason) if version.workers else reason
        if self.failure:
            self.failure = reason

    def index(self) -> list[IndexEntry]:
        states = {number: (IndexState.UNAVAILABLE, reason) for number, reason in self.reasons.items()}
        states |= {old.model.info.version: (IndexState.UNLOADING, "") for old in self.retiring}
        arriving = [*self.loading, *(model.info.version for model in self.pending)]
        states |= dict.fromkeys(arriving, (IndexState.LOADING, ""))
        rows = {number: IndexEntry(self.name, number, *state) for number, state in states.items()}
        rows |= {model.info.version: index_entry(model) for model in self.models}
        return sorted(rows.values(), key=lambda row: row.version or 0)


def index_entry(model: TensorModel) -> IndexEntry:
    name, version = model.info.name, model.info.version
    if model.state.is_healthy:
        return IndexEntry(name, version, IndexState.READY)
    if model.state is ModelState.LOADING:
        return IndexEntry(name, version, IndexState.LOADING)
    return IndexEntry(name, version, IndexState.UNAVAILABLE, model.state.value)


def _is_number(version: int | None) -> bool:
    return version is not None
