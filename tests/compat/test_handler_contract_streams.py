"""Handlers that are coroutines or generators."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import TextGenerationError

from handrail.core.backlog import MAX_UNREAD_BYTES
from tests.support.servers import run_handrail, serve, wait_until, write_files

HANDLER = """
    import asyncio, time
    from pathlib import Path

    class EndpointHandler:
        def __init__(self, path):
            self.folder = Path(path)
            self.loops = set()

        def __call__(self, data):
            return getattr(self, data["inputs"])(**data.get("parameters", {}))

        def plain(self):
            return asyncio.run(asyncio.sleep(0, "plain"))

        async def count_loops(self):
            self.loops.add(await asyncio.sleep(0, asyncio.get_running_loop()))
            return len(self.loops)

        async def cancel_itself(self):
            raise asyncio.CancelledError

        def items(self, values):
            for value in values:
                if value == "raise":
                    raise ValueError("it broke")
                yield value

        async def async_items(self, values):
            for value in self.items(values):
                yield await asyncio.sleep(0, value)

        async def awaited_items(self, values):
            return self.items(values)

        def tokens(self, **_):
            return self.items([{"token": {"text": "a"}}, {"token": {"text": "b"}}, "raise"])

        def endless(self, mark, size=1):
            try:
                while True:
                    yield "x" * size
                    time.sleep(0.005)
            finally:
                (self.folder / mark).touch()

        async def never_again(self, mark):
            try:
                yield "x"
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                (self.folder / mark).touch()

        async def never_awaits(self, mark):
            for value in self.endless(mark):
                yield value
"""
GENERATORS = ["items", "async_items", "awaited_items"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("streams"), {"handler.py": HANDLER})


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


def tell(server, action, headers=None, **parameters):
    return server.client.post("/", json={"inputs": action, "parameters": parameters}, headers=headers)


def open_stream(server, action, **parameters):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/", json.dumps({"inputs": action, "parameters": parameters}))
    return closing(connection)


def gauges(server):
    lines = server.client.get("/metrics").text.splitlines()
    values = dict(line.split() for line in lines if line.startswith("inf_"))
    return float(values["inf_batch_current_size"]), float(values["inf_queue_size"])


def test_coroutines_share_one_loop_which_leaves_asyncio_run_usable(server):
    assert [tell(server, name).json() for name in ("count_loops", "plain", "count_loops")] == [1, "plain", 1]


def test_a_cancelled_coroutine_fails_only_its_request(server):
    response = tell(server, "cancel_itself")
    assert (response.status_code, response.json()) == (400, {"error": "CancelledError"})


@pytest.mark.parametrize("action", GENERATORS)
@pytest.mark.parametrize(
    ("values", "text"),
    [
        (["a\nb", {"é": 1e-7}, None], 'data: "a\\nb"\n\ndata: {"é":1e-7}\n\ndata: null\n\n'),
        ([], ""),
        ([1, "raise", 2], 'data: 1\n\ndata: {"error":"it broke"}\n\n'),
    ],
)
def test_each_item_is_an_event(server, action, values, text):
    response = tell(server, action, values=values)
    assert (response.status_code, response.text) == (200, text)
    assert response.headers["content-type"].startswith("text/event-stream")


@pytest.mark.parametrize("action", GENERATORS)
def test_a_failure_before_the_first_item_is_a_400(server, action):
    response = tell(server, action, values=["raise"])
    assert (response.status_code, response.json()) == (400, {"error": "it broke"})


@pytest.mark.parametrize(
    ("accept", "status"), [("text/event-stream", 200), ("application/json", 200), ("image/png", 400)]
)
def test_a_stream_goes_to_a_client_that_accepts_events_or_json(server, accept, status):
    assert tell(server, "items", {"accept": accept}, values=[1]).status_code == status


def test_a_yielded_error_is_counted(server, folder):
    tell(server, "items", values=[1, {"error": "soft"}])
    assert (
        f'handrail_returned_errors_total{{model="{folder.name}"}} 1.0' in server.client.get("/metrics").text
    )


def test_inference_client_reads_tokens_and_then_the_error(server):
    with InferenceClient(server.url, token="unused") as client:
        tokens = client.text_generation("tokens", stream=True)
        assert [next(tokens), next(tokens)] == ["a", "b"]
        with pytest.raises(TextGenerationError, match="it broke"):
            next(tokens)


@pytest.mark.parametrize("action", ["endless", "never_again", "never_awaits"])
def test_a_stream_holds_the_handler_until_its_client_leaves_and_is_then_closed(server, folder, action):
    with ThreadPoolExecutor(1) as pool:
        with open_stream(server, action, mark=action) as connection, connection.getresponse() as response:
            assert response.readline() == b'data: "x"\n'
            queued = pool.submit(tell, server, "plain")
            wait_until(lambda: gauges(server) == (1, 1))
            assert not (folder / action).exists()
        assert queued.result().json() == "plain"
    assert (folder / action).exists()
    assert gauges(server) == (0, 0)


def test_a_client_that_stops_reading_is_cut_off_and_frees_the_handler(server):
    with open_stream(server, "endless", mark="stalled", size=2**20) as connection:
        response = connection.getresponse()
        assert tell(server, "plain").json() == "plain"
        text = response.read()
    assert MAX_UNREAD_BYTES < len(text) < 1.1 * MAX_UNREAD_BYTES
    assert text.endswith(
        b'x"\n\ndata: {"error":"The model is more than 256 MiB of responses ahead of its caller."}\n\n'
    )


def test_run_prints_a_line_for_each_item_and_fails_with_the_stream(folder):
    body = json.dumps({"inputs": "items", "parameters": {"values": ["a", {"b": 1}, "raise"]}})
    result = run_handrail("run", folder, "--data", body)
    assert (result.returncode, result.stdout) == (1, '"a"\n{"b":1}\n')
    assert "error: it broke" in result.stderr
