"""What a stream holds for a client that writes without reading. A socket's buffers would blur the count."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc import aio

from handrail.core.events import TensorResult
from handrail.core.model import ModelInfo, ModelKind
from handrail.core.signature import Signature
from handrail.core.streams import GeneratorModel
from handrail.protocols.grpc import stream
from handrail.protocols.grpc.memory import Allowance, Holding
from handrail.schemas.messages import message_class


class Model(GeneratorModel):
    info = ModelInfo("model", ModelKind.TRITON, signature=Signature({}, {}, 0))

    async def answer(self, request):
        yield TensorResult(())


class Client:
    def __init__(self, request, count):
        self.request, self.count = request, count
        self.sent = self.received = 0
        self.reads = asyncio.Event()

    def add_done_callback(self, callback):
        pass

    async def send_initial_metadata(self, metadata):
        pass

    async def read(self):
        if self.sent == self.count:
            return aio.EOF
        self.sent += 1
        return self.request

    async def write(self, data):
        await self.reads.wait()
        self.received += 1


async def settled_stream(client):
    repository = SimpleNamespace(find=lambda name, version: Model())
    holding = Holding(Allowance(2**30), client)
    running = asyncio.create_task(
        stream.InferStream(repository, client, None, holding, ends_on_error=False).run()
    )
    for _ in range(100):  # nothing here waits on a clock, so these turns of the loop settle it
        await asyncio.sleep(0)
    return running


@pytest.mark.parametrize(("id_bytes", "held"), [(1, stream.MAX_OPEN_REQUESTS), (2**18, 4)])
def test_a_client_that_does_not_read_is_held_back_until_it_does(monkeypatch, id_bytes, held):
    monkeypatch.setattr(stream, "MAX_HELD_BYTES", 2**20)
    request = message_class("ModelInferRequest")(model_name="model", id="a" * id_bytes).SerializeToString()
    client = Client(request, 3 * held)

    async def converse():
        running = await settled_stream(client)
        assert (client.sent, client.received) == (held, 0)
        client.reads.set()
        await running

    asyncio.run(converse())
    assert client.received == 3 * held


def test_a_full_stream_can_be_cancelled():
    client = Client(message_class("ModelInferRequest")(model_name="model").SerializeToString(), 10**6)

    async def converse():
        running = await settled_stream(client)
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(converse())
