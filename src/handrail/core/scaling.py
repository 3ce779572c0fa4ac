"""How many replicas of a model a cluster runs, and what each reserves."""

from dataclasses import dataclass

LOCAL = "local"  # in place of an address: a cluster that is started on this machine


@dataclass(frozen=True, slots=True)
class Scaling:
    least: int = 1
    most: int = 1
    cpus: float = 1.0
    gpus: float = 0.0

    @property
    def first(self) -> int:
        """A model that may scale to zero still starts once, so that a fault in it stops the start."""
        return max(self.least, 1)
