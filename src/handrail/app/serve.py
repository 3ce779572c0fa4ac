"""Serves a fleet on a port until a signal says to stop."""

import asyncio
import signal
from collections.abc import Callable

import uvloop

from handrail.app.fleet import Fleet, plan_fleet
from handrail.app.settings import Settings
from handrail.core.model import Catalog
from handrail.server.application import build_application
from handrail.server.listener import Listener

Announce = Callable[[Catalog, str], None]  # is given the models and the server's URL


def serve(settings: Settings, host: str, port: int, *, on_loading: Announce, on_ready: Announce) -> None:
    listener = Listener(host, port)
    listener.bind()
    fleet = plan_fleet(settings)
    listener.listen(build_application(fleet.catalog))
    on_loading(fleet.catalog, listener.url)
    uvloop.run(_serve(fleet, listener, on_ready))


async def _serve(fleet: Fleet, listener: Listener, on_ready: Announce) -> None:
    serving = asyncio.create_task(listener.serve())
    loading = asyncio.create_task(fleet.start())

    def shut_down() -> None:
        loading.cancel()
        listener.drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, shut_down)
    try:
        await asyncio.wait([loading])
        if not loading.cancelled():
            loading.result()
            on_ready(fleet.catalog, listener.url)
            await serving
    finally:
        await fleet.stop()
        if not serving.done():
            listener.drain()
            await serving
