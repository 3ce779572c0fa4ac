"""Which target's settings a Triton model has. It is looked up at each load, as such models come and go."""

from collections.abc import Collection

from handrail.app.targets import ResolvedTarget
from handrail.core.errors import HandrailError
from handrail.repository.load_jobs import LoadPlanner, scan_locations
from handrail.schemas.model_config import Config
from handrail.settings.options import ModelSettings
from handrail.targets.triton_models import Location
from handrail.triton.devices import Devices

_Located = tuple[Location, ModelSettings, Devices]


class TritonTargets:
    """Threads read it, so its tables are replaced and never changed."""

    def __init__(self, resolved: list[ResolvedTarget]) -> None:
        self._moved: dict[str, TritonTargets] = {}
        self.relocate(resolved)

    @property
    def locations(self) -> tuple[Location, ...]:
        return tuple(location for location, _, _ in self._located)

    def relocate(self, resolved: list[ResolvedTarget]) -> None:
        self._located = [
            (one.found, own := one.target.settings, Devices(own.environment, falls_back=own.code.compat))
            for one in resolved
            if isinstance(one.found, Location)
        ]

    def move(self, name: str, targets: "TritonTargets | None") -> None:
        """From now on the name is looked for in those alone. None undoes that."""
        others = {other: own for other, own in self._moved.items() if other != name}
        self._moved = others | ({name: targets} if targets else {})

    def planner(self, other_names: Collection[str], tracks_files: bool) -> LoadPlanner:
        moved = {name: own.locations for name, own in self._moved.items()}
        return LoadPlanner(self.locations, self.place, other_names, tracks_files, self.settings_of, moved)

    def settings_of(self, name: str) -> ModelSettings:
        return self._owner(name)[1]

    def place(self, config: Config) -> Config:
        """A model's `env` may hide GPUs, and its `compat` may do without them."""
        return self._owner(config["name"])[2].place(config)

    def _owner(self, name: str) -> _Located:
        """The target that holds the model, or else the ensemble that brought it in."""
        if not (located := self._moved.get(name, self)._located):
            raise HandrailError(f"'{name}' has just been removed.")
        if all(settings == located[0][1] for _, settings, _ in located):
            return located[0]
        holders = (one for one in located if any(source.name == name for source in one[0].scan()))
        ensembles = (one for one in located if name in scan_locations([one[0]]))
        # With neither, its folder has just gone, so the load will fail whatever the settings.
        return next(holders, None) or next(ensembles, located[0])
