import asyncio
import json
import struct

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorFault, TensorResult
from handrail.core.model import Catalog
from handrail.core.tensors import Tensor, pack_strings
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from tests.unit.protocols.invented import InventedModel, InventedRepository, post, signature, spec
from tests.unit.protocols.scripted import FOREVER

TEXT = signature(spec("text", "BYTES", 1), spec("limit", "INT32", 1, optional=True))


def says(text, is_last=False):
    return TensorResult((Tensor("text", "BYTES", (1,), pack_strings([text])),), is_last=is_last)


def events_of(response):
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]


def test_keys_become_inputs_or_parameters_wherever_they_stand():
    model = InventedModel(TEXT)
    body = {"id": "r1", "text": "čaj", "seed": 3, "parameters": {"limit": 7, "hot": 0.5}}
    assert post(model, "generate", json=body).text == (
        '{"id":"r1","limit":7,"model_name":"net","model_version":"1","text":"čaj"}'
    )
    assert model.requests[0].parameters == {"id": "r1", "seed": 3, "hot": 0.5}
    assert model.requests[0].takes_stream


@pytest.mark.parametrize(
    ("pattern", "value", "shape"),
    [
        ((-1, 1), 5, (1, 1)),
        ((-1, -1), [1, 2, 3], (1, 3)),
        ((-1, 2), [1, 2, 3, 4], (2, 2)),
        ((-1, -1, -1), [[1, 2], [3, 4]], (1, 2, 2)),
        ((-1,), [], (0,)),
    ],
)
def test_a_value_is_spread_over_the_models_shape(pattern, value, shape):
    model = InventedModel(signature(spec("x", "INT8", *pattern)))
    assert post(model, "generate", json={"x": value}).is_success
    assert model.requests[0].inputs[0].shape == shape


def test_an_answer_carries_its_parameters_and_bare_nan():
    scores = Tensor("x", "FP32", (1, 2), struct.pack("<2f", 1, float("nan")))
    model = InventedModel(TEXT, [TensorResult((scores,), {"cached": True})])
    assert post(model, "generate", json={}).text == (
        '{"cached":true,"model_name":"net","model_version":"1","x":[1.0,NaN]}'
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (["text"], "Expected `object`"),
        ({"text": 5}, "holds an integer"),
        ({"text": ["a", "b"]}, "2 values, which do not fill shape [1]"),
        ({"text": "a", "stop": ["b"]}, "'stop' must be a string"),
        ({"text": "a", "parameters": {"deep": {}}}, "'deep' must be a string"),
        ({"text": "a", "parameters": {"text": "b"}}, "'text' twice"),
        ({"text": "a", "id": 5}, "'id' must be a string"),
    ],
)
@pytest.mark.parametrize("action", ["generate", "generate_stream"])
def test_a_body_that_is_not_flat_or_does_not_fit_is_told_why(action, body, cause):
    response = post(InventedModel(TEXT), action, json=body)
    assert (response.status_code, cause in response.json()["error"]) == (400, True)


@pytest.mark.parametrize(
    ("script", "key", "text"),
    [
        ([says(b"a")], "text", "a"),
        ([], "error", "no response"),
        ([says(b"a"), says(b"b"), FOREVER], "error", "more than one response"),
    ],
)
def test_generate_needs_exactly_one_response(script, key, text):
    model = InventedModel(TEXT, script)
    response = post(model, "generate", json={})
    assert (response.status_code, model.open_streams) == (200, 0)
    assert text in response.json()[key]


@pytest.mark.parametrize(
    ("first", "status"),
    [
        (TensorFault("no", ErrorCode.INTERNAL), 400),
        (HandrailError("no", ErrorCode.USER_CODE), 400),
        (HandrailError("no", ErrorCode.UNAVAILABLE), 503),
    ],
)
def test_a_first_error_decides_a_streams_status_and_ends_the_work(first, status):
    model = InventedModel(TEXT, [first, FOREVER])
    response = post(model, "generate_stream", json={})
    assert (response.status_code, response.json(), model.open_streams) == (status, {"error": "no"}, 0)


def test_later_errors_are_events_and_only_a_raised_one_ends_the_stream():
    fault = TensorFault("line\n\ndata: two", ErrorCode.INTERNAL)
    script = [says(b"a\n\n"), fault, says(b"\xff"), says(b"b"), HandrailError("died"), says(b"never")]
    events = events_of(post(InventedModel(TEXT, script), "generate_stream", json={}))
    assert [event.get("text") for event in events] == ["a\n\n", None, None, "b", None]
    assert (events[1], events[4]) == ({"error": fault.message}, {"error": "died"})
    assert "not UTF-8" in events[2]["error"]


def test_a_stream_of_nothing_is_empty():
    assert events_of(post(InventedModel(TEXT, []), "generate_stream", json={})) == []


@pytest.mark.parametrize(
    ("action", "script"),
    [
        ("infer", [FOREVER]),
        ("generate", [FOREVER]),
        ("generate_stream", [FOREVER]),
        ("generate_stream", [says(b"a"), FOREVER]),
    ],
)
def test_a_hang_up_closes_a_silent_model_stream(action, script):
    model = InventedModel(TEXT, script)
    body = b'{"inputs": []}' if action == "infer" else b"{}"
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        if message.get("body"):
            sent.append(message)

    async def call():
        scope = {
            "type": "http",
            "query_string": b"",
            "method": "POST",
            "path": f"/v2/models/net/{action}",
            "headers": [],
        }
        application = AsgiApplication(build_application(Catalog([]), InventedRepository(model)).everything)
        answering = asyncio.create_task(application(scope, receive, send))
        while not (answering.done() or (model.open_streams and len(sent) == len(script) - 1)):
            await asyncio.sleep(0)
        assert answering.cancel()  # as the connection does
        ended, _ = await asyncio.wait([answering], timeout=30)
        assert (len(ended), len(model.requests), model.open_streams) == (1, 1, 0)

    asyncio.run(call())
