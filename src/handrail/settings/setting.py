"""What is declared about a setting. Its flag, its help, its key in a file and its keyword come from that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from enum import Enum, Flag, auto
from operator import attrgetter
from typing import Any

from handrail.core.errors import HandrailError
from handrail.settings.options import ModelGroup, Settings
from handrail.settings.value_types import ValueType

DEFAULT_SETTINGS = Settings()


class EntryPoint(Flag):
    """The commands that have a setting's flag, and whether `handrail.load` has its keyword."""

    SERVE = auto()
    RUN = auto()
    CHECK = auto()
    LOAD = auto()


SERVE, RUN, CHECK, LOAD = EntryPoint


class Arity(Enum):
    ONE = auto()  # if it is repeated, the last counts
    LIST = auto()
    PAIRS = auto()  # NAME=VALUE, or a table in a file


@dataclass(frozen=True, slots=True)
class Setting:
    name: str  # the flag
    type: ValueType
    help: str  # empty: a hidden flag, and neither a key nor a keyword
    # The fields of `Settings` that take the value, as dotted paths with spaces between. Empty: the value
    # means something only beside others, and a rule in `resolve.py` reads it.
    to: str = ""
    _: KW_ONLY
    section: str  # of the help
    convert: Callable[[Any], object] | None = None  # from the value that counts to what its fields hold
    default: object = None  # None: that of its field, if one field takes the value as it is
    shown_default: str | None = None  # in place of the default itself
    arity: Arity = Arity.ONE
    entry_points: EntryPoint = SERVE
    is_per_model: bool = False
    applies_to: ModelGroup | None = None  # None: it means something whatever is served
    synonym_of: str | None = None  # the flag of the same meaning, which is the one that files use
    other_names: tuple[str, ...] = ()
    variable: str | None = None

    @property
    def key(self) -> str:
        return self.name.removeprefix("--")

    @property
    def keyword(self) -> str:
        return self.key.replace("-", "_")

    def default_value(self) -> Any:
        if self.arity is not Arity.ONE:
            return () if self.arity is Arity.LIST else {}
        if self.default is None and len(self.to.split()) == 1 and not self.convert:
            return attrgetter(self.to)(DEFAULT_SETTINGS)
        return self.default

    def read(self, texts: Sequence[str]) -> object:
        """`texts` has a value for each time that its flag was given."""
        if self.arity is Arity.ONE:
            return self.parse(texts[-1], self.name)
        if self.arity is Arity.LIST:
            return tuple(self.parse(text, self.name) for text in texts)
        found: dict[str, object] = {}
        for text in texts:
            name, equals, rest = text.partition("=")
            if not (name and equals):
                raise HandrailError(f"{self.name} takes a name, '=' and a value, and '{text}' is not that.")
            value = self.parse(rest, self.name)
            if found.setdefault(name, value) != value:
                raise HandrailError(f"{self.name} gives '{name}' two values.")
        return found

    def parse(self, text: str, label: str) -> object:
        """`label` is its flag, key or keyword, whichever the user wrote."""
        with suppress(ValueError):
            if self.type.accepts(value := self.type.parse(text)):
                return value
        raise HandrailError(f"{label} takes {self.type.expected}, and '{text}' is not that.")
