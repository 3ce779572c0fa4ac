"""What a model answers with. A unary reply is a stream of one event."""

from dataclasses import dataclass, field
from enum import Enum

from handrail.core.errors import ErrorCode
from handrail.core.records import Buffer, record
from handrail.core.requests import Parameters, ToolCall
from handrail.core.tensors import Tensor


@record
@dataclass(slots=True)
class HandlerResult:
    body: Buffer
    content_type: str
    holds_error: bool = False  # the handler returned an error as an ordinary value
    truncated: int = 0  # how many of a pipeline's texts were cut


@record
@dataclass(frozen=True, slots=True)
class HandlerItem:
    """One of the values that a handler yields in place of a result."""

    body: Buffer  # JSON, on one line
    holds_error: bool = False


@record
@dataclass(slots=True)
class TensorResult:
    """A stream that ends without one that `is_last` was closed by the final flag alone."""

    outputs: tuple[Tensor, ...]
    parameters: Parameters = field(default_factory=dict)
    is_last: bool = True


@record
@dataclass(frozen=True, slots=True)
class TensorFault:
    """An error among a decoupled model's responses. Unlike a raised one, it does not end the stream."""

    message: str
    code: ErrorCode


@record
@dataclass(frozen=True, slots=True)
class Readiness:
    is_ready: bool


@record
@dataclass(frozen=True, slots=True)
class Reading:
    """The present value of a metric."""

    value: float


@record
@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: Buffer  # [texts, dimensions] little-endian float32
    dimensions: int
    prompt_tokens: int  # those read, after any cut
    truncated: int = 0  # how many texts were cut


@record
@dataclass(frozen=True, slots=True)
class Scores:
    values: Buffer  # [inputs, labels] little-endian float32, in the request's order
    labels: tuple[str, ...]
    prompt_tokens: int
    truncated: int = 0


@record
@dataclass(frozen=True, slots=True)
class TimedText:
    """A segment of speech, or a word. Only a segment of a model that generates has the last four."""

    text: str
    start_s: float
    end_s: float
    token_ids: tuple[int, ...] = ()
    mean_logprob: float | None = None
    no_speech_probability: float | None = None
    temperature: float = 0.0  # above the request's if the text had to be sampled again


@record
@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    duration_s: float
    language: str = ""  # of the speech, by its English name in lower case, if the model tells it
    segments: tuple[TimedText, ...] = ()
    words: tuple[TimedText, ...] = ()
    truncated: int = 0  # 1 if the prompt was cut


@record
@dataclass(frozen=True, slots=True)
class Accepted:
    """Opens a generation. Bad input fails before it, so a stream can still choose its HTTP status."""

    prompt_tokens: int = field(default=0, compare=False)


@record
@dataclass(frozen=True, slots=True)
class Text:
    text: str


@record
@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@record
@dataclass(frozen=True, slots=True)
class MoreArguments:
    """Continues the last ToolCall. A call that was cut short, or is malformed, never becomes valid JSON."""

    text: str


@record
@dataclass(frozen=True, slots=True)
class Token:
    """Comes before any Text that it completes. Its log-probability is the model's own, before any option."""

    id: int
    text: str  # of a generated token: what it adds to the reply, so "" until a character is whole
    utf8: Buffer  # its own bytes, which may be part of a character
    logprob: float | None  # finite; None only for the first token of a prompt
    special: bool = False  # then `text` is its spelling, and no part of the reply
    alternatives: tuple["Token", ...] = ()  # the likeliest first


@record
@dataclass(frozen=True, slots=True)
class PromptScores:
    """Comes before the first Token."""

    tokens: tuple[Token, ...]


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
    cached_tokens: int = 0  # of the prompt
    seed: int | None = None  # the one used, if the reply was sampled
    reasoning_tokens: int = 0  # of those generated


@record
@dataclass(frozen=True, slots=True)
class Tokenized:
    text: str  # after the chat template
    ids: tuple[int, ...]
    starts: tuple[int, ...]  # of each token in `text`, in characters
    stops: tuple[int, ...]


@record
@dataclass(frozen=True, slots=True)
class Done:
    """A change has been made."""


GenerationEvent = Accepted | PromptScores | Token | Reasoning | Text | ToolCall | MoreArguments | Finished
TensorEvent = TensorResult | TensorFault
Event = (
    HandlerResult
    | HandlerItem
    | TensorEvent
    | Embeddings
    | Scores
    | Transcript
    | GenerationEvent
    | Tokenized
    | Done
    | Readiness
    | Reading
)


@record
@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    code: ErrorCode
    traceback: str = ""  # of a load; the front logs it, once for all the copies that fail alike
    exception_type: str = ""


@record
@dataclass(slots=True)
class Reply:
    call_id: int
    content: Event | Failure | None
    final: bool
