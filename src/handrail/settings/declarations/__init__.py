"""Every setting, in the order of the help. Values reach their fields in that order too."""

from types import MappingProxyType
from typing import Any

from handrail.settings.declarations import cluster, limits, models, server, triton

_ALL = (*server.LISTENING, *models.ALL, *server.ACCESS, *limits.ALL, *cluster.ALL, *triton.ALL)
SETTINGS = MappingProxyType({setting.name: setting for setting in _ALL})


class SettingValues(dict[str, Any]):
    """By flag. `in` tells whether one was given, and `[]` falls back on its default."""

    def __missing__(self, name: str) -> Any:
        return SETTINGS[name].default_value()
