"""What the user chose, as the records that the rest of the server reads. A field holds its own default."""

import secrets
from dataclasses import dataclass, field
from enum import Enum, auto

from handrail.core.limits import QueueLimits, RequestLimits
from handrail.core.specs import DEFAULT_MAX_BATCH_SIZE, EngineOptions, LogOptions

ANY_ORIGIN = "*"
EXIT_TIMEOUT_S = 30
HTTP_PORT = 8000
LOCAL = "local"  # in place of an address: a cluster that is started on this machine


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
class ResidencyOptions:
    """When a model is in memory."""

    is_lazy: bool = False
    idle_unload_s: float = 0.0  # 0: never


@dataclass(frozen=True, slots=True)
class Scaling:
    """How many replicas of a model a cluster runs, and what each reserves."""

    least: int = 1
    most: int = 1
    cpus: float = 1.0
    gpus: float = 0.0

    @property
    def first(self) -> int:
        """A model that may scale to zero still starts once, so that a fault in it stops the start."""
        return max(self.least, 1)


class ControlMode(Enum):
    NONE = "none"  # every model loads at the start, and nothing changes afterwards
    POLL = "poll"  # the served models follow the files
    EXPLICIT = "explicit"  # clients load and unload them


@dataclass(frozen=True, slots=True)
class ControlOptions:
    mode: ControlMode = ControlMode.NONE
    startup_models: tuple[str, ...] = ()  # in explicit mode; "*" stands for all
    poll_s: float = 15.0  # 0: never
    exits_on_error: bool = True
    has_strict_readiness: bool = True
    completes_config: bool = True
    default_max_batch_size: int = DEFAULT_MAX_BATCH_SIZE


@dataclass(frozen=True, slots=True)
class TritonOptions:
    repositories: tuple[str, ...] = ()
    control: ControlOptions = field(default_factory=ControlOptions)
    log: LogOptions = field(default_factory=LogOptions)
    finalize_s: float = EXIT_TIMEOUT_S


@dataclass(frozen=True, slots=True)
class TlsFiles:
    certificate: str  # PEM, with its chain
    key: str


@dataclass(frozen=True, slots=True)
class ApiKey:
    """One of `[[keys]]`. Its secret is given, or is in a variable, or in a file."""

    name: str
    secret: str = field(default="", repr=False)
    variable: str = ""
    file: str = ""
    is_admin: bool = False
    models: tuple[str, ...] | None = None  # None: all


@dataclass(frozen=True, slots=True)
class AccessOptions:
    """Origins and hosts are in lower case, as browsers send them."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)  # unnamed, and with every right
    tls: TlsFiles | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # public names under which a browser may call a keyless server
    named_keys: tuple[ApiKey, ...] = ()
    # Turns a key into its scope, in the same way on every port and ingress replica.
    scope_secret: bytes = field(default_factory=secrets.token_bytes, repr=False, compare=False)

    @property
    def key_count(self) -> int:
        """With none, none is asked for."""
        return len(self.api_keys) + len(self.named_keys)


@dataclass(frozen=True, slots=True)
class ListenAddress:
    host: str
    port: int  # 0: a free one


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """Where the server listens, and what applies to every request there. None: not at all."""

    http: ListenAddress | None = None
    grpc: ListenAddress | None = None
    metrics: ListenAddress | None = None  # a port for /metrics alone
    grpc_is_optional: bool = False  # open that port only if Triton models are served
    allows_metrics: bool = True
    allows_shared_memory: bool = False
    http_header_pattern: str | None = None  # headers whose names match become parameters of a TensorRequest
    grpc_header_pattern: str | None = None
    drain_s: float = EXIT_TIMEOUT_S  # for the requests in flight at the first signal
    access: AccessOptions = field(default_factory=AccessOptions)
    logs_requests: bool = False
    allows_model_changes: bool = False


class ModelGroup(Enum):
    """The models for which a setting means something."""

    CHECKPOINTS = auto()
    WEIGHT_HOLDERS = auto()  # those, and accelerated code
    GENERATORS = auto()  # the checkpoints that generate
    ENGINE_USERS = auto()  # those, and accelerated code
    HANDLERS = auto()  # with pipelines
    NOT_TRITON = auto()
    TRITON = auto()
    CODE = auto()  # handlers and Triton models
    ACCELERATED = auto()


@dataclass(frozen=True, slots=True)
class ModelRequirement:
    """A setting that was given, and that is refused unless it reaches a model of its group."""

    label: str  # as the user wrote it, and where
    group: ModelGroup


@dataclass(frozen=True, slots=True)
class ModelSettings:
    engine: EngineOptions = field(default_factory=EngineOptions)
    environment: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # Hub id -> folder
    allows_adapter_changes: bool = False
    code: CodeOptions = field(default_factory=CodeOptions)
    queue: QueueLimits = field(default_factory=QueueLimits)
    limits: RequestLimits = field(default_factory=RequestLimits)
    residency: ResidencyOptions = field(default_factory=ResidencyOptions)
    scaling: Scaling = field(default_factory=Scaling)  # on a cluster


@dataclass(frozen=True, slots=True)
class TargetSettings:
    text: str  # [NAME=]TARGET
    settings: ModelSettings = field(default_factory=ModelSettings)
    adapters: dict[str, str] = field(default_factory=dict)  # name -> folder or Hub id
    requirements: tuple[ModelRequirement, ...] = ()  # of the settings that were given for it alone
    origin: str | None = None  # its place in a settings file, for messages


@dataclass(frozen=True, slots=True)
class Settings:
    targets: tuple[TargetSettings, ...] = ()
    model: ModelSettings = field(default_factory=ModelSettings)  # for the models that no target names
    adapters: dict[str, str] = field(default_factory=dict)  # each goes to the checkpoint that is its base
    server: ServerOptions = field(default_factory=ServerOptions)
    triton: TritonOptions = field(default_factory=TritonOptions)
    requirements: tuple[ModelRequirement, ...] = ()
    memory_budget_bytes: int | None = None  # for all the models together
    ray: str | None = None  # the address of a cluster, or "local"

    @property
    def limits(self) -> RequestLimits:
        """Those on a body are the same for every model."""
        return self.model.limits
