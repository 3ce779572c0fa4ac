"""The threads around the engine.

OpenMP keeps a team of threads for every thread that has computed, and once there are more of those than
cores it puts them to sleep between kernels, which slows decoding severalfold. So one thread both loads
and steps the engine, and each request is prepared on a thread that ends with its team.
"""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest
from handrail.core.runtime import Call
from handrail.core.specs import EngineSpec
from handrail.engine.engine import Engine
from handrail.engine.models import build_network
from handrail.engine.ops import choose_ops
from handrail.media.decoders import Decoders
from handrail.runtimes.generate.checkpoint import StoredTensors, read_config
from handrail.runtimes.generate.prompts import PromptBuilder
from handrail.runtimes.generate.replies import Replies
from handrail.runtimes.generate.stepper import Job, Stepper, fail_unexpectedly
from handrail.runtimes.generate.tokens import media_of

# Pixels are far larger than the files they come from, so only so many requests hold them at once.
_REQUESTS_WITH_PIXELS = 4


class Generator:
    """Build it on the thread that will call `run`."""

    def __init__(self, spec: EngineSpec) -> None:
        folder = Path(spec.folder)
        config = read_config(folder)
        ops = choose_ops(spec.options.weights)
        self._engine = Engine(build_network(config, StoredTensors(folder), ops), ops)
        self._decoders = Decoders()
        self._prompts = PromptBuilder(folder, self._engine, self._decoders)
        self._replies = Replies(folder, config, self._prompts.text.tokenizer, self._engine.context_tokens)
        self._stepper = Stepper(self._engine)
        self._pixel_slots = threading.BoundedSemaphore(_REQUESTS_WITH_PIXELS)
        self._stopped = threading.Event()
        self.details = {
            "weights": ops.weights.value,
            "ops": ops.description,
            "context": f"{self._engine.context_tokens} tokens",
        }

    def run(self) -> None:
        try:
            if self._engine.network.encoder is not None:
                self._decoders.start()
            self._stepper.run()
        finally:
            self._decoders.close()
            self._stopped.set()

    def execute(self, calls: Sequence[Call]) -> None:
        for call in calls:
            threading.Thread(target=self._submit, args=(call,), name="prepare", daemon=True).start()

    def close(self) -> None:
        self._stepper.stop()
        self._stopped.wait()

    def _submit(self, call: Call) -> None:
        request = call.request
        assert isinstance(request, GenerationRequest)
        with ExitStack() as held:
            if media_of(request):
                held.enter_context(self._pixel_slots)
            try:
                self._stepper.submit(self._prepare(call, request), held.pop_all().close)
            except HandrailError as error:
                call.fail(error)
            except Exception:
                fail_unexpectedly(call)

    def _prepare(self, call: Call, request: GenerationRequest) -> Job:
        prompt = self._prompts.build(request, lambda: call.cancelled)
        return Job(prompt, self._replies.open(call, request, prompt.tokens))


def load_generator(spec: EngineSpec) -> Generator:
    loaded: Future[Generator] = Future()
    threading.Thread(target=_load_and_run, args=(spec, loaded), name="engine", daemon=True).start()
    return loaded.result()


def _load_and_run(spec: EngineSpec, loaded: Future[Generator]) -> None:
    try:
        generator = Generator(spec)
    except Exception as error:
        loaded.set_exception(error)
        return
    loaded.set_result(generator)
    try:
        generator.run()
    except Exception:
        # With no engine thread every request would hang. A dead worker is noticed, and restarted.
        logging.getLogger("handrail").exception("The engine stopped.")
        os._exit(1)
