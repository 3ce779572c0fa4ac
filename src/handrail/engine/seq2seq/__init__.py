"""Encoder-decoders on the CPU kernels, under transformers' own `generate`.

transformers keeps the search: beams, sampling, logits processors, Whisper's languages and windows. The engine
computes what that asks of the model, and puts the questions of all open calls into one step.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from threading import Lock
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from handrail.core.owner import Owner, OwnerQueue
from handrail.engine.ops.interface import Ops
from handrail.engine.seq2seq.families import ARCHITECTURES as ARCHITECTURES
from handrail.engine.seq2seq.network import DecoderInput, EncodedSource, Seq2SeqNetwork
from handrail.engine.seq2seq.stand_in import Seq2SeqStandIn as Seq2SeqStandIn
from handrail.engine.seq2seq.stand_in import make_stand_in

_ENCODER_ROWS = 1024  # shorter sources share a pass, up to so many rows
# While both have work, the encoder gets so many times the decoder's time. More would make decoding batches
# fuller, and a short call slower beside a long one.
_ENCODER_SHARE = 6
_POLL_S = 0.001

Wait = Callable[[Future[Any]], None]  # returns once the future is done
_Encoding = tuple[Owner, Tensor, Future[EncodedSource]]


class Seq2SeqEngine:
    """Any thread may ask it for work. One at a time may `step`."""

    def __init__(self, model: Any, ops: Ops) -> None:
        """It copies the matrices. Raises an error with the code UNSUPPORTED for a model that it lacks."""
        self.network = Seq2SeqNetwork(model, ops)
        self._arrivals: deque[_Encoding] = deque()
        self._sources = OwnerQueue[_Encoding]()
        self._inputs: deque[tuple[DecoderInput, Future[Any]]] = deque()
        self._pass: Generator[None, None, None] | None = None  # of the encoder, between two of its layers
        self._encoder_due_s = 0.0
        self._stepping = Lock()

    def stand_in(self, model: Any, waiting: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Any:
        """For one call of `generate`, whose thread steps the engine inside `waiting`."""
        return self.stand_in_for(model, Owner(request=object()), partial(self._step_until, waiting))

    def stand_in_for(self, model: Any, owner: Owner, wait: Wait) -> Any:
        """The same, where `wait` sees to the steps."""

        def encode(sources: list[Tensor]) -> list[EncodedSource]:
            jobs: list[_Encoding] = [(owner, rows, Future()) for rows in sources]
            self._arrivals.extend(jobs)
            return _collect([future for *_, future in jobs], wait)

        def decode(rows: DecoderInput) -> Any:
            self._inputs.append((rows, future := Future[Any]()))
            return _collect([future], wait)[0]

        return make_stand_in(model, self.network, encode, decode)

    @torch.no_grad()
    def step(self) -> None:
        """One layer of the encoder, or a token for every call that waits for one. Errors go to the calls."""
        while self._arrivals:
            job = self._arrivals.popleft()
            self._sources.add(job[0], job)
        started_s = monotonic()
        if self._pass is None and self._sources.first():
            self._pass = self._encode()
        if self._pass and (self._encoder_due_s >= 0 or not self._inputs):
            if next(self._pass, True):
                self._pass = None
            self._encoder_due_s -= monotonic() - started_s if self._inputs else 0
        elif self._inputs:
            self._decode()
            self._encoder_due_s += _ENCODER_SHARE * (monotonic() - started_s) if self._pass else 0

    def _step_until(self, waiting: Callable[[], AbstractContextManager[Any]], future: Future[Any]) -> None:
        with waiting():
            while not future.done():
                if not self._stepping.acquire(blocking=False):
                    futures.wait([future], _POLL_S)
                    continue
                try:
                    self.step()
                finally:
                    self._stepping.release()

    def _encode(self) -> Generator[None, None, None]:
        sources: dict[Future[EncodedSource], Tensor] = {}
        while jobs := self._sources.first():
            owner, rows, future = jobs[0]
            if sources and len(rows) + sum(map(len, sources.values())) > _ENCODER_ROWS:
                break
            self._sources.remove(owner, jobs[0])
            self._sources.rotate(owner)
            if not future.cancelled():
                sources[future] = rows
        if sources:
            with _answering(list(sources)) as results:
                for _ in self.network.encode(list(sources.values()), results):
                    yield
                    if all(future.cancelled() for future in sources):
                        return

    def _decode(self) -> None:
        jobs = [self._inputs.popleft() for _ in range(len(self._inputs))]
        with _answering([future for _, future in jobs]) as results:
            results += self.network.decode([rows for rows, _ in jobs])


@contextmanager
def _answering(waiting: list[Future[Any]]) -> Iterator[list[Any]]:
    """The block fills the list with a result for each, unless all have been cancelled."""
    results: list[Any] = []
    try:
        yield results
    except BaseException as error:
        for future in waiting:
            with suppress(futures.InvalidStateError):
                future.set_exception(RuntimeError(f"The engine failed: {error!r}"))
        if not isinstance(error, Exception):  # a signal's, which is for the thread that stepped
            raise
    else:
        for future, result in zip(waiting, results, strict=False):
            with suppress(futures.InvalidStateError):
                future.set_result(result)


def _collect(waiting: list[Future[Any]], wait: Wait) -> list[Any]:
    try:
        for future in waiting:
            wait(future)
    finally:
        for future in waiting:
            future.cancel()
    return [future.result() for future in waiting]
