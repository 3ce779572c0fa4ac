"""One replica of a unit: the supervised workers of a single machine, behind a Ray actor."""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ray import serve

from handrail.cluster.client import DeploymentClient
from handrail.cluster.folders import locate
from handrail.cluster.packets import ReplicaCall, ReplicaProgress, sequence_of
from handrail.cluster.ports import keep_to_loopback
from handrail.cluster.remote import RemoteModel
from handrail.cluster.units import Unit
from handrail.core.access import current_caller
from handrail.core.errors import HandrailError, reportable
from handrail.core.events import Done, Failure, Readiness, Reply
from handrail.core.manager import ModelManager
from handrail.core.model import ModelInfo
from handrail.core.requests import LoadAdapter
from handrail.core.streams import ask, stream
from handrail.core.version import __version__
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.timing.progress import count_tokens, critical_path
from handrail.timing.record import RequestRecord, current_record, waiting_for_load
from handrail.wire import codec

REPLICA_VARIABLES = {
    # A replica's loop never blocks. Without a second one, a reply crosses no thread and no unbounded queue.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # or gRPC starts again in each worker, between its fork and its exec
}
_MAX_REPLIES_IN_PACKET = 256
_PROGRESS_S = 0.25  # how often a call with nothing to send is looked at, since its client may leave
_FEW_CALLS = 16  # the phases of more than these are not worked out for every packet

Description = list[tuple[ModelInfo, dict[str, str]]]  # each version of each model, with its details


@dataclass(frozen=True, slots=True)
class Assignment:
    unit: Unit
    origin: str  # the node that has the unit's folders
    neighbours: tuple[Unit, ...]
    version: str


class Replica:
    async def __init__(self, assignment: Assignment) -> None:  # type: ignore[misc]
        self._manager: ModelManager | None = None
        if assignment.version != __version__:
            raise HandrailError(f"A node has Handrail {__version__}, and needs {assignment.version}.")
        keep_to_loopback()
        for name in (KEY_VARIABLE, *REPLICA_VARIABLES):  # the workers would inherit them
            os.environ.pop(name, None)
        self._unit = unit = assignment.unit
        self._locate = partial(locate, assignment.origin)
        neighbours = [
            RemoteModel(DeploymentClient(other, is_watched=False), declared)
            for other in assignment.neighbours
            for declared in other.models
        ]
        self._manager = await asyncio.to_thread(unit.build, self._locate, neighbours)
        try:
            await self._manager.start()
        except BaseException:
            await self._manager.stop()
            raise

    async def __del__(self) -> None:
        """Serve calls this when the replica's last request has ended."""
        if manager := self._manager:
            self._manager = None
            await manager.stop()

    async def describe(self) -> Description:
        assert self._manager
        catalog = self._manager.catalog
        models = (model for declared in self._unit.models for model in catalog.versions(declared.info.name))
        return [(model.info, model.details) for model in models]

    async def call(self, packet: bytes) -> AsyncGenerator[bytes, None]:
        """Each packet holds all the replies that are ready, as a yield costs far more than a reply."""
        call: ReplicaCall = codec.read_packet(io.BytesIO(packet))
        replies: asyncio.Queue[Reply] = asyncio.Queue(_MAX_REPLIES_IN_PACKET)
        record, told = RequestRecord(), ReplicaProgress()
        answering = asyncio.create_task(self._answer(call, replies, record))
        try:
            if sequence_of(call.request):
                await asyncio.sleep(0)  # it has now joined its queue, so the sequence's next may be sent
                yield codec.encode(())
            while True:
                ready = await _take_ready(replies)
                is_last = bool(ready) and ready[-1].final
                is_due = is_last or not ready or len(record.calls) <= _FEW_CALLS
                if is_due and (progress := _progress_of(record)) != told:
                    yield codec.encode([told := progress, *ready])
                elif ready:
                    yield codec.encode(ready)
                if is_last:
                    return
        finally:
            answering.cancel()

    async def _answer(self, call: ReplicaCall, replies: asyncio.Queue[Reply], record: RequestRecord) -> None:
        assert self._manager
        last: Readiness | Failure | None = None
        current_caller.set(call.caller)
        current_record.set(record)
        try:
            if call.adapter:
                is_loaded = call.adapter in self._manager.catalog.first().info.adapters
                with nullcontext() if is_loaded else waiting_for_load(call.model):
                    await self._load_adapter(call.adapter)
            if call.request is None:
                last = Readiness(await self._manager.repository.find(call.model, call.version).is_ready())
            else:
                model = self._manager.catalog.find(call.model, call.version)
                async with aclosing(stream(model, call.request)) as events:
                    async for event in events:
                        await replies.put(Reply(0, event, final=False))
        except Exception as cause:
            error = reportable(cause)
            last = Failure(error.message, error.code, exception_type=error.exception_type)
        await replies.put(Reply(0, last, final=True))

    @serve.multiplexed(max_num_models_per_replica=-1)  # type: ignore[untyped-decorator]
    async def _load_adapter(self, name: str) -> None:
        """Serve calls this once for each name, and from then on prefers this replica for that adapter."""
        assert self._manager
        model = self._manager.catalog.first()
        folder = await asyncio.to_thread(self._locate, Path(self._unit.adapters[name]))
        try:
            await ask(model, LoadAdapter(name, str(folder)), Done)
        except HandrailError:
            if name not in model.info.adapters:  # it is, if a load outlived the client that began it
                raise


async def _take_ready(replies: asyncio.Queue[Reply]) -> list[Reply]:
    """Empty if none comes soon."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_PROGRESS_S):
            return [await replies.get(), *(replies.get_nowait() for _ in range(replies.qsize()))]
    return []


def _progress_of(record: RequestRecord) -> ReplicaProgress:
    path = critical_path(record.calls, now_ns := time.monotonic_ns())
    marks = tuple((one.phase, one.start_ns) for one in reversed(path))
    return ReplicaProgress(marks, count_tokens(record.calls), now_ns)
