"""Arranges for transformers' `generate` to be replaced when the user's code imports it."""

from handrail.core.runtime import Front
from handrail.core.specs import Acceleration
from handrail.runtimes.turns import Turns


class Accelerator:
    def __init__(self) -> None:
        self.details: dict[str, str] = {}

    def prepare(self) -> None:
        """Pack the models that exist by now, so that the first request does not wait for that."""


def install_accelerator(acceleration: Acceleration, front: Front, turns: Turns) -> Accelerator:
    return Accelerator()
