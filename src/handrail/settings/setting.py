"""What is declared about a flag. The command line, its help and the settings file are all made from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from handrail.core.errors import HandrailError
from handrail.settings.options import ModelGroup
from handrail.settings.value_types import Kind

# By flag. `in` tells whether one was given, and `[]` falls back on its default.
Values = Mapping[str, Any]

SERVE = ("serve",)
SERVE_RUN = ("serve", "run")


class Shape(Enum):
    ONE = auto()  # if it is repeated, the last counts
    LIST = auto()
    PAIRS = auto()  # NAME=VALUE, or a table in a file


@dataclass(frozen=True, slots=True)
class Flag:
    name: str
    kind: Kind
    help: str  # empty: hidden, and not a setting of files
    panel: str
    default: object = None
    shown_default: str | None = None  # in place of the default itself
    shape: Shape = Shape.ONE
    commands: tuple[str, ...] = SERVE
    is_per_model: bool = False
    subject: ModelGroup | None = None  # None: it means something whatever is served
    stands_for: str | None = None  # the flag of the same meaning, which is the one that files use
    other_names: tuple[str, ...] = ()
    variable: str | None = None

    @property
    def key(self) -> str:
        return self.name.removeprefix("--")

    def read(self, texts: Sequence[str], label: str) -> object:
        """`label` is the flag's name, or its key in a file."""
        if self.shape is Shape.ONE:
            return self._parse(texts[-1], label)
        if self.shape is Shape.LIST:
            return tuple(self._parse(text, label) for text in texts)
        found: dict[str, object] = {}
        for text in texts:
            name, equals, rest = text.partition("=")
            if not (name and equals):
                raise HandrailError(f"{label} takes a name, '=' and a value, and '{text}' is not that.")
            value = self._parse(rest, label)
            if found.setdefault(name, value) != value:
                raise HandrailError(f"{label} gives '{name}' two values.")
        return found

    def _parse(self, text: str, label: str) -> object:
        try:
            return self.kind.parse(text)
        except ValueError as error:
            raise HandrailError(f"{label} takes {self.kind.expected}, and '{text}' is not that.") from error
