"""What a worker is told to load: one record for each runtime."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from handrail.core.limits import DEFAULT_LIMITS, RequestLimits
from handrail.core.records import record


@record
@dataclass(frozen=True, slots=True)
class HandlerSpec:
    file: str
    class_name: str
    folder: str = ""  # the model's, if the file is not directly in it
    limits: RequestLimits = DEFAULT_LIMITS

    @property
    def model_folder(self) -> str:
        return self.folder or str(Path(self.file).parent)


@record
@dataclass(frozen=True, slots=True)
class LogOptions:
    """Which of a Triton model's `Logger` calls are written, how and where."""

    verbose: bool = False
    info: bool = True
    warning: bool = True
    error: bool = True
    iso8601: bool = False
    file: str | None = None  # None: the server's output


PYTHON_BACKEND, ONNX_BACKEND, TORCH_BACKEND = "python", "onnxruntime", "pytorch"
DEFAULT_MAX_BATCH_SIZE = 4  # of a config that is completed from an ONNX graph


@record
@dataclass(frozen=True, slots=True)
class TritonSpec:
    """One instance of one version of a model."""

    file: str
    model_folder: str  # holds config.pbtxt
    name: str
    version: int
    config_json: str
    instance_name: str = ""
    instance_kind: str = "CPU"  # or "GPU" or "MODEL"
    device_id: int = 0
    log: LogOptions = LogOptions()
    only_completes_config: bool = False  # complete the config, and report it as "config" among the details
    backend: str = PYTHON_BACKEND  # empty for an ensemble
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE


LOOKUP, NO_DRAFTS = "lookup", "none"


@record
class Weights(Enum):
    AUTO = "auto"
    EXACT = "exact"
    INT8 = "int8"
    INT4 = "int4"
    NF4 = "nf4"


@record
@dataclass(frozen=True, slots=True)
class FetchPolicy:
    """What a request's media URLs may reach, besides public addresses."""

    hosts: tuple[str, ...] = ()  # HOST or HOST:PORT, allowed whatever they resolve to
    root: str | None = None  # the absolute folder under which local files may be read


@record
@dataclass(frozen=True, slots=True)
class EngineOptions:
    weights: Weights = Weights.AUTO
    device: str = "auto"
    cache_bytes: int | None = None  # None: the default
    fetching: FetchPolicy = FetchPolicy()
    draft: str = LOOKUP  # or NO_DRAFTS, or a model, whose folder is located before any worker starts
    weight_cache_bytes: int = 64 * 2**30

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in (LOOKUP, NO_DRAFTS) else self.draft


@record
@dataclass(frozen=True, slots=True)
class PipelineSpec:
    folder: str
    task: str
    options: EngineOptions = EngineOptions()
    limits: RequestLimits = DEFAULT_LIMITS


@record
@dataclass(frozen=True, slots=True)
class EngineSpec:
    folder: str
    options: EngineOptions = EngineOptions()
    adapters: dict[str, str] = field(default_factory=dict)  # name -> folder
    default_adapter: str | None = None  # the folder of the one for requests that name none
    limits: RequestLimits = DEFAULT_LIMITS
    optional_adapters: tuple[str, ...] = ()  # if one of these cannot be read, only its own requests fail


@record
@dataclass(frozen=True, slots=True)
class Acceleration:
    """User code's `generate()` calls go to the engine."""

    options: EngineOptions = EngineOptions()
    overlaps: bool = False  # a request that waits there lets the next one in


RuntimeSpec = HandlerSpec | TritonSpec | EngineSpec | PipelineSpec


def exported_file(spec: RuntimeSpec) -> Path | None:
    """The file of an ONNX or TorchScript model."""
    if isinstance(spec, TritonSpec) and spec.backend in (ONNX_BACKEND, TORCH_BACKEND):
        return Path(spec.file)
    return None
