"""Which requests share a batch, and when it leaves. A batch is only a list: the front joins no tensors."""

from collections.abc import Iterable
from dataclasses import dataclass

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.schemas.model_config import Config
from handrail.supervisor.calls import OpenCall
from handrail.triton.scheduling.clock import Clock, Timer


@dataclass(frozen=True, slots=True)
class BatchRules:
    max_rows: int
    enough_rows: int  # a batch this large waits for no more
    preferred_rows: frozenset[int] = frozenset()
    delay_ns: int = 0


def read_batch_rules(block: Config, max_batch_size: int) -> BatchRules:
    """From `dynamic_batching`, or from the `oldest` strategy for sequences."""
    if not max_batch_size:
        return BatchRules(max_rows=1, enough_rows=1)
    preferred = frozenset(block["preferred_batch_size"])
    if not all(1 <= rows <= max_batch_size for rows in preferred):
        raise HandrailError(f"each preferred_batch_size must be from 1 to max_batch_size, {max_batch_size}")
    return BatchRules(max_batch_size, max(preferred), preferred, 1000 * block["max_queue_delay_microseconds"])


@dataclass(frozen=True, slots=True)
class Candidate:
    call: OpenCall
    layout: dict[str, tuple[int, ...] | None]  # must be equal throughout a batch


class Batcher:
    def __init__(self, rules: BatchRules, config: Config, clock: Clock) -> None:
        self._rules = rules
        self._ragged_inputs = {entry["name"] for entry in config["input"] if entry["allow_ragged_batch"]}
        self._clock = clock
        self._timer: Timer | None = None
        self._due_ns = 0

    def describe(self, call: OpenCall) -> Candidate:
        assert isinstance(call.request, TensorRequest)
        ragged, inputs = self._ragged_inputs, call.request.inputs
        return Candidate(
            call, {each.name: None if each.name in ragged else each.shape[1:] for each in inputs}
        )

    def choose(self, candidates: Iterable[Candidate]) -> list[OpenCall]:
        """The first few of them, or none if it is better to wait."""
        rules = self._rules
        batch: list[OpenCall] = []
        rows = preferred_length = 0
        layout, can_grow = None, True
        for candidate in candidates:
            if batch and (rows + candidate.call.progress.rows > rules.max_rows or candidate.layout != layout):
                can_grow = False
                break
            batch.append(candidate.call)
            rows, layout = rows + candidate.call.progress.rows, candidate.layout
            if rows in rules.preferred_rows:
                preferred_length = len(batch)
        if batch and rules.delay_ns:
            due_ns = min(call.progress.arrived_ns for call in batch) + rules.delay_ns
            if due_ns <= self._clock.now_ns():
                return batch
            if can_grow and rows < rules.enough_rows and not preferred_length:
                self._wake_by(due_ns)
                return []
        return batch[:preferred_length] or batch

    def _wake_by(self, due_ns: int) -> None:
        if self._timer:
            if self._due_ns <= due_ns:
                return
            self._timer.cancel()
        self._timer, self._due_ns = self._clock.call_at(due_ns, self._on_timer), due_ns

    def _on_timer(self) -> None:
        self._timer = None
