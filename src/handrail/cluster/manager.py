"""The deployments of one `serve --ray` command, which is their ingress and takes them away when it ends."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace

import ray
from ray import serve

from handrail.cluster.deployments import QUIET_LOGS, bind_unit
from handrail.cluster.front import ClusterFront
from handrail.cluster.units import Layout
from handrail.core.errors import ErrorCode, HandrailError

logger = logging.getLogger("handrail")

_DELETION_POLL_S = 0.2
_DELETION_TIMEOUT_S = 60


class ClusterModelManager:
    """Each unit is an application with no route, named `prefix` and then the unit's name."""

    def __init__(self, layout: Layout, prefix: str, variables: Mapping[str, str]) -> None:
        units = tuple(replace(unit, application=prefix + unit.name) for unit in layout.units)
        self._layout = replace(layout, units=units)
        self._prefix = prefix
        self._variables = variables
        self._front = ClusterFront(self._layout)
        self._deploying: asyncio.Future[None] | None = None
        self._is_killed = False
        self.catalog = self._front.catalog
        self.repository = self._front.repository

    async def start(self) -> None:
        self._deploying = asyncio.ensure_future(asyncio.to_thread(self._deploy))
        try:
            await asyncio.shield(self._deploying)
        except Exception as error:  # Ray raises plain ones too
            raise HandrailError(f"Ray Serve refused the models: {error}", ErrorCode.UNAVAILABLE) from error
        await self._front.start()

    async def stop(self) -> None:
        self._front.close()
        if self._deploying is None:
            return
        await asyncio.wait([self._deploying])
        try:
            async with asyncio.timeout(_DELETION_TIMEOUT_S):
                while await asyncio.to_thread(self._delete) and not self._is_killed:
                    await asyncio.sleep(_DELETION_POLL_S)
        except Exception as error:
            logger.warning("Applications named %s* may be left on the cluster: %r", self._prefix, error)

    def kill(self) -> None:
        self._is_killed = True
        self._front.close()

    def _deploy(self) -> None:
        logging.getLogger("ray.serve").setLevel(logging.ERROR)  # it warns of every probe of a lost node
        serve.start(proxy_location="Disabled", logging_config=QUIET_LOGS)  # no effect if Serve is running
        for name in self._own_applications():  # a killed command at the same address left these
            serve.delete(name)
        targets = [
            serve.RunTarget(
                bind_unit(unit, self._layout, self._variables), self._prefix + unit.name, route_prefix=None
            )
            for unit in self._layout.units
        ]
        serve.run_many(targets, wait_for_applications_running=False)

    def _delete(self) -> bool:
        """Returns whether there was anything left."""
        for name in (names := self._own_applications()):
            serve.delete(name, _blocking=False)
        return bool(names)

    def _own_applications(self) -> list[str]:
        return [name for name in serve.status().applications if name.startswith(self._prefix)]


def find_shortage(layout: Layout) -> str | None:
    """Says what the cluster lacks for the first replicas, if anything."""
    present = ray.cluster_resources()
    scalings = [unit.scaling for unit in layout.units]
    cpus, gpus = sum(one.first * one.cpus for one in scalings), sum(one.first * one.gpus for one in scalings)
    for resource, needed, flag in (("CPU", cpus, "--cpus"), ("GPU", gpus, "--gpus")):
        if round(needed, 4) > (found := present.get(resource, 0)):
            return f"The replicas need {needed:g} {resource}s ({flag}), and the cluster has {found:g}."
    return None
