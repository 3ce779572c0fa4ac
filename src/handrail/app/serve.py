"""Serves a fleet on a port until a signal says to stop."""

import asyncio
import signal
from collections.abc import Callable

import uvloop

from handrail.app.fleet import Fleet, plan_fleet
from handrail.app.settings import Listeners, Settings
from handrail.core.model import Catalog
from handrail.server.application import build_application
from handrail.server.listener import Listener

Announce = Callable[[Catalog, str], None]  # is given the models and the server's URL

_DRAIN_S = 30.0  # for the requests in flight at the first signal
_FLUSH_S = 1.0  # for their errors to be written, once the workers have gone


def serve(settings: Settings, listeners: Listeners, *, on_loading: Announce, on_ready: Announce) -> None:
    assert listeners.http
    listener = Listener(listeners.http.host, listeners.http.port)
    listener.bind()
    fleet = plan_fleet(settings)
    listener.listen(build_application(fleet.catalog))
    uvloop.run(_serve(fleet, listener, on_loading, on_ready))


async def _serve(fleet: Fleet, listener: Listener, on_loading: Announce, on_ready: Announce) -> None:
    serving = asyncio.create_task(listener.serve())
    loading = asyncio.create_task(fleet.start())
    signalled = asyncio.Event()
    loop = asyncio.get_running_loop()

    def on_signal() -> None:
        if signalled.is_set():
            fleet.kill()
            loop.call_later(_FLUSH_S, listener.abort)
        signalled.set()
        loading.cancel()

    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])):
        loop.add_signal_handler(number, on_signal)
    try:
        on_loading(fleet.catalog, listener.url)
        await asyncio.wait([loading])
        if not loading.cancelled():
            loading.result()
            on_ready(fleet.catalog, listener.url)
            await signalled.wait()
            listener.drain()
            await asyncio.wait([serving], timeout=_DRAIN_S)
    finally:
        listener.drain()
        await fleet.stop()
        await asyncio.wait([serving], timeout=_FLUSH_S)
        listener.abort()
        await serving
