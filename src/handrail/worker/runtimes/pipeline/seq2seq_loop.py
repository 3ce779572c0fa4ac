"""Runs the `generate` of every open call on one thread, in turn with the engine's steps.

Each is a greenlet that pauses where it needs the model. So a step has a token of every call, and one team of
OpenMP threads does all the work.
"""

import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.owner import Owner
from handrail.core.runtime import Call
from handrail.engine.engine import CACHE_BYTES
from handrail.engine.ops.interface import Ops
from handrail.engine.pausing import Pausable, pause
from handrail.engine.seq2seq import Seq2SeqEngine
from handrail.patches.accelerate.native_resources import release_openmp_threads
from handrail.worker.runtimes.generate.loaded_weights import unmap_weights
from handrail.worker.runtimes.generate.turns import FairSlots
from handrail.worker.runtimes.pipeline.call_threads import CallThreads

_Result = TypeVar("_Result")

_MOST_SEARCHES = 16
_SEARCHES_PER_CALL = 4  # so a long clip leaves room for others
SOURCE_ROWS = 1500  # Whisper's window, and more than most texts


class Seq2SeqLoop:
    """It takes the place of the model's `generate`, and the model loses its own matrices."""

    def __init__(self, model: Any, ops: Ops, threads: CallThreads) -> None:
        self._engine = Seq2SeqEngine(model, ops)
        self._model, self._threads = model, threads
        fitting = CACHE_BYTES // self._engine.network.count_source_bytes(SOURCE_ROWS)
        count = min(max(fitting, 2), _MOST_SEARCHES)
        self._slots, self._share = FairSlots(count, spare=1), min(count // 2, _SEARCHES_PER_CALL)
        self._shares = WeakKeyDictionary[Call, threading.Semaphore]()
        self._inbox = queue.SimpleQueue[Callable[[], bool] | None]()
        self._is_stopping = False
        self._torch_threads = torch.get_num_threads()

    def start(self) -> None:
        for module in self._model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_parameter("weight", None)
        self._model.generate = self
        unmap_weights(self._model)
        release_openmp_threads()
        # The kernels keep their threads. What is left to torch is too small to be worth waking one.
        torch.set_num_threads(1)
        threading.Thread(target=self._loop, name="engine", daemon=True).start()

    def stop(self) -> None:
        self._is_stopping = True
        self._inbox.put(None)
        torch.set_num_threads(self._torch_threads)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(lambda model: model.generate(*args, **kwargs))

    def run(self, work: Callable[[Any], _Result]) -> _Result:
        """From a call's thread. `work` is given a stand-in for the model, and must not use the tokenizer."""
        call, ended = self._threads.call, threading.Event()
        results, errors = list[_Result](), list[Exception]()
        assert call
        owner = Owner(call.scope, call)
        share = self._shares.setdefault(call, threading.Semaphore(self._share))

        def wait(future: Future[Any]) -> None:
            while not future.done():
                self._check_wanted(call)
                pause()

        def search() -> bool:
            try:
                results.append(work(self._engine.stand_in_for(self._model, owner, wait)))
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold keys and values
                errors.append(error)
            ended.set()
            return True

        with self._threads.unlocked(), share, self._slots.hold(owner, lambda: call.cancelled):
            self._check_wanted(call)
            self._inbox.put(search)
            ended.wait()
        if errors:
            raise errors.pop()  # held by a frame, it would keep the caller's audio until a full collection
        return results[0]

    def _check_wanted(self, call: Call) -> None:
        if call.cancelled or call.ended:
            raise cancelled_error()
        if self._is_stopping:
            raise HandrailError("The model is shutting down.", ErrorCode.UNAVAILABLE)

    @torch.no_grad()  # greenlets share this setting, so each must leave it as the others need it
    def _loop(self) -> None:
        searches: list[Pausable[bool]] = []
        while searches or not (self._is_stopping and self._inbox.empty()):
            if not (searches and self._inbox.empty()) and (search := self._inbox.get()):
                searches.append(Pausable(search))
                search = None  # with its inputs
            searches = [one for one in searches if not one.advance(lambda: True)]
            if self._inbox.empty():
                self._engine.step()


def with_model(model: Any, work: Callable[[Any], _Result]) -> _Result:
    """On the engine if the model is there. A window is then encoded once for all of `work`."""
    if isinstance(model.generate, Seq2SeqLoop):
        return model.generate.run(work)
    with torch.no_grad():
        return work(model)
