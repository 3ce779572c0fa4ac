"""What a check reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from handrail.targets.plan import ModelPlan
from handrail.targets.triton_models import Location


class Severity(Enum):
    ERROR = "error"  # it will fail on this machine, with these flags
    WARNING = "warning"
    NOTE = "note"


class Kind(Enum):
    TARGET = "target"
    SYNTAX = "syntax"
    ENTRY_POINT = "entry-point"
    IMPORT = "import"
    UNDECLARED_NEED = "undeclared-need"
    CUDA = "cuda"
    OUTDATED_CALL = "outdated-call"
    HUB_ID = "hub-id"
    MODEL_PATH = "model-path"
    MODEL_SIZE = "model-size"
    FIXED_PATH = "fixed-path"
    SHARED_STATE = "shared-state"
    RETURNED_ERROR = "returned-error"
    CLIENT_URL = "client-url"
    ADAPTER_SWITCH = "adapter-switch"
    HELD_LOCK = "held-lock"
    HIDDEN_CODE = "hidden-code"
    ACCELERATE = "accelerate"
    TENSOR_NAME = "tensor-name"
    BATCHING = "batching"
    DECOUPLED = "decoupled"
    MISSING_MODEL = "missing-model"
    TRITON_API = "triton-api"


@dataclass(frozen=True, slots=True)
class Finding:
    kind: Kind
    severity: Severity
    file: Path
    line: int | None  # None: the file or folder as a whole
    problem: str
    remedy: str


@dataclass(frozen=True, slots=True)
class ConfigDraft:
    """A config for a Triton model that has none."""

    file: Path  # where it belongs
    text: str


@dataclass(frozen=True, slots=True)
class CheckReport:
    facts: tuple[str, ...]  # how each model will be served
    findings: tuple[Finding, ...]
    drafts: tuple[ConfigDraft, ...] = ()
    found: ModelPlan | Location | None = None  # what one TARGET holds, if that could be told

    @classmethod
    def joined(cls, reports: Sequence["CheckReport"]) -> "CheckReport":
        return cls(
            tuple(fact for report in reports for fact in report.facts),
            tuple(dict.fromkeys(finding for report in reports for finding in report.findings)),
            tuple(draft for report in reports for draft in report.drafts),
        )

    @property
    def will_fail(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)
