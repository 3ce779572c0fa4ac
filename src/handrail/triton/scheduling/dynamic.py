"""`dynamic_batching`: one queue for all instances, with priority levels and limits on waiting."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.schemas.model_config import Config
from handrail.supervisor.calls import OpenCall
from handrail.supervisor.scheduler import RequestScheduler
from handrail.triton.scheduling.batches import Batcher, Candidate, read_batch_rules
from handrail.triton.scheduling.clock import Clock, Timer
from handrail.triton.statistics import RejectionError


@dataclass(slots=True)
class _PriorityLevel:
    """The requests of one priority, by call id."""

    policy: Config
    timely: OrderedDict[int, Candidate] = field(default_factory=OrderedDict)
    delayed: OrderedDict[int, Candidate] = field(default_factory=OrderedDict)  # past their timeout

    def __len__(self) -> int:
        return len(self.timely) + len(self.delayed)


class DynamicScheduler(RequestScheduler):
    def __init__(self, config: Config, clock: Clock) -> None:
        self._name = config["name"]
        self._block: Config = config["dynamic_batching"]
        self._policies = {
            int(level): policy for level, policy in self._block["priority_queue_policy"].items()
        }
        self._default_policy: Config = self._block.get("default_queue_policy", {})
        self._check_priorities()
        self._batcher = Batcher(read_batch_rules(self._block, config["max_batch_size"]), config, clock)
        self._clock = clock
        self._levels: dict[int, _PriorityLevel] = {}  # only those in use, as a config may allow 2**64
        self._timeouts: dict[int, Timer] = {}

    def add(self, call: OpenCall) -> None:
        priority = self._priority_of(call)
        policy: Config = self._policies.get(priority, self._default_policy)
        level = self._levels.get(priority) or _PriorityLevel(policy)
        if 0 < policy.get("max_queue_size", 0) <= len(level):
            raise RejectionError(f"Exceeds maximum queue size: '{self._name}' takes {len(level)}.")
        self._levels[priority] = level
        level.timely[call.id] = self._batcher.describe(call)
        if timeout_us := _timeout_us(policy, call):
            expire = partial(self._expire, call, level, timeout_us)
            self._timeouts[call.id] = self._clock.call_at(
                call.progress.arrived_ns + 1000 * timeout_us, expire
            )

    def remove(self, call: OpenCall) -> None:
        priority = self._priority_of(call)
        if level := self._levels.get(priority):
            level.timely.pop(call.id, None)
            level.delayed.pop(call.id, None)
            if not level:
                del self._levels[priority]
        if timeout := self._timeouts.pop(call.id, None):
            timeout.cancel()

    def take(self, rank: int) -> Sequence[OpenCall]:
        batch = self._batcher.choose(self._candidates())
        for call in batch:
            self.remove(call)
        return batch

    def reset_rank(self, rank: int) -> None:
        """Any instance will do for any call."""

    def _candidates(self) -> Iterator[Candidate]:
        for priority in sorted(self._levels):
            yield from self._levels[priority].timely.values()
            yield from self._levels[priority].delayed.values()

    def _priority_of(self, call: OpenCall) -> int:
        priority = _integer_parameter(call, "priority")
        is_known = 1 <= priority <= self._block["priority_levels"]
        return priority if is_known else int(self._block["default_priority_level"])

    def _expire(self, call: OpenCall, level: _PriorityLevel, timeout_us: int) -> None:
        if level.policy["timeout_action"] == "DELAY":
            level.delayed[call.id] = level.timely.pop(call.id)
        else:
            self.remove(call)
            call.end(
                RejectionError(
                    f"Request timeout expired after {timeout_us} us in the queue of '{self._name}'."
                )
            )

    def _check_priorities(self) -> None:
        levels = self._block["priority_levels"]
        if levels and not 1 <= self._block["default_priority_level"] <= levels:
            raise HandrailError(f"default_priority_level must be from 1 to priority_levels, {levels}")
        if not all(1 <= level <= levels for level in self._policies):
            raise HandrailError(
                f"each key of priority_queue_policy must be from 1 to priority_levels, {levels}"
            )


def _timeout_us(policy: Config, call: OpenCall) -> int:
    """0 for none. A request can only shorten its model's timeout."""
    own_us = _integer_parameter(call, "timeout") if policy.get("allow_timeout_override") else 0
    default_us: int = policy.get("default_timeout_microseconds", 0)
    return min(own_us, default_us) or own_us or default_us


def _integer_parameter(call: OpenCall, name: str) -> int:
    assert isinstance(call.request, TensorRequest)
    return int(call.request.parameters.get(name, 0))
