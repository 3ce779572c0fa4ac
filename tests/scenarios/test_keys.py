"""Keys with names and rights, on every route and gRPC method that a server registers.

Red and blue are two tenants. A route that `ROUTES` or `METHODS` lacks fails a test, until it has a row.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import message_factory

from handrail.core.model import Catalog
from handrail.protocols.grpc.service import InferenceService
from handrail.schemas.messages import service_descriptor
from handrail.server.application import build_application
from tests.support.checkpoints import save_adapter
from tests.support.fallbacks import save_tiny
from tests.support.servers import serve, write_files
from tests.support.triton_repositories import TENSORS, request_body, write_ensemble, write_model

SETTINGS = """
    model-control-mode = "explicit"
    load-model = "*"
    model-repository = "./repository"
    http-header-forward-pattern = ".*"
    grpc-header-forward-pattern = ".*"

    [[models]]
    target = "./red-chat"
    lora = { red-lora = "./adapter" }
    allow-lora-changes = true

    [[models]]
    target = "./blue-app"

    [[keys]]
    name = "root"
    secret = "sk-admin"
    admin = true

    [[keys]]
    name = "team"
    secret-env = "TEAM_KEY"

    [[keys]]
    name = "r"
    secret-file = "r.txt"
    models = ["red-chat", "red-net", "red-lora"]

    [[keys]]
    name = "b"
    secret = "sk-blue"
    models = ["blue-app", "blue-net", "router", "batcher", "chain"]
"""
HANDLER = """
    import os

    class EndpointHandler:
        def __init__(self, path): ...

        def __call__(self, data):
            return dict(os.environ) if data.get("inputs") == "environment" else "blue-app"
"""
# Its input is an order and a model's name.
ROUTER = """
    import numpy as np
    import triton_python_backend_utils as pb

    def obey(request):
        order, name = request.inputs()[0].as_numpy().item().decode().split()[:2]
        if order == "call":
            inputs = [pb.Tensor("IN", np.array([""], object))]
            reply = pb.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=[]).exec()
            return reply.error().message() if reply.has_error() else reply.output_tensors()[0].as_numpy()[0]
        try:
            return request.parameters() if order == "show" else str(getattr(pb, order)(name))
        except pb.TritonModelException as error:
            return str(error)

    class TritonPythonModel:
        def execute(self, requests):
            answers = [np.full(one.inputs()[0].shape(), obey(one), object) for one in requests]
            return [pb.InferenceResponse([pb.Tensor("OUT", one)]) for one in answers]
