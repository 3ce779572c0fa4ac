"""What one round of loading is to do: the models asked for, and the members of their ensembles."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo, ModelKind
from handrail.repository.fingerprints import Fingerprint, fingerprint
from handrail.schemas.model_config import CONFIG_FILE, read_config
from handrail.settings.options import ModelSettings
from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import Location, ModelSource
from handrail.triton.devices import Place
from handrail.triton.ensemble.steps import member_names
from handrail.triton.planning import config_of, plan_model

Sources = dict[str, list[ModelSource]]  # by name; a name with several is unusable


@dataclass(frozen=True, slots=True)
class LoadJob:
    name: str
    plans: tuple[ModelPlan, ...] = ()  # one for each version, or else there is a fault
    fault: str | None = None
    members: tuple[str, ...] = ()
    files: Fingerprint = frozenset()
    config_json: str | None = None  # sent in place of the config file
    settings: ModelSettings = field(default_factory=ModelSettings)
    place: Place = dict  # the default places nothing

    @property
    def is_hosted(self) -> bool:
        """Whether it is for a handler, a pipeline or a checkpoint, and so for no Triton model."""
        return any(plan.info.kind is not ModelKind.TRITON for plan in self.plans)


def scan_locations(locations: Sequence[Location], other_names: Collection[str] = ()) -> Sources:
    """An ensemble whose folder alone was given finds the members that it lacks beside itself."""
    sources: Sources = {}

    def add_members(folder: Path) -> None:
        try:
            members = member_names(read_config(folder / CONFIG_FILE, folder.name))
        except HandrailError:  # planning reports it, if the folder is a model's
            return
        if missing := [name for name in members if name not in sources and name not in other_names]:
            for source in Location(folder.parent, is_repository=True).scan():
                if source.name in missing and source.name not in sources:
                    sources[source.name] = [source]
                    add_members(source.folder)

    for location in locations:
        for source in location.scan():
            sources.setdefault(source.name, []).append(source)
    for location in locations:
        add_members(location.path)
    return sources


@dataclass(frozen=True, slots=True)
class LoadPlanner:
    """Only reads files, so it may run in a thread."""

    locations: tuple[Location, ...]
    place: Place
    other_names: Collection[str]  # of the handlers and checkpoints
    tracks_files: bool
    settings_of: Callable[[str], ModelSettings]
    # The names that have been given another place than `locations` would, or none.
    moved: Mapping[str, tuple[Location, ...]] = field(default_factory=dict)

    def scan(self) -> Sources:
        sources = scan_locations(self.locations, self.other_names)
        for name, locations in self.moved.items():
            sources[name] = scan_locations(locations, self.other_names).get(name, [])
        return {name: found for name, found in sources.items() if found}

    def files_of(self, sources: list[ModelSource]) -> Fingerprint:
        folders = (source.folder for source in sources if self.tracks_files)
        return frozenset(file for folder in folders for file in fingerprint(folder))

    def plan(
        self, names: Iterable[str], sources: Sources, configs: Mapping[str, str | None]
    ) -> list[LoadJob]:
        """Members come before their ensembles."""
        jobs: dict[str, LoadJob] = {}

        def add(name: str, ensembles: tuple[str, ...]) -> None:
            if name in jobs:
                return
            job, path = self._job(name, sources[name], configs.get(name)), (*ensembles, name)
            if outer := next((member for member in job.members if member in path), None):
                cycle = " -> ".join((name, *path[path.index(outer) :]))
                job = LoadJob(name, fault=f"The ensemble '{name}' contains itself: {cycle}.", files=job.files)
            for member in job.members:
                if member in sources and member not in self.other_names:
                    add(member, path)
            jobs[name] = job

        for name in names:
            add(name, ())
        return list(jobs.values())

    def _job(self, name: str, sources: list[ModelSource], config_json: str | None) -> LoadJob:
        job = LoadJob(name, files=self.files_of(sources), config_json=config_json, place=self.place)
        if (count := len(sources) + (name in self.other_names)) > 1:
            return replace(job, fault=name_clash(name, count))
        try:
            plans = plan_model(sources[0], self.place, config_json)
        except HandrailError as error:
            return replace(job, fault=error.message)
        members = members_of(plans[0].info)
        return replace(job, plans=tuple(plans), members=members, settings=self.settings_of(name))


def members_of(info: ModelInfo) -> tuple[str, ...]:
    return tuple(member_names(config_of(info))) if info.is_ensemble else ()


def name_clash(name: str, count: int) -> str:
    return f"{count} models are named '{name}'; tell them apart with NAME=TARGET."
