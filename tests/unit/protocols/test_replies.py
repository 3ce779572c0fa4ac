"""Several generations as one stream."""

import asyncio
import gc
import json
import weakref

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, HandlerItem, Text
from handrail.core.model import Catalog, ModelKind
from handrail.core.requests import GenerationRequest, Sampling
from handrail.core.streams import GeneratorModel
from handrail.protocols import http
from handrail.protocols.generation.replies import collect, merge, repeat
from handrail.protocols.openai import answers
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from tests.unit.protocols.scripted import FOREVER, USER, ScriptedModel, finished, post, token

PAIR = [GenerationRequest("a"), GenerationRequest("b")]


@pytest.mark.parametrize(
    ("seed", "expected"), [(None, [None, None]), (5, [5, 6]), (2**63 - 1, [2**63 - 1, -(2**63)])]
)
def test_seeds_count_up(seed, expected):
    copies = repeat(GenerationRequest("a", Sampling(seed=seed)), 2)
    assert [copy.sampling.seed for copy in copies] == expected


def test_replies_keep_the_order_of_their_requests():
    model = ScriptedModel([Accepted(), *map(Text, "slow"), finished()], [Accepted(), Text("x"), finished()])
    assert [reply.text for reply in asyncio.run(collect(model, PAIR))] == ["slow", "x"]


def test_a_refusal_comes_before_any_event_and_cancels_the_others():
    model = ScriptedModel([Accepted(), Text("a"), FOREVER], [HandrailError("Too long.")])

    async def first_event():
        with pytest.raises(HandrailError, match="Too long"):
            await anext(merge(model, PAIR))
        return model.open_streams

    assert asyncio.run(first_event()) == 0


@pytest.mark.parametrize(
    ("path", "body", "count"),
    [
        ("/v1/chat/completions", {"messages": USER, "n": 3}, 3),
        ("/v1/chat/completions", {"messages": USER, "n": 3, "stream": True}, 3),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2, "stream": True}, 4),
        ("/generate", {"inputs": "a", "parameters": {"best_of": 2, "do_sample": True}}, 2),
        ("/generate_stream", {"inputs": "a"}, 1),
    ],
)
def test_a_hang_up_cancels_every_generation(path, body, count):
    model = ScriptedModel([Accepted(), token("a"), Text("a"), FOREVER])

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        await asyncio.sleep(0)

    async def hang_up():
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        answering = asyncio.create_task(
            AsgiApplication(build_application(Catalog([model])).everything)(scope, receive, send)
        )
        while model.open_streams < count and not answering.done():
            await asyncio.sleep(0)
        assert answering.cancel()  # as the connection does
        await asyncio.wait([answering], timeout=30)
        return len(model.requests), model.open_streams

    assert asyncio.run(hang_up()) == (count, 0)


@pytest.mark.parametrize(
    ("path", "body", "before", "after", "last"),
    [
        ("/v1/chat/completions", {"messages": USER}, [], [Accepted(), Text("a"), finished()], b"[DONE]"),
        ("/v1/completions", {"prompt": "a"}, [Accepted()], [Text("a"), finished()], b"[DONE]"),
        ("/v1/completions", {"prompt": "a"}, [], [HandrailError("Too late.")], b"Too late."),
        ("/generate_stream", {"inputs": "a"}, [], [Accepted(), token("a"), finished()], b"generated_text"),
        ("/", {}, [HandlerItem(b"1")], [HandlerItem(b"2")], b"data: 2"),
    ],
)
def test_a_stream_that_waits_is_kept_alive(monkeypatch, path, body, before, after, last):
    for module in (http, answers):
        monkeypatch.setattr(module, "KEEP_ALIVE_S", 0.001)
    sent, kept_alive = [], asyncio.Event()
    model = ScriptedModel([*before, kept_alive, *after], kind=ModelKind.ENGINE if body else ModelKind.HANDLER)

    async def receive():
        return {"type": "http.request", "body": json.dumps(body | {"stream": True}).encode()}

    async def send(message):
        sent.append(message.get("body", b""))
        if sent.count(b": keep-alive\n\n") == 3:
            kept_alive.set()

    async def tasks_left():
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        await asyncio.wait_for(
            AsgiApplication(build_application(Catalog([model])).everything)(scope, receive, send), 30
        )
        await asyncio.sleep(0)
        return len(asyncio.all_tasks()) - 1

    assert asyncio.run(tasks_left()) == 0
    assert last in b"".join(sent).partition(b": keep-alive")[2]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": USER}),
        ("/v1/chat/completions", {"messages": USER, "stream": True}),
        ("/generate", {"inputs": "a"}),
    ],
)
@pytest.mark.parametrize(
    ("code", "status", "retry_after"), [(ErrorCode.OVERLOADED, 429, "1"), (ErrorCode.TIMED_OUT, 504, None)]
)
def test_a_full_queue_invites_a_retry_and_a_deadline_does_not(path, body, code, status, retry_after):
    response = post(ScriptedModel([HandrailError("Not now.", code)]), path, body)
    assert (response.status_code, response.headers.get("retry-after")) == (status, retry_after)


@pytest.mark.parametrize("before", [[], [Accepted()]])
def test_a_generation_that_fails_is_freed_without_the_collector(before):
    class Prompt(str): ...

    class Failing(GeneratorModel):
        async def answer(self, request):
            for event in before:
                yield event
            await asyncio.sleep(0.001)
            raise HandrailError("No.")

    async def is_freed():
        kept = weakref.ref(prompt := Prompt("a"))
        try:
            await collect(Failing(), [GenerationRequest(prompt)])
        except HandrailError:
            del prompt
        await asyncio.sleep(0.001)
        return kept() is None

    gc.disable()
    try:
        assert asyncio.run(is_freed())
    finally:
        gc.enable()
