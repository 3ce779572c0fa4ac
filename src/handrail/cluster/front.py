"""What an ingress holds: a catalog and a repository of deployments, and a watch on their health.

Under `serve --ray` the command itself is the ingress. Serve's proxy would add a hop, and limits no body.
"""

import asyncio
import logging
import time
from dataclasses import replace
from typing import cast

from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import DeploymentStatusOverview

from handrail.cluster.client import DeploymentClient
from handrail.cluster.packets import ReplicaCall
from handrail.cluster.remote import RemoteModel, RemoteTritonModel
from handrail.cluster.repository import ClusterRepository
from handrail.cluster.units import Layout
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog, Model, ModelState
from handrail.supervisor.adapters import AdaptedModel
from handrail.supervisor.instance import SHUTTING_DOWN
from handrail.supervisor.model import SupervisedModel, run_together

logger = logging.getLogger("handrail")

_LOADING_POLL_S = 0.25
_POLL_S = 2.0
_SERVING_STATES = ("RUNNING", "PENDING_MIGRATION", "RECOVERING", "UPDATING")
_OUR_ERROR = f"{HandrailError.__module__}.{HandrailError.__name__}: "


class ClusterFront:
    def __init__(self, layout: Layout) -> None:
        self._clients = [DeploymentClient(unit) for unit in layout.units]
        self._models = {
            declared.info.name: RemoteModel(client, declared)
            for client in self._clients
            for declared in client.unit.models
        }
        self.catalog = Catalog(_checked(self._models[name]) for name in layout.names)
        self.repository = ClusterRepository(self.catalog, has_strict_readiness=layout.has_strict_readiness)
        self._watch: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """The deployments have been asked for. Returns when all have loaded, or raises the first failure."""
        while False in [_has_loaded(client, status) for client, status in await self._read_statuses()]:
            await asyncio.sleep(_LOADING_POLL_S)
        triton_models: list[RemoteTritonModel] = []
        await run_together(self._describe(client, triton_models) for client in self._clients)
        self.repository.publish(triton_models)
        for client in self._clients:
            client.state = ModelState.READY
        self._watch = asyncio.create_task(self._keep_watch())

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        for client in self._clients:
            client.state = ModelState.STOPPED
            client.close(SHUTTING_DOWN)

    async def _describe(self, client: DeploymentClient, triton_models: list[RemoteTritonModel]) -> None:
        client.open()
        models = {declared.info.name: declared for declared in client.unit.models}
        try:
            description = await client.handle.describe.remote()
        except (RayError, RayServeException) as error:
            raise HandrailError(f"A replica of {client.unit.label} was lost as it started.") from error
        for info, details in description:
            model = self._models[info.name]
            if client.unit.is_triton:
                triton_models.append(
                    model := RemoteTritonModel(client, replace(models[info.name], info=info))
                )
            model.reported = details
        for (
            adapter
        ) in client.unit.adapters:  # each loads on one replica now, so that a bad one stops the start
            await client.probe(ReplicaCall(client.unit.models[0].info.name, 1, None, adapter))

    async def _read_statuses(self) -> list[tuple[DeploymentClient, DeploymentStatusOverview | None]]:
        try:
            applications = (await asyncio.to_thread(serve.status)).applications
        except ActorDiedError:  # Serve has been shut down; a controller that crashes is restarted
            applications = {}
        statuses = []
        for client in self._clients:
            application = applications.get(client.unit.application or "")
            status = application.deployments.get(client.unit.name) if application else None
            counts = status.replica_states if status else {}
            client.replicas = sum(count for state, count in counts.items() if state in _SERVING_STATES)
            statuses.append((client, status))
        return statuses

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                for client, status in await self._read_statuses():
                    _follow(client, status)
            except Exception as error:  # replicas serve on while the controller restarts
                logger.warning("Ray Serve did not give its status: %s", type(error).__name__)


def _checked(model: RemoteModel) -> Model:
    """Generations are held to their limits before they leave the ingress."""
    return AdaptedModel(cast(SupervisedModel, model), {}, allows_changes=False) if model.spec else model


def _has_loaded(client: DeploymentClient, status: DeploymentStatusOverview | None) -> bool:
    if status and status.status == "DEPLOY_FAILED":
        _, is_ours, cause = status.message.rpartition(_OUR_ERROR)
        message = cause.strip() if is_ours else f"{client.unit.label} failed to start: {cause.strip()}"
        raise HandrailError(message, ErrorCode.UNAVAILABLE)
    if status is None or status.status == "UPDATING":
        return False
    return bool(client.replicas) or status.status != "UNHEALTHY"


def _follow(client: DeploymentClient, status: DeploymentStatusOverview | None) -> None:
    """With no replica, requests wait for one, but not for ever."""
    is_failing = status is None or status.status in ("UNHEALTHY", "DEPLOY_FAILED")
    may_rest = not (client.unit.scaling.least or is_failing)
    client.state = ModelState.READY if client.replicas or may_rest else ModelState.RESTARTING
    if client.replicas or (status and status.replica_states.get("STOPPING")):  # type: ignore[call-overload]
        return
    if status is None or (is_failing and "failed to start" in status.message):
        client.fail(f"No replica of {client.unit.label} can start; Ray Serve's log has the cause.")
    elif timeout_s := client.unit.timeout_s:
        message = f"No replica of {client.unit.label} started within {timeout_s:g} s (--timeout)."
        client.fail(message, older_than_ns=time.monotonic_ns() - int(timeout_s * 1e9))
