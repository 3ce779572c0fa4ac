"""The settings that spread the models over a Ray cluster."""

import math
import re
from functools import partial

from handrail.settings.options import Scaling
from handrail.settings.setting import Setting
from handrail.settings.value_types import ValueType, number

_MAX_REPLICAS = 10_000
_SMALLEST_SHARE = 0.0001  # of a resource, in Ray


def _is_address(given: str) -> bool:
    match = re.fullmatch(r"local|auto|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", given)
    return match is not None and int(match[1] or 1) in range(1, 65536)


def _replicas(given: str) -> Scaling:
    least, colon, most = given.partition(":")
    counts = int(least), int(most if colon else least)
    if not (0 <= counts[0] <= counts[1] and 1 <= counts[1] <= _MAX_REPLICAS):
        raise ValueError(given)
    return Scaling(*counts)


def _is_share(count: float) -> bool:
    return count == 0 or _SMALLEST_SHARE <= count < math.inf


def _is_gpu_share(count: float) -> bool:
    return _is_share(count) and (count < 1 or count.is_integer())


_cluster = partial(Setting, section="Ray cluster")
_scaling = partial(_cluster, is_per_model=True)

SCALING = (
    _scaling(
        "--replicas",
        ValueType("N|MIN:MAX", "a number from 1, or a range such as 0:4", _replicas, (int, str)),
        "Replicas of each model; within a range, they follow the load.",
        "model.scaling",  # whole, so it comes before the two that set a field of it
        shown_default="1",
    ),
    _scaling(
        "--cpus",
        number("X", "a number such as 0.5 or 4", _is_share),
        "The cores that each replica reserves.",
        "model.scaling.cpus",
    ),
    _scaling(
        "--gpus",
        number("X", "a whole number, or a fraction below 1", _is_gpu_share),
        "The GPUs that each replica reserves.",
        "model.scaling.gpus",
    ),
)
ALL = (
    _cluster(
        "--ray",
        ValueType("ADDRESS", "local, auto, or the HOST:PORT of a cluster's head", accepts=_is_address),
        "Run the models on this Ray cluster; local starts one.",
        "ray",
    ),
    *SCALING,
)
