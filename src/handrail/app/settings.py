"""What the user chose."""

from dataclasses import dataclass, field

from handrail.core.access import AccessOptions
from handrail.core.limits import QueueLimits, RequestLimits
from handrail.core.repository import ControlOptions
from handrail.core.specs import EngineOptions, LogOptions

EXIT_TIMEOUT_S = 30


@dataclass(frozen=True, slots=True)
class CodeOptions:
    """How handlers and Triton models are run."""

    python: str | None = None
    compat: bool = False
    workers: int = 1
    shared_tmp: bool = False
    reload: bool = False
    accelerate: bool = False
    overlap: bool = False


@dataclass(frozen=True, slots=True)
class TritonOptions:
    repositories: tuple[str, ...] = ()
    control: ControlOptions = field(default_factory=ControlOptions)
    log: LogOptions = field(default_factory=LogOptions)
    finalize_s: float = EXIT_TIMEOUT_S
    given_flags: tuple[str, ...] = ()  # those that mean nothing without a Triton model


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int  # 0: a free one


@dataclass(frozen=True, slots=True)
class Listeners:
    """Where the server listens, and what applies to every request there. None: not at all."""

    http: Address | None
    grpc: Address | None = None
    metrics: Address | None = None  # a port for /metrics alone
    grpc_is_optional: bool = False  # open that port only if Triton models are served
    allows_metrics: bool = True
    http_header_pattern: str | None = None  # headers whose names match become parameters of a TensorRequest
    grpc_header_pattern: str | None = None
    drain_s: float = EXIT_TIMEOUT_S  # for the requests in flight at the first signal
    access: AccessOptions = field(default_factory=AccessOptions)
    logs_requests: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    targets: tuple[str, ...]
    engine: EngineOptions = field(default_factory=EngineOptions)
    environment: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Hub id -> folder
    adapters: dict[str, str] = field(default_factory=dict)  # name -> folder or Hub id
    allows_adapter_changes: bool = False
    code: CodeOptions = field(default_factory=CodeOptions)
    triton: TritonOptions = field(default_factory=TritonOptions)
    queue: QueueLimits = field(default_factory=QueueLimits)
    limits: RequestLimits = field(default_factory=RequestLimits)
