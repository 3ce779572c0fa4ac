"""Agents' clients against a published model that calls tools, on a server with keys."""

import json
import subprocess
import sys

import pytest

from tests.support import agent_clients
from tests.support.chat_clients import QUESTION
from tests.support.servers import serve, write_files

MODEL = "granite-4.0-350m"
SETTINGS = f"""
    version = 1

    [[keys]]
    name = "ada"
    secret = "ada-secret"
    models = ["{MODEL}"]

    [[keys]]
    name = "bob"
    secret = "bob-secret"

    [[keys]]
    name = "eve"
    secret = "eve-secret"
    models = ["another"]

    [[models]]
    target = "ibm-granite/{MODEL}"
"""
MESSAGE = {"model": MODEL, "messages": [QUESTION], "max_tokens": 1}
RESPONSE = {"model": MODEL, "input": [QUESTION], "max_output_tokens": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("agents"), {"models.toml": SETTINGS})
    with serve(folder / "models.toml") as server:
        yield server


def send(server, name, path, body=None, method="POST"):
    return server.client.request(method, path, json=body, headers={"x-api-key": f"{name}-secret"})


def test_each_client_streams_a_tool_round_trip(server, pytestconfig):
    command = [sys.executable, "-m", agent_clients.__name__, server.url, MODEL, "ada-secret"]
    got = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=300))
    assert len(got) == 3
    for cities, pieces, answer in got.values():
        assert (cities, "".join(pieces)) == (["Oslo"], '{"city": "Oslo"}')
        assert len(pieces) > 3
        assert "snow" in answer.lower()
    assert got["with_openai"] == got["with_anthropic"]  # they make the same prompts


def test_a_count_of_tokens_is_that_of_the_generation(server):
    counted = send(server, "ada", "/v1/messages/count_tokens", MESSAGE).json()["input_tokens"]
    usage = send(server, "ada", "/v1/messages", MESSAGE).json()["usage"]
    assert counted == usage["input_tokens"] + usage["cache_read_input_tokens"] > 10
    assert send(server, "ada", "/v1/responses/input_tokens", RESPONSE).json()["input_tokens"] == counted


def test_a_key_reaches_only_its_own_models_and_responses(server):
    for path, body in [
        ("/v1/messages", MESSAGE),
        ("/v1/messages/count_tokens", MESSAGE),
        ("/v1/responses", RESPONSE),
        ("/v1/responses/input_tokens", RESPONSE),
    ]:
        for prefix in ("", f"/models/{MODEL}"):
            assert [send(server, name, prefix + path, body).status_code for name in ("eve", "no")] == [
                404,
                401,
            ]
    assert send(server, "no", "/v1/messages", MESSAGE).json()["error"]["type"] == "authentication_error"

    stored = send(server, "ada", "/v1/responses", RESPONSE).json()
    for name, status in (("bob", 404), ("ada", 200)):
        for path, body, method in [
            ("", RESPONSE | {"previous_response_id": stored["id"]}, "POST"),
            ("", RESPONSE | {"input": [QUESTION, {"id": stored["output"][0]["id"]}, QUESTION]}, "POST"),
            (f"/{stored['id']}", None, "GET"),
            (f"/{stored['id']}", None, "DELETE"),
        ]:
            assert send(server, name, f"/v1/responses{path}", body, method).status_code == status
