"""Triton's ways to queue and group requests, chosen by a model's config."""

from collections.abc import Iterator

from handrail.schemas.model_config import Config, is_decoupled
from handrail.supervisor.scheduler import FairScheduler, RequestScheduler
from handrail.triton.scheduling.clock import Clock
from handrail.triton.scheduling.dynamic import DynamicScheduler
from handrail.triton.scheduling.iterative import IterativeScheduler
from handrail.triton.scheduling.sequences import SequenceScheduler


def unsupported_scheduling(config: Config) -> Iterator[str]:
    """The names of the scheduling options that the config sets and Handrail lacks."""
    if preserves_ordering(config) and is_decoupled(config):
        yield "preserve_ordering on a decoupled model"


def preserves_ordering(config: Config) -> bool:
    batching = config.get("dynamic_batching") or config.get("sequence_batching", {}).get("oldest", {})
    return bool(batching.get("preserve_ordering"))


def scheduler_for(config: Config, clock: Clock) -> RequestScheduler:
    """HandrailError: the options are wrong."""
    if config.get("sequence_batching", {}).get("iterative_sequence"):
        return IterativeScheduler(config, clock)
    if "sequence_batching" in config:
        return SequenceScheduler(config, clock)
    if "dynamic_batching" in config:
        return DynamicScheduler(config, clock)
    return FairScheduler()
