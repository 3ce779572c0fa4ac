"""Reads a body into what a task was asked.

Only listed options get through, each of a listed type. Among the ones that transformers takes are paths,
commands and code to download, and it drops in silence many that it does not know.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event
from handrail.core.limits import MAX_PIPELINE_CHARACTERS, MAX_PIPELINE_TEXTS
from handrail.core.runtime import Call
from handrail.worker.runtimes.pipeline.call_threads import CallThreads
from handrail.worker.runtimes.pipeline.media import MediaReader

Options = dict[str, Any]
_Result = TypeVar("_Result")

Count = Annotated[int, Meta(ge=1, le=2**20)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Word = Annotated[str, Meta(min_length=1, max_length=1024)]
Words = Annotated[list[Word], Meta(min_length=1, max_length=1024)]
# It goes to str.format, where other fields could read attributes or pad to any width.
_Template = Annotated[str, Meta(max_length=1024, pattern=r"^[^{}]*\{0?\}[^{}]*\Z")]

CLASS_OPTIONS: Options = {"top_k": Count, "function_to_apply": Literal["sigmoid", "softmax", "none"]}
ZERO_SHOT_OPTIONS: Options = {"candidate_labels": Word | Words, "hypothesis_template": _Template}

_SPELLINGS = {"candidateLabels": "candidate_labels"}
_GROUPS = ("generate_kwargs", "generate_parameters", "generation_parameters")
# What the hosted service's clients send. A request always waits for its model, and none is cached.
_SERVICE_OPTIONS = {"wait_for_model", "use_cache"}
_NULL_MATTERS = ("language", "top_k")


@dataclass(slots=True)
class Query:
    inputs: Any  # a body's, or a request's whole record
    options: Options
    media: MediaReader
    threads: CallThreads
    call: Call
    prompt_tokens: int = 0
    cut: set[int] = field(default_factory=set)  # the indices of the texts that were

    def map(self, work: Callable[[Any], _Result], items: Sequence[Any]) -> list[_Result]:
        """Unlike a loop, it lets the items share the engine's steps, and stops if the client leaves."""
        return self.threads.map(work, items)

    def count(self, tokens: int, cut: Iterable[int] = ()) -> None:
        self.prompt_tokens += tokens
        self.cut.update(cut)
        self.call.postpone_tokens()
        self.call.count_tokens(prompt=tokens)


@dataclass(frozen=True, slots=True)
class Pending:
    """An answer that waits only for the model."""

    rows: Future[list[Any]]
    finish: Callable[[list[Any]], Event]  # it may run on the engine's thread


@dataclass(frozen=True, slots=True)
class Task:
    answer: Callable[[Any, Query], Any]  # given the loaded pipeline
    options: Mapping[str, Any] = field(default_factory=dict)  # name -> type
    # If `inputs` is an object with one of these keys, that is the input and its other keys are options.
    subjects: Sequence[str] = ("inputs",)
    # What answers each kind of request other than a handler's.
    records: Mapping[type, Callable[[Any, Query], Event | Pending]] = field(default_factory=dict)


def read_query(task: Task, data: dict[str, Any]) -> tuple[Any, Options]:
    """The inputs and the options."""
    given = dict(data)
    if "inputs" not in given:
        raise HandrailError("The body must have the key 'inputs'.")
    inputs = given.pop("inputs")
    if given.pop("stream", None):
        raise HandrailError("A pipeline does not stream.", ErrorCode.UNSUPPORTED)
    if set(_as_object(given.get("options"), "options")) <= _SERVICE_OPTIONS:
        given.pop("options", None)
    _lift(given, "parameters")
    if isinstance(inputs, dict) and (subject := next((key for key in task.subjects if key in inputs), None)):
        given["inputs"] = dict(inputs)
        inputs = given["inputs"].pop(subject)
        _lift(given, "inputs")
    if "max_new_tokens" in task.options:
        for group in _GROUPS:
            _lift(given, group)
    return inputs, _read_options(task, given)


def convert(value: object, kind: Any, name: str) -> Any:
    try:
        # Not strict, as the values of a query string or a form arrive as text.
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise HandrailError(f"'{name}' is not valid: {error}.") from error


def read_texts(value: object, name: str = "inputs", most: int = MAX_PIPELINE_TEXTS) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise HandrailError(f"'{name}' must be a text, or a list of texts that is not empty.")
    if len(texts) > most:
        raise HandrailError(f"'{name}' has {len(texts)} texts; the limit is {most}.", ErrorCode.TOO_LARGE)
    if (count := sum(map(len, texts))) > MAX_PIPELINE_CHARACTERS:
        message = f"'{name}' has {count:,} characters; the limit is {MAX_PIPELINE_CHARACTERS:,}."
        raise HandrailError(message, ErrorCode.TOO_LARGE)
    try:
        "".join(texts).encode()
    except UnicodeError as error:
        raise HandrailError(f"'{name}' holds half of a surrogate pair, which is no character.") from error
    return texts


def one_or_all(inputs: object, results: Sequence[Any]) -> Any:
    """A list of inputs gets a list of results."""
    return results if isinstance(inputs, list) else results[0]


def _as_object(value: object, name: str) -> Options:
    if value is not None and not isinstance(value, dict):
        raise HandrailError(f"'{name}' must be an object.")
    return value or {}


def _lift(given: Options, group: str) -> None:
    for name, value in _as_object(given.pop(group, None), group).items():
        if given.setdefault(name, value) != value:
            raise HandrailError(f"'{name}' is given twice, with different values.")


def _read_options(task: Task, given: Options) -> Options:
    options = {}
    for spelling, value in given.items():
        name = _SPELLINGS.get(spelling, spelling)
        if name in task.options and value is not None:
            options[name] = convert(value, task.options[name], spelling)
        elif name in task.options and name in _NULL_MATTERS:
            options[name] = None
        elif value is not None:
            known = ", ".join(task.options) or "none"
            message = f"This task has no parameter '{spelling[:100]}'. It takes: {known}."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
    if "candidate_labels" in task.options:
        options["candidate_labels"] = _read_labels(options.get("candidate_labels", []))
    return options


def _read_labels(labels: str | list[str]) -> list[str]:
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",") if label.strip()]
    if not labels:
        raise HandrailError("This task needs the parameter 'candidate_labels'.")
    return labels
