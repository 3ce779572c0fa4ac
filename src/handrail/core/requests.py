"""What a model can be asked, in no protocol's spelling. Each kind of model takes one kind of request."""

from dataclasses import dataclass, field
from enum import Enum

from handrail.core.codec import Buffer, record
from handrail.core.tensors import Tensor

Parameters = dict[str, str | int | float | bool]


@record
@dataclass(frozen=True, slots=True)
class HandlerRequest:
    """An HTTP body as it came. The worker parses it, because the objects belong to the user's environment."""

    body: Buffer
    content_type: str = ""
    accept: str = ""
    query: dict[str, str] = field(default_factory=dict)


@record
@dataclass(frozen=True, slots=True)
class TensorRequest:
    inputs: tuple[Tensor, ...]
    output_names: tuple[str, ...] = ()  # empty: all of them
    request_id: str = ""
    parameters: Parameters = field(default_factory=dict)


@record
class Modality(Enum):
    IMAGE = "image"
    VIDEO = "video"


@record
@dataclass(frozen=True, slots=True)
class Media:
    modality: Modality
    data: Buffer  # the file, still encoded


@record
@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | Media, ...]


@record
@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose each token. None leaves the choice to the checkpoint's generation config."""

    do_sample: bool | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is no limit
    top_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None


@record
@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: str | tuple[Message, ...]  # text to continue, or a chat to answer
    sampling: Sampling = Sampling()
    max_new_tokens: int | None = None  # None: until the context is full
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    echo_prompt: bool = False


Request = HandlerRequest | TensorRequest | GenerationRequest
