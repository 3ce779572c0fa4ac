"""`/openapi.json` against the routes and bodies that a server takes."""

import re

import pytest
from jsonschema import Draft202012Validator
from starlette.testclient import TestClient

from handrail.core.model import Catalog
from handrail.server.application import build_application
from handrail.server.asgi import AsgiApplication
from handrail.server.openapi import OPERATIONS
from tests.unit.protocols.invented import InventedRepository
from tests.unit.protocols.scripted import USER, ScriptedModel

TOOL = {"type": "function", "name": "weather"}


@pytest.fixture(scope="module")
def client():
    application = build_application(Catalog([ScriptedModel()]), InventedRepository())
    client = TestClient(AsgiApplication(application.everything))
    yield client
    client.close()


def test_the_routes_are_those_of_the_server(client):
    paths = client.get("/openapi.json").json()["paths"]
    for name, operation in OPERATIONS.items():
        method, path = name.split()
        assert paths[path][method.lower()]["summary"] == operation.summary
    for_one = paths["/models/{name}/v1/responses/{id}"]["delete"]
    assert [parameter["name"] for parameter in for_one["parameters"]] == ["name", "id"]
    assert for_one["summary"] == paths["/v1/responses/{id}"]["delete"]["summary"]
    assert (paths["/health"]["get"]["security"], "security" in for_one) == ([], False)
    assert not [path for path in paths if re.search("/ui|:|logging", path)]


@pytest.mark.parametrize(
    ("path", "body", "spoilt"),
    [
        ("/v1/chat/completions", {"messages": USER}, {"temperature": -1}),
        ("/v1/responses", {"input": USER, "tools": [TOOL]}, {"tools": [TOOL | {"name": "two words"}]}),
        ("/v1/responses", {"input": "Hi", "truncation": "disabled"}, {"background": True}),
        ("/v1/messages", {"messages": USER, "max_tokens": 1}, {"container": "c"}),
        ("/generate", {"inputs": "Hi"}, {"inputs": ""}),
    ],
)
def test_a_schema_takes_what_the_route_takes(client, path, body, spoilt):
    answer = client.get("/openapi.json")
    assert r"\\Z" not in answer.text
    document = answer.json()
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": document["components"]})
    validator.validate(body)
    assert client.post(path, json=body).status_code == 200
    assert not validator.is_valid(body | spoilt)
    assert client.post(path, json=body | spoilt).status_code in (400, 422)
