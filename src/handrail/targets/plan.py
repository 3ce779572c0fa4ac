"""What it takes to serve one model."""

from dataclasses import dataclass
from pathlib import Path

from handrail.core.model import ModelInfo
from handrail.core.specs import HandlerSpec, RuntimeSpec, TritonSpec


@dataclass(frozen=True, slots=True)
class ModelPlan:
    info: ModelInfo
    spec: RuntimeSpec

    @property
    def code_folder(self) -> Path | None:
        """None if the model runs none of the user's code."""
        return Path(self.spec.model_folder) if isinstance(self.spec, HandlerSpec | TritonSpec) else None
