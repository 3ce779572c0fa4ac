"""What it takes to serve one model."""

from dataclasses import dataclass

from handrail.core.model import ModelInfo
from handrail.core.specs import RuntimeSpec


@dataclass(frozen=True, slots=True)
class ModelPlan:
    info: ModelInfo
    spec: RuntimeSpec
