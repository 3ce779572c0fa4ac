"""What Ray Serve is told about each unit."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from handrail.cluster.folders import this_node
from handrail.cluster.replica import REPLICA_VARIABLES, Assignment, Replica
from handrail.cluster.sequences import SequenceRouter
from handrail.cluster.units import Layout, Unit
from handrail.core.version import __version__

NO_LIMIT = 1_000_000  # the ingress has the limit, --max-queue
QUIET_LOGS = {"log_level": "WARNING", "enable_access_log": False}

_PACE = {"look_back_period_s": 15, "upscale_delay_s": 5, "downscale_delay_s": 60}
_LONGEST_DRAIN_S = 86_400


def bind_unit(unit: Unit, layout: Layout, variables: Mapping[str, str]) -> serve.Application:
    """This process's node is the one that has the folders."""
    neighbours = tuple(other for other in layout.units if unit.is_triton and not other.is_triton)
    assignment = Assignment(unit, this_node(), neighbours, __version__)
    return serve.deployment(**_options(unit, variables))(Replica).bind(assignment)


def _options(unit: Unit, variables: Mapping[str, str]) -> dict[str, Any]:
    scaling = unit.scaling
    options: dict[str, Any] = {
        "name": unit.name,
        "ray_actor_options": {
            "num_cpus": scaling.cpus,
            "num_gpus": scaling.gpus,
            "runtime_env": {"env_vars": {**REPLICA_VARIABLES, **variables}},
        },
        "max_ongoing_requests": _most_at_one_replica(unit),
        "max_constructor_retry_count": 1,  # this bounds the first start only
        "graceful_shutdown_wait_loop_s": 0.5,
        "graceful_shutdown_timeout_s": 60 + (unit.timeout_s or _LONGEST_DRAIN_S),
        "logging_config": QUIET_LOGS,
    }
    if unit.has_sequences:
        options["request_router_config"] = {"request_router_class": SequenceRouter}
    if scaling.least == scaling.most:
        return options | {"num_replicas": scaling.most}
    counts = {"min_replicas": scaling.least, "initial_replicas": scaling.first, "max_replicas": scaling.most}
    return options | {"autoscaling_config": {**counts, "target_ongoing_requests": unit.concurrency, **_PACE}}


def _most_at_one_replica(unit: Unit) -> int:
    """The rest wait at the ingress, for whichever replica has room first, or for a new one."""
    if unit.scaling.most == 1 or unit.has_sequences:
        return NO_LIMIT
    # An adapter's requests go to another replica only when this one is full.
    return unit.concurrency * (2 if unit.adapters else 8)