"""
IN_PAIRS = """max_batch_size: 2
dynamic_batching { preferred_batch_size: 2 max_queue_delay_microseconds: 60000000 }"""

ADMINS, TENANTS = ("sk-unnamed", "sk-admin"), {"sk-red": "blue-", "sk-blue": "red-"}  # with what is hidden
NAMES = ("red-chat", "red-lora", "red-net", "blue-app", "blue-net")
ABSENT = "absent"

OPEN, ADMIN, ALL_MODELS = "needs no key", "needs an admin", "needs a key for all models"
CLOSED = "needs a flag that this server lacks; test_model_changes.py has it"
IDLE = "answers no key with 200 here"
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
TGI = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
# By the route, less its prefix for one model: its rule, or the body with which some model answers 200.
ROUTES = {
    "GET (/|/health|/ping|/v2/health/(live|ready)|/ui/?|/ui/{file})": OPEN,
    "GET /metrics": ALL_MODELS,
    "POST /v2/repository/models/{name}/(un)?load": ADMIN,
    "POST /v1/(un)?load_lora_adapter": ADMIN,
    "(GET|PUT|DELETE|POST) /admin/models.*": CLOSED,
    "GET (|/info|/ready|/config|/stats|/v2|/v2/models/stats|/ui/state|/v1/models(/{id:path})?)": {},
    "POST /v2/repository/index": {},
    "POST (|/|/predict|/invocations|/generate|/generate_stream|/tokenize)": TGI,
    "POST /vertex": {"instances": [TGI]},
    "POST (/chat_tokenize|/v1/chat/completions|/v1/messages(/count_tokens)?)": CHAT | {"model": ABSENT},
    "POST /v1/completions": {"model": ABSENT, "prompt": "a", "max_tokens": 1},
    "POST /v1/responses(/input_tokens)?": {"model": ABSENT, "input": "a", "max_output_tokens": 1},
    "(GET|DELETE) /v1/responses/{id}": IDLE,  # test_agent_clients.py has stored ones
    "GET /openapi.json": {},
    "POST /infer": request_body(),
    "(GET|POST) /v2/(system|cuda)sharedmemory.*/(status|unregister)": {},
    "(GET|POST) (/v2/.*/register|/v2/logging|(/v2)?/trace/setting|/v1/embeddings)": IDLE,
    "POST (/embed|(/v[12])?/rerank|/v1/audio/trans(crip|la)tions)": IDLE,  # test_pipeline_routes.py has them
}
METHODS = {
    "ServerLive|ServerReady|Check": OPEN,
    "RepositoryModel(Load|Unload)": ADMIN,
    "ServerMetadata|Model(Ready|Metadata|Config|Statistics|Infer|StreamInfer)|RepositoryIndex": {},
    "(System|Cuda)SharedMemory(Status|Unregister)": {},
    "(System|Cuda)SharedMemoryRegister|TraceSetting|LogSettings": IDLE,
}
ID_OR_TIME = re.compile("[0-9a-f]{8,}")
ONE_MODEL = re.compile("^(/v2)?/models/{name}(/versions/{version})?")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    write_files(folder, {"site.toml": SETTINGS, "r.txt": "\ufeffsk-red\r\n", "blue-app/handler.py": HANDLER})
    save_adapter(
        save_tiny(folder / "red-chat"), folder / "adapter", target_modules=["c_attn"], fan_in_fan_out=True
    )
    write_files(folder, {"red-chat/chat_template.jinja": "{{ messages[0].content }}"})
    for name in ("red-net", "blue-net", "inner"):
        write_model(folder / "repository" / name)
    for name, config in (("router", ""), ("batcher", IN_PAIRS)):
        write_files(folder / "repository" / name, {"config.pbtxt": TENSORS + config, "1/model.py": ROUTER})
    write_ensemble(folder / "repository/chain", "inner", "router")
    with serve(folder / "site.toml", env={"HANDRAIL_API_KEY": "sk-unnamed", "TEAM_KEY": "sk-team"}) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def rule_in(table, name):
    rules = [rule for pattern, rule in table.items() if re.fullmatch(pattern, name)]
    assert len(rules) == 1, f"say in this file's table who may call '{name}'"
    return rules[0]


def check_rights(call, rule, subject):
    """`call(key, model)` gives HTTP's status and the answer's text."""
    strangers = {call(key, ABSENT)[0] for key in ("", "sk-wrong")}
    assert strangers == {200 if rule == OPEN else 401}, subject
    refused = {ADMIN: {"sk-team", *TENANTS}, ALL_MODELS: set(TENANTS)}.get(str(rule), set())
    statuses = {key: call(key, ABSENT)[0] for key in (*ADMINS, "sk-team", *TENANTS)}
    refused = set(statuses) if rule == CLOSED else refused
    assert {key for key in statuses if statuses[key] in (401, 403)} == refused, subject
    for key, hidden in TENANTS.items():
        status, text = call(key, ABSENT)
        assert hidden not in text, subject
        assert "inner" not in text, subject
        for name in (name for name in NAMES if name.startswith(hidden)):
            other_status, other_text = call(key, name)
            assert other_status == status, subject
            assert ID_OR_TIME.sub("", other_text.replace(name, ABSENT)) == ID_OR_TIME.sub("", text), subject
    if isinstance(rule, dict):  # so the request was one that a model would have answered
        assert any(call(key, name)[0] == 200 for key in TENANTS for name in NAMES), subject


def test_every_http_route_holds_each_key_to_its_rights(server):
    router = build_application(Catalog(), SimpleNamespace()).everything.router
    for method, path in [(method, route.path) for *_, route in router._routes for method in route.methods]:
        rule = rule_in(ROUTES, f"{method} {ONE_MODEL.sub('', path)}")
        if rule == OPEN and "{name}" in path:
            rule = {}
        elif path.startswith("/v2/models") and "/generate" in path:
            rule = {"IN": ""}

        def call(key, name, method=method, path=path, rule=rule):
            url = re.sub("{(name|id|id:path)}", name, path).format(version=1, region="r", file="icon.svg")
            body = rule if isinstance(rule, dict) and method == "POST" else {}
            body = body | {"model": name} if "model" in body else body
            reply = server.client.request(
                method, url, json=body or None, headers=bearer(key), follow_redirects=True
            )
            return reply.status_code, reply.text

        check_rights(call, rule, f"{method} {path}")


def call_grpc(channel, path, metadata, name, text=b""):
    service, _, method = path[1:].partition("/")
    methods = service_descriptor(service).methods_by_name
    described = methods[method if method in methods else "ServerLive"]  # the refused have no messages here
    request, response = map(message_factory.GetMessageClass, (described.input_type, described.output_type))
    message = request(**{field: name for field in ("name", "model_name") if hasattr(request(), field)})
    if "Infer" in method:
        message.inputs.add(name="IN", datatype="BYTES", shape=[1]).contents.bytes_contents.append(text)
    replies = channel.stream_stream(path, request.SerializeToString, response.FromString)
    try:
        return 200, str(list(replies(iter([message]), metadata=list(metadata.items()), timeout=60)))
    except grpc.RpcError as error:
        statuses = {grpc.StatusCode.UNAUTHENTICATED: 401, grpc.StatusCode.PERMISSION_DENIED: 403}
        return statuses.get(error.code(), error.code()), error.details()


def test_every_grpc_method_holds_each_key_to_its_rights(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        for path, method in InferenceService(SimpleNamespace(), None).methods().items():

            def call(key, name, path=path):
                return call_grpc(channel, path, bearer(key), name)

            check_rights(call, rule_in(METHODS, method.name), path)


def test_a_limited_key_sees_a_server_of_its_own_models(server):
    def names(key, path, rows, field="name"):
        return {row[field] for row in server.client.get(path, headers=bearer(key)).json()[rows]}

    assert names("sk-red", "/v1/models", "data", "id") == {"red-chat", "red-lora"}
    assert names("sk-red", "/ui/state", "models") == {"red-chat", "red-net"}
    assert names("sk-team", "/ui/state", "models") >= {"red-chat", "blue-app", "inner"}
    for key, first in (("sk-team", "red-chat"), ("sk-blue", "blue-app")):
        assert server.client.get("/info", headers=bearer(key)).json()["model_id"] == first
    assert (
        "lists 'red-lora', which is no model here; it is an adapter, and comes with 'red-chat'" in server.log
    )


def order(server, key, text, model="router", headers=None):
    body = request_body()
    body["inputs"][0] |= {"data": [text], "shape": [1, 1] if model == "batcher" else [1]}
    reply = server.client.post(f"/v2/models/{model}/infer", json=body, headers=headers or bearer(key))
    assert reply.status_code == 200, reply.text
    return reply.json()["outputs"][0]["data"][0]


@pytest.mark.parametrize("model", ["router", "chain"])
def test_a_models_own_calls_have_the_rights_of_its_client(server, model):
    """The ensemble's first step is a model that the key does not list."""
    assert "red-net:" in order(server, "sk-team", "call red-net", model)
    assert "blue-net:" in order(server, "sk-blue", "call blue-net", model)
    refusal = order(server, "sk-blue", "call red-net", model)
    assert "not among the models" in refusal
    assert refusal.replace("red-net", ABSENT) == order(server, "sk-blue", f"call {ABSENT}", model)
    readiness = [order(server, key, "is_model_ready red-net", model) for key in ("sk-team", "sk-blue")]
    assert readiness == ["True", "False"]
    for change in ("load_model", "unload_model"):
        assert "for inference only" in order(server, "sk-team", f"{change} blue-net", model)


