"""The routes, keys and limits as a deployment behind Serve's proxy, for `serve deploy` and KubeRay."""

import os
from dataclasses import replace

from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from handrail.cluster.deployments import NO_LIMIT, QUIET_LOGS, bind_unit
from handrail.cluster.front import ClusterFront
from handrail.cluster.ports import keep_to_loopback
from handrail.cluster.units import INGRESS, Layout
from handrail.core.limits import RequestLimits
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from handrail.server.keys import Keys, warn_of_unknown_models
from handrail.server.tracing import start_tracing
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.settings.options import ServerOptions


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, layout: Layout, options: ServerOptions, limits: RequestLimits, *handles: object
    ) -> None:
        """Serve deploys only what an ingress is given, hence `handles`."""
        keep_to_loopback()
        application = serve.get_replica_context().app_name
        units = tuple(replace(unit, application=application) for unit in layout.units)
        self._options = options
        self._limits = limits
        self._tracer = start_tracing()
        self._front = ClusterFront(replace(layout, units=units))
        await self._front.start()

    def __del__(self) -> None:
        """Serve calls this when the replica's last request has ended."""
        if tracer := getattr(self, "_tracer", None):
            self._tracer = None
            tracer.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        options, front = self._options, self._front
        # A key that is set on this node, but not where the application was built, must not be overlooked.
        unnamed = options.access.api_keys or tuple(os.environ.get(KEY_VARIABLE, "").split())
        keys = Keys(replace(options.access, api_keys=unnamed))
        warn_of_unknown_models(keys, front.catalog, front.repository)
        application = build_application(
            front.catalog,
            front.repository,
            limits=self._limits,
            header_pattern=options.http_header_pattern,
            allows_metrics=options.allows_metrics,
            tracer=self._tracer,
            access=options.access,
            keys=keys,
        )
        return _BehindProxy(AsgiApplication(application.everything))


class _BehindProxy:
    """Serve insists on the lifespan protocol, and leaves the application's prefix in each path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        await self._app({**scope, "path": path or "/", "root_path": ""}, receive, send)


def bind_application(layout: Layout, options: ServerOptions, limits: RequestLimits) -> serve.Application:
    units = [bind_unit(unit, layout, {}) for unit in layout.units]
    deployment = serve.deployment(
        name=INGRESS,
        max_ongoing_requests=NO_LIMIT,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=options.drain_s,
        logging_config=QUIET_LOGS,
    )
    return deployment(serve.ingress()(Ingress)).bind(layout, options, limits, *units)
