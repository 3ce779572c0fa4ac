"""Which target's settings a Triton model has. It is looked up at each load, as such models come and go."""

from handrail.app.targets import ResolvedTarget
from handrail.schemas.model_config import Config
from handrail.settings.options import ModelSettings
from handrail.targets.triton_models import Location
from handrail.triton.devices import Devices
from handrail.triton.load_jobs import scan_locations


class TritonTargets:
    def __init__(self, resolved: list[ResolvedTarget]) -> None:
        located = [(one.found, one.target.settings) for one in resolved if isinstance(one.found, Location)]
        self.locations = [location for location, _ in located]
        self._settings = [settings for _, settings in located]
        self._devices = [Devices(one.environment, falls_back=one.code.compat) for one in self._settings]

    def settings_of(self, name: str) -> ModelSettings:
        return self._settings[self._owner(name)]

    def place(self, config: Config) -> Config:
        """A model's `env` may hide GPUs, and its `compat` may do without them."""
        return self._devices[self._owner(config["name"])].place(config)

    def _owner(self, name: str) -> int:
        """The target that holds the model, or else the ensemble that brought it in."""
        if all(settings == self._settings[0] for settings in self._settings):
            return 0
        for index, location in enumerate(self.locations):
            if any(source.name == name for source in location.scan()):
                return index
        for index, location in enumerate(self.locations):
            if name in scan_locations([location]):
                return index
        return 0  # its folder has just gone, so the load will fail whatever the settings
