"""Faults that a real cluster shows only for a moment, or only after minutes. No cluster is started."""

import asyncio
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from handrail.cluster.client import DeploymentClient
from handrail.cluster.front import ClusterFront
from handrail.cluster.packets import ReplicaCall
from handrail.cluster.sequences import SequenceRouter
from handrail.cluster.units import DeclaredModel, Layout, Unit
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Reply, TensorFault
from handrail.core.limits import QueueLimits
from handrail.core.model import ModelInfo, ModelKind, ModelState
from handrail.core.streams import stream
from handrail.settings.options import Scaling
from handrail.wire import codec

CALL = ReplicaCall("app", 1, None)


class Stalling:
    """A handle whose every call gives these packets, and then nothing."""

    def __init__(self, *packets):
        self.packets = packets

    def options(self, **_):
        return self

    def remote(self, _):
        return self

    def cancel(self): ...

    async def __aiter__(self):
        for packet in self.packets:
            yield packet
        await asyncio.Event().wait()


def unit(timeout_s):
    declared = DeclaredModel(ModelInfo("app", ModelKind.HANDLER), QueueLimits(timeout_s))
    return Unit("app", (declared,), Scaling(), copies=1, concurrency=1, build=None, application="all")


def linked(handle, timeout_s=0):
    client = DeploymentClient(unit(timeout_s), is_watched=False)
    client.handle = handle
    return client


async def assert_unavailable(events, text):
    with pytest.raises(HandrailError, match=text) as caught:
        await asyncio.wait_for(anext(events), 60)
    assert caught.value.code is ErrorCode.UNAVAILABLE


def test_a_call_that_no_replica_takes_ends_though_nobody_watches_the_deployment(monkeypatch):
    monkeypatch.setattr("handrail.cluster.client._SILENCE_GRACE_S", 0)
    monkeypatch.setattr("handrail.cluster.client._SILENCE_POLL_S", 0.01)
    asyncio.run(
        assert_unavailable(stream(linked(Stalling(), 0.01), CALL), "No replica of 'app' has answered")
    )


def test_unread_streams_share_one_bound(monkeypatch):
    monkeypatch.setattr("handrail.core.backlog.MAX_BACKLOG_BYTES", 15_000)
    reply = Reply(0, TensorFault("x" * 1000, ErrorCode.INVALID), final=False)

    async def scenario():
        client = linked(Stalling(codec.encode((reply,) * 6)))
        async with aclosing(stream(client, CALL)) as first, aclosing(stream(client, CALL)) as second:
            await anext(first)
            await anext(second)
            await assert_unavailable(first, "unread")

    asyncio.run(scenario())


def watched(monkeypatch, *outcomes):
    """A front whose watch is told each of these in turn, and the last for ever."""
    outcomes = list(outcomes)

    def status():
        if isinstance(outcome := outcomes.pop(0) if outcomes[1:] else outcomes[0], Exception):
            raise outcome
        deployment = SimpleNamespace(status="HEALTHY", message="", replica_states=outcome)
        return SimpleNamespace(applications={"all": SimpleNamespace(deployments={"app": deployment})})

    monkeypatch.setattr("ray.serve.status", status)
    monkeypatch.setattr("handrail.cluster.front._POLL_S", 0.01)
    front = ClusterFront(Layout((unit(0),), ("app",)))
    [client] = front._clients
    client.handle = Stalling()
    client.open()
    return asyncio.create_task(front._keep_watch()), client


def test_calls_end_once_serve_has_been_shut_down(monkeypatch):
    async def scenario():
        watch, client = watched(monkeypatch, ConnectionError(), ActorDiedError())
        await assert_unavailable(stream(client, CALL), "can start")
        watch.cancel()

    asyncio.run(scenario())


def test_a_replica_on_a_draining_node_still_counts(monkeypatch):
    async def scenario():
        watch, client = watched(monkeypatch, {"PENDING_MIGRATION": 1, "STARTING": 1})
        while client.state is ModelState.LOADING and not watch.done():
            await asyncio.sleep(0.01)
        watch.cancel()
        return client.state, client.replicas

    assert asyncio.run(scenario()) == (ModelState.READY, 1)


def test_a_sequence_keeps_one_home_while_its_hash_points_at_a_dead_replica(monkeypatch):
    async def no_ranks(*_):
        return []

    monkeypatch.setattr(ConsistentHashRouter, "choose_replicas", no_ranks)
    monkeypatch.setattr(ConsistentHashRouter, "initialize_state", lambda *_, **__: None)
    router = SequenceRouter.__new__(SequenceRouter)
    router.initialize_state()
    replicas = [SimpleNamespace(replica_id=number) for number in range(3)]
    request = SimpleNamespace(metadata=SimpleNamespace(session_id="7"))
    [[home]], *later = (asyncio.run(router.choose_replicas(replicas, request)) for _ in range(20))
    assert later == [[[home]]] * 19
