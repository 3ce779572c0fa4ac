"""The public names. docs/python.md is their contract."""

import os
import weakref
from collections.abc import Generator
from contextlib import closing
from typing import Any, Self

from handrail.app.background import BackgroundLoop, main_names
from handrail.app.manager import plan_manager
from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits
from handrail.protocols.python.calls import PythonCall, read_call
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
        self._loop.check_open()
        if name is None and len(self._main_names) > 1:
            names = ", ".join(self._main_names)
            raise HandrailError(f"Several models are loaded ({names}); choose one with model=NAME.")
        catalog = self._loop.catalog
        if name is None:
            name = self._main_names[0] if self._main_names else catalog.first().info.name
        return read_call(catalog, name, inputs, options, self._limits)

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
