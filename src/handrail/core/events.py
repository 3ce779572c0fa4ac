"""What a model answers with. A unary reply is a stream of one event."""

from dataclasses import dataclass, field
from enum import Enum

from handrail.core.codec import Buffer, record
from handrail.core.requests import Parameters
from handrail.core.tensors import Tensor


@record
@dataclass(frozen=True, slots=True)
class HandlerResult:
    body: Buffer
    content_type: str


@record
@dataclass(frozen=True, slots=True)
class TensorResult:
    outputs: tuple[Tensor, ...]
    parameters: Parameters = field(default_factory=dict)


@record
@dataclass(frozen=True, slots=True)
class Accepted:
    """Opens a generation. Bad input fails before it, so a stream can still choose its HTTP status."""


@record
@dataclass(frozen=True, slots=True)
class Text:
    text: str


@record
class FinishReason(Enum):
    EOS = "eos"
    STOP_STRING = "stop_string"
    LENGTH = "length"


@record
@dataclass(frozen=True, slots=True)
class Finished:
    """Closes a generation."""

    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    stop_string: str = ""  # the one that ended it; the text leaves it out


Event = HandlerResult | TensorResult | Accepted | Text | Finished
