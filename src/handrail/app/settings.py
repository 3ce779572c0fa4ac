"""What the user chose."""

from dataclasses import dataclass, field

from handrail.core.specs import Weights


@dataclass(frozen=True, slots=True)
class Settings:
    targets: tuple[str, ...]
    weights: Weights = Weights.AUTO
    environment: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Hub id -> folder
