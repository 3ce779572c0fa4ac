"""The public names. docs/reference/python.md is their contract."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, Self

from handrail.app.background import BackgroundLoop, main_names
from handrail.app.batch.inputs import BatchInputs
from handrail.app.batch.requests import BatchRequests, BatchWork
from handrail.app.batch.window import OPEN_BODIES, OPEN_FILES, answer_all
from handrail.app.manager import plan_manager
from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits
from handrail.protocols.python.calls import PythonCall, find_info, read_call
from handrail.settings.keywords import read_keywords

__all__ = ["Error", "Model", "load"]

Error = HandrailError


class Model:
    """What `load` returns. Any number of threads may use it at once.

    Its workers end when it is closed or collected, and when Python exits.
    """

    def __init__(self, loop: BackgroundLoop, limits: RequestLimits) -> None:
        self._loop = loop
        self._limits = limits
        self._main_names = main_names(loop.catalog)
        # The loop has a hook of its own for the exit, which also waits for the workers.
        weakref.finalize(self, loop.ask_to_stop).atexit = False

    def __call__(self, inputs: Any, /, *, model: str | None = None, **options: Any) -> Any:
        """Send one request, and return the whole answer. `model` chooses among several.

        - A checkpoint that generates takes a prompt or a list of messages, and returns text. Options:
          `images`, `videos`, `adapter`, `chat`, `max_new_tokens`, and OpenAI's, such as `temperature`.
        - A handler or pipeline takes a dict, bytes, a Path, a PIL image or the value of "inputs", and returns
          a JSON value or bytes. Option: `content_type`.
        - A Triton model takes and returns NumPy arrays by name. Options: `outputs`, `parameters`, `version`.

        A handler that yields, and a decoupled model, return a list.
        """
        call = self._read(inputs, model, options)
        with closing(self._loop.submit(call.model, call.request)) as events:
            return call.whole(list(events))

    def stream(
        self, inputs: Any, /, *, model: str | None = None, **options: Any
    ) -> Generator[Any, None, None]:
        """As a call, but yield each piece of the answer as it comes. Leaving early cancels the work."""
        return self._pieces(self._read(inputs, model, options))

    def batch(
        self,
        inputs: str | os.PathLike[str] | Iterable[Any],
        /,
        *,
        model: str | None = None,
        concurrency: int | None = None,
        **options: Any,
    ) -> Generator[dict[str, Any], None, None]:
        """Answer many inputs at once. As each ends, yield a dict of "source", and "answer" or "error".

        - A folder, a pattern or a `.jsonl` file is read as by `handrail run --input`. Files go with `prompt`.
        - Any other iterable has the inputs of calls, which share `options`. A source is then an index.

        Only `concurrency` inputs are read ahead. Leaving early cancels the work.
        """
        if not (concurrency is None or (type(concurrency) is int and concurrency > 0)):
            raise HandrailError("concurrency is a whole number of at least 1.")
        if isinstance(inputs, bytes | Mapping) or not isinstance(inputs, os.PathLike | Iterable):
            raise HandrailError(f"A batch is a path or an iterable of inputs, not {type(inputs).__name__}.")
        info = find_info(self._loop.catalog, self._choose(model))
        options = {option: value for option, value in options.items() if value is not None}
        requests = BatchRequests(self._loop.manager, info, self._limits, options, max_file_bytes=None)
        if isinstance(inputs, str | os.PathLike):
            return self._answer_path(os.fspath(inputs), requests, concurrency)
        return self._answer_calls(inputs, requests, concurrency)

    def close(self) -> None:
        """Cancel open calls, end the workers, and return when they have gone. Closing again does nothing."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<handrail.Model {self._loop.describe()}>"

    def _read(self, inputs: object, name: str | None, options: dict[str, Any]) -> PythonCall:
        return read_call(self._loop.catalog, self._choose(name), inputs, options, self._limits)

    def _choose(self, name: str | None) -> str:
        self._loop.check_open()
        if name is None and len(self._main_names) > 1:
            names = ", ".join(self._main_names)
            raise HandrailError(f"Several models are loaded ({names}); choose one with model=NAME.")
        if name is None:
            return self._main_names[0] if self._main_names else self._loop.catalog.first().info.name
        return name

    def _answer_path(
        self, path: str, requests: BatchRequests, concurrency: int | None
    ) -> Generator[dict[str, Any], None, None]:
        with closing(BatchInputs(path, self._limits.max_body_bytes)) as inputs:
            requests.check(are_lines=inputs.are_lines)
            most_open = concurrency or (OPEN_BODIES if inputs.are_lines else OPEN_FILES)
            with closing(
                answer_all(self._loop, requests.model, inputs, requests.for_input, most_open)
            ) as ends:
                yield from ({"source": given.source, **outcome} for given, outcome in ends)

    def _answer_calls(
        self, inputs: Iterable[Any], requests: BatchRequests, concurrency: int | None
    ) -> Generator[dict[str, Any], None, None]:
        def prepare(numbered: tuple[int, object]) -> BatchWork:
            return requests.for_call(self._read(numbered[1], requests.model.name, requests.options))

        most_open = concurrency or OPEN_BODIES
        with closing(answer_all(self._loop, requests.model, enumerate(inputs), prepare, most_open)) as ends:
            yield from ({"source": index, **outcome} for (index, _), outcome in ends)

    def _pieces(self, call: PythonCall) -> Generator[Any, None, None]:
        """A method, so that a stream keeps its model from being collected."""
        with closing(self._loop.submit(call.model, call.request)) as events:
            yield from call.pieces(events)


def load(target: str | os.PathLike[str], /, **settings: Any) -> Model:
    """Load what `handrail serve TARGET` would, with no port, and return when it can answer.

    `settings` are that command's flags, with underscores: `weights="int4"`, `lora={"sql": "./adapter"}`.
    """
    chosen = read_keywords(target, settings)
    manager = plan_manager(chosen, print_to_stderr=True)
    if not list(manager.catalog):  # a server may start so, as its clients can load models later
        raise HandrailError("There is no model to load; under explicit control, name some in load_model.")
    loop = BackgroundLoop(manager)
    loop.start()
    return Model(loop, chosen.limits)
