"""What a model can be asked, in no protocol's spelling. Each kind of model takes one kind of request."""

from dataclasses import dataclass, field
from enum import Enum

from handrail.core.records import Buffer, record
from handrail.core.tensors import Tensor

Parameters = dict[str, str | int | float | bool]


@record
@dataclass(slots=True)
class HandlerRequest:
    """An HTTP body as it came. The worker parses it, because the objects belong to the user's environment."""

    body: Buffer
    content_type: str = ""
    accept: str = ""
    query: dict[str, str] = field(default_factory=dict)


@record
@dataclass(slots=True)
class TensorRequest:
    inputs: tuple[Tensor, ...]
    output_names: tuple[str, ...] = ()  # empty: all of them
    request_id: str = ""
    parameters: Parameters = field(default_factory=dict)
    takes_stream: bool = False  # its caller can take any number of responses, as a decoupled model needs


@record
@dataclass(frozen=True, slots=True)
class Truncation:
    """Leave to cut a text that is too long. A request without it is refused as TOO_LONG instead."""

    from_left: bool = False  # drop the start rather than the end
    max_tokens: int | None = None  # special ones included; None, or more than it reads: the model's limit


@record
@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    """Answered by Embeddings."""

    texts: tuple[str, ...]
    dimensions: int | None = None  # None: all that the model has
    truncation: Truncation | None = None
    prompt_name: str | None = None  # None: the model's default prompt, if it has one
    normalize: bool | None = None  # None: as the model does


@record
@dataclass(frozen=True, slots=True)
class RankRequest:
    """Answered by Scores, with one for each text. A model that gives a pair several refuses it."""

    query: str
    texts: tuple[str, ...]
    truncation: Truncation | None = None  # of each pair, from its longer text
    raw_scores: bool = False  # logits; otherwise their sigmoid, whatever activation the model names
    max_text_tokens: int | None = None  # each text is first cut to so many of its own first tokens


@record
@dataclass(frozen=True, slots=True)
class ClassifyRequest:
    """Answered by Scores, with one for each label of each input."""

    inputs: tuple[tuple[str, ...], ...]  # each is one text or a pair
    truncation: Truncation | None = None
    raw_scores: bool = False  # logits; otherwise their softmax, or sigmoid if labels are independent or one


@record
@dataclass(frozen=True, slots=True)
class TranscriptionRequest:
    """Answered by a Transcript. What the model cannot do is refused."""

    audio: Buffer  # the file, still encoded
    language: str | None = None  # of the speech, such as "en"; None: the generation config's, or detected
    translate: bool = False  # into English
    prompt: str = ""  # text that the speech follows
    temperature: float = 0.0  # 0 is greedy
    times_segments: bool = False
    times_words: bool = False
    stream: bool = False  # Text may come first, in pieces that begin the Transcript's text


@record
class Modality(Enum):
    IMAGE = "image"
    VIDEO = "video"


@record
@dataclass(frozen=True, slots=True)
class Media:
    modality: Modality
    data: Buffer  # the file, still encoded; empty while it has yet to be fetched from `url`
    url: str = ""
    one_tile: bool = False  # of an image: the whole of it at the model's lowest resolution
    fps: float | None = None  # of a video; None leaves these two to the model's processor
    max_frames: int | None = None


@record
@dataclass(frozen=True, slots=True)
class ToolCall:
    """Part of an earlier message, and also the event that opens a call with the start of its arguments."""

    id: str
    name: str
    arguments_json: str


@record
@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | Media, ...]
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


@record
@dataclass(frozen=True, slots=True)
class MarkedText:
    """Text to continue, with no template, which holds the model's own placeholder for each picture."""

    text: str
    media: tuple[Media, ...]


@record
@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: tuple[int, ...]


@record
@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose each token. None leaves the choice to the checkpoint's generation config."""

    do_sample: bool | None = None
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is no limit
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None  # these two count generated tokens only, as OpenAI's do
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None


@record
class GrammarKind(Enum):
    JSON_SCHEMA = "json_schema"
    REGEX = "regex"


@record
@dataclass(frozen=True, slots=True)
class Grammar:
    kind: GrammarKind
    source: str


@record
class ToolChoice(Enum):
    NONE = "none"
    AUTO = "auto"
    REQUIRED = "required"


@record
@dataclass(frozen=True, slots=True)
class Tools:
    definitions_json: str  # a list in OpenAI's shape, which is also the one that chat templates take
    choice: ToolChoice = ToolChoice.AUTO
    only: str = ""  # with REQUIRED: the function that must be called
    parallel: bool = True


@record
@dataclass(frozen=True, slots=True)
class RequestGroup:
    """The generations that one client's request makes of one prompt."""

    id: str
    size: int


@record
class ChatEnding(Enum):
    """What the template puts after a chat's last message."""

    NEW_TURN = "new_turn"  # the message is closed, and the assistant's turn is opened
    OPEN = "open"  # nothing, so the reply continues the message
    CLOSED = "closed"  # the message is closed, and no turn is opened


@record
@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: str | MarkedText | TokenIds | tuple[Message, ...]  # something to continue, or a chat to answer
    sampling: Sampling = Sampling()
    max_new_tokens: int | None = None  # None: until the context is full
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    echo_prompt: bool = False
    adapter: str | None = None  # None: the model as it was given
    truncate: int | None = None  # keep only so many of a text's last tokens
    cache_salt: str = ""  # only requests with the same salt share cached work
    group: RequestGroup | None = None
    share: str = ""  # the generations of one client's request have the same, and count as one in a queue
    grammar: Grammar | None = None
    tools: Tools | None = None
    template_arguments_json: str = "{}"  # variables for the chat template, such as enable_thinking
    chat_ending: ChatEnding | None = None  # None: see `ending_of`
    reasoning_effort: str | None = None  # "none", or a level such as "low"
    reasoning_budget: int | None = None  # tokens, after which the thinking is closed for the model
    prefers_reasoning: bool | None = None  # for a template that has a switch; an effort of "none" insists
    separate_reasoning: bool = False  # send a model's thinking as Reasoning rather than as Text
    top_tokens: int | None = None  # if set, send a Token for each one generated, with so many alternatives
    score_prompt: bool = False  # send PromptScores, with `top_tokens` alternatives


@record
@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    """Answered by Tokenized. The prompt has no media."""

    generation: GenerationRequest


@record
@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Answered by Done, as is UnloadAdapter."""

    name: str
    source: str  # a folder or a Hub id; a worker is only ever given a folder
    may_replace: bool = False


@record
@dataclass(frozen=True, slots=True)
class UnloadAdapter:
    name: str


Request = (
    HandlerRequest
    | EmbeddingRequest
    | RankRequest
    | ClassifyRequest
    | TranscriptionRequest
    | TensorRequest
    | GenerationRequest
    | TokenizeRequest
    | LoadAdapter
    | UnloadAdapter
)