@pytest.mark.parametrize(
    ("callee", "answer"), [("blue-net", "blue-net:"), ("red-net", "not among the models")]
)
def test_a_batch_of_several_keys_has_the_rights_that_they_share(server, callee, answer):
    with ThreadPoolExecutor() as pool:
        answers = pool.map(
            lambda key: order(server, key, f"call {callee}", "batcher"), ("sk-admin", "sk-blue")
        )
        assert [answer in one for one in answers] == [True, True]


def test_an_admin_and_an_unnamed_key_change_models_and_adapters(server):
    for key in ADMINS:
        assert order(server, key, "load_model blue-net") == "None"
    folder = server.process.args[server.process.args.index("serve") + 1].removesuffix("site.toml")
    adapter = {"lora_name": "red-new"}
    for key, path, body in (
        ("sk-admin", "/v1/load_lora_adapter", adapter | {"lora_path": f"{folder}adapter"}),
        ("sk-unnamed", "/v1/unload_lora_adapter", adapter),
    ):
        assert server.client.post(path, json=body, headers=bearer(key)).status_code == 200


def test_a_secret_may_come_as_x_api_key_and_reaches_no_model(server):
    headers = {"x-api-key": "sk-blue", "x-colour": "teal"}
    with grpc.insecure_channel(server.grpc_address) as channel:
        over_grpc = call_grpc(
            channel, "/inference.GRPCInferenceService/ModelInfer", headers, "router", b"show all"
        )
    for seen in (order(server, "", "show all", headers=headers), over_grpc[1]):
        assert ("teal" in seen, "sk-" in seen) == (True, False)
    assert "gateway" in order(server, "", "show all", headers=bearer("sk-blue") | {"x-api-key": "gateway"})
    variables = server.client.post(
        "/", json={"inputs": "environment"}, headers=headers | bearer("gateway")
    ).json()
    assert ("PATH" in variables, {"TEAM_KEY", "HANDRAIL_API_KEY"} & set(variables)) == (True, set())
    assert server.client.get("/info", headers={"x-api-key": "sk-wrong"}).status_code == 401
    assert "sk-" not in server.log
