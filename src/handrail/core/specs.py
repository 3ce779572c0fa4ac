"""What a worker is told to load: one record for each runtime."""

from dataclasses import dataclass
from enum import Enum

from handrail.core.codec import record


@record
@dataclass(frozen=True, slots=True)
class HandlerSpec:
    file: str
    class_name: str


@record
@dataclass(frozen=True, slots=True)
class TritonSpec:
    """One instance of one version of a model."""

    file: str
    model_folder: str  # holds config.pbtxt
    name: str
    version: int
    config_json: str
    instance_name: str
    instance_kind: str  # "CPU" or "MODEL"


@record
class Weights(Enum):
    AUTO = "auto"
    EXACT = "exact"
    INT8 = "int8"


@record
@dataclass(frozen=True, slots=True)
class EngineSpec:
    folder: str
    weights: Weights


RuntimeSpec = HandlerSpec | TritonSpec | EngineSpec
