"""A model that plays a script, for what a small real model cannot be made to do."""

import asyncio
import json
from contextlib import contextmanager

from starlette.testclient import TestClient

from handrail.core.events import Accepted, Finished, FinishReason, MoreArguments, Reasoning, Text, Token
from handrail.core.model import Catalog, ModelInfo, ModelKind, ModelState
from handrail.core.requests import ToolCall
from handrail.core.streams import GeneratorModel
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication

FOREVER = object()
USER = [{"role": "user", "content": "Hi"}]


def token(text, logprob=-1.0, **fields):
    return Token(**{"id": 7, "text": text, "utf8": text.encode(), "logprob": logprob, **fields})


def finished(reason=FinishReason.EOS, **fields):
    return Finished(**{"reason": reason, "prompt_tokens": 5, "generated_tokens": 2, **fields})


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALLS = (ToolCall("a", "weather", '{"city": "Oslo"}'), ToolCall("b", "weather", '{"city": "Rome"}'))
STREAMED = [ToolCall("a", "weather", '{"ci'), MoreArguments('ty": "Os'), MoreArguments('lo"}')]
CALLING = [Accepted(), Reasoning("Two "), Reasoning("cities."), *STREAMED, CALLS[1], finished()]


class ScriptedModel(GeneratorModel):
    """Plays its scripts in turn, and the last one again from then on.

    An exception in one is raised, and an asyncio.Event is waited for.
    """

    def __init__(self, *scripts, name="base", kind=ModelKind.ENGINE, adapters=()):
        self.info = ModelInfo(name, kind, adapters=adapters)
        self.state = ModelState.READY
        self.details = {}
        self.requests = []
        self.open_streams = 0
        self._scripts = scripts or [[Accepted(), token("Hello"), Text("Hello"), finished()]]

    async def answer(self, request):
        script = self._scripts[min(len(self.requests), len(self._scripts) - 1)]
        self.requests.append(request)
        self.open_streams += 1
        try:
            for step in script:
                await (asyncio.Event().wait() if step is FOREVER else asyncio.sleep(0))
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, asyncio.Event):
                    await step.wait()
                else:
                    yield step
        finally:
            self.open_streams -= 1


@contextmanager
def http_client(*models):
    """It sends no lifespan events, since the server sends none."""
    client = TestClient(AsgiApplication(build_application(Catalog(models)).everything))
    try:
        yield client
    finally:
        client.close()


def post(model, path, body):
    with http_client(model) as client:
        return client.post(path, json=body)


def named_events(response):
    """Of a stream in which each event is named after its type."""
    events = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
