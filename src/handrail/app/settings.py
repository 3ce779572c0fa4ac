"""What the user chose."""

from dataclasses import dataclass, field

from handrail.core.specs import EngineOptions


@dataclass(frozen=True, slots=True)
class CodeOptions:
    """How handlers and Triton models are run."""

    python: str | None = None
    compat: bool = False
    workers: int = 1
    shared_tmp: bool = False
    reload: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    targets: tuple[str, ...]
    engine: EngineOptions = field(default_factory=EngineOptions)
    environment: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Hub id -> folder
    adapters: dict[str, str] = field(default_factory=dict)  # name -> folder or Hub id
    allows_adapter_changes: bool = False
    code: CodeOptions = field(default_factory=CodeOptions)
