"""Every setting, by subject."""

from types import MappingProxyType
from typing import Any

from handrail.settings import value_types as kinds
from handrail.settings.declarations import access, cluster, limits, models, server, triton
from handrail.settings.setting import Shape

FLAGS = MappingProxyType(
    {flag.name: flag for group in (server, models, access, limits, cluster, triton) for flag in group.FLAGS}
)


class Given(dict[str, Any]):
    """The `Values` of the flags that were given."""

    def __missing__(self, name: str) -> Any:
        flag = FLAGS[name]
        if flag.shape is not Shape.ONE:
            return () if flag.shape is Shape.LIST else {}
        return False if flag.kind is kinds.SWITCH else flag.default
