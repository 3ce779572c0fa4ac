"""A server with keys, TLS and a JSON log, through the clients that people use."""

import http.client
import json
import ssl
import threading

import grpc
import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton
import trustme
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from tests.support.servers import run_handrail, serve, wait_until, write_files

KEY, OTHER_KEY = "sk-first-0123", "sk-second-4567"
BEARER = {"authorization": f"Bearer {KEY}"}
SERVICE = "/inference.GRPCInferenceService"

FILES = {
    "talker/handler.py": """
        import os

        class EndpointHandler:
            def __init__(self, path): ...

            def __call__(self, data):
                if data["inputs"] == "fail":
                    raise ValueError("it broke")
                if data["inputs"] == "environment":
                    return list(os.environ.values())
                if "say" in data:
                    print(data["say"])
                return "done"
    """,
    "nosy/config.pbtxt": """
        backend: "python"
        input { name: "IN" data_type: TYPE_INT32 dims: 1 }
        output { name: "SEEN" data_type: TYPE_STRING dims: 1 }
    """,
    "nosy/1/model.py": """
        import numpy as np
        import triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                seen = [np.array([request.parameters()], object) for request in requests]
                return [pb.InferenceResponse([pb.Tensor("SEEN", one)]) for one in seen]
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("access"), FILES)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
def trust(folder):
    return ssl.create_default_context(cafile=folder / "ca.pem")


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--metrics-port=0"]
    flags += ["--log-format=json", "--access-log", "--cors-origin=https://app.example"]
    flags += ["--http-header-forward-pattern=.*", "--grpc-header-forward-pattern=.*"]
    keys = {"HANDRAIL_API_KEY": f"{KEY} {OTHER_KEY}"}
    with serve(folder / "talker", folder / "nosy", *flags, env=keys) as server:
        yield server


@pytest.fixture
def client(server, trust):
    with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as client:
        yield client


@pytest.fixture
def channel(server, folder):
    credentials = grpc.ssl_channel_credentials((folder / "ca.pem").read_bytes())
    with grpc.secure_channel(server.grpc_address, credentials) as channel:
        yield channel


def entries(server):
    return [json.loads(line) for line in server.log.rpartition("\n")[0].splitlines()]


def wait_for_entry(server, **fields):
    return wait_until(lambda: [one for one in entries(server) if fields.items() <= one.items()], 10)[0]


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", "Bearer nope", f"Bearer {KEY}x", f"Basic {KEY}", KEY]
)
def test_only_a_right_key_gets_in(server, client, authorization):
    headers = {"authorization": authorization}
    paths = ["/info", "/v2", "/metrics", "/v2/models/nosy/ready", "/no/such/route", server.metrics_url]
    refusals = [client.get(path, headers=headers) for path in paths]
    refusals += [client.post(path, headers=headers, json={"inputs": "x"}) for path in ("/", "/health")]
    for refusal in refusals:
        assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")
        assert "API key" in refusal.json()["error"]
        assert refusal.headers["x-request-id"]
    for accepted in (f"Bearer {KEY}", f"bearer  {OTHER_KEY}"):
        assert client.post("/", headers={"authorization": accepted}, json={"inputs": "x"}).json() == "done"


def test_health_probes_need_no_key(client):
    paths = ["/", "/health", "/ping", "/v2/health/live", "/v2/health/ready"]
    assert {client.get(path).status_code for path in paths} == {200}


def test_a_refusal_does_not_wait_for_the_body(server, trust):
    connection = http.client.HTTPSConnection(server.url.removeprefix("https://"), context=trust, timeout=10)
    connection.request("POST", "/", headers={"content-length": "1000", "expect": "100-continue"})
    with connection.getresponse() as response:
        assert (response.status, response.headers["connection"]) == (401, "close")
    connection.close()


def test_openais_client(server, trust):
    def models(key):
        transport = openai.DefaultHttpxClient(verify=trust, trust_env=False)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, http_client=transport) as client:
            return client.models.list()

    assert models(KEY).object == "list"
    with pytest.raises(openai.AuthenticationError) as refusal:
        models("wrong")
    assert refusal.value.code == "invalid_api_key"


def test_tritons_client(server, folder):
    tensor = triton.InferInput("IN", [1], "INT32").set_data_from_numpy(np.array([1], np.int32))
    authority = str(folder / "ca.pem")
    with triton.InferenceServerClient(server.grpc_address, ssl=True, root_certificates=authority) as client:
        assert (client.is_server_live(), client.is_server_ready()) == (True, True)
        with pytest.raises(InferenceServerException, match=r"UNAUTHENTICATED.*API key"):
            client.infer("nosy", [tensor])
        seen = client.infer("nosy", [tensor], headers=BEARER | {"x-team": "blue"}).as_numpy("SEEN")[0]
    assert (b"blue" in seen, KEY.encode() in seen) == (True, False)


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer", "ModelReady", "NoSuchMethod"])
def test_grpc_refuses_before_any_message(channel, method):
    ended = threading.Event()
    metadata = [("authorization", "Bearer wrong"), ("x-request-id", f"grpc-{method}")]
    call = channel.stream_stream(f"{SERVICE}/{method}")(iter(ended.wait, True), metadata=metadata, timeout=10)
    code = call.code()
    ended.set()
    assert code is grpc.StatusCode.UNAUTHENTICATED
    assert ("x-request-id", f"grpc-{method}") in call.trailing_metadata()


def test_a_grpc_call_has_an_id_a_line_and_a_count(server, channel, client):
    _, call = channel.unary_unary(f"{SERVICE}/ServerMetadata").with_call(b"", metadata=[*BEARER.items()])
    with pytest.raises(grpc.RpcError):
        channel.unary_unary(f"{SERVICE}/ModelConfig")(b"\xff", metadata=[*BEARER.items()])
    entry = wait_for_entry(server, request_id=dict(call.trailing_metadata())["x-request-id"])
    assert (entry["path"], entry["status"], entry["client"]) == ("ServerMetadata", "OK", "127.0.0.1")
    wait_for_entry(server, path="ModelConfig", level="WARNING")
    families = text_string_to_metric_families(client.get(server.metrics_url, headers=BEARER).text)
    counts = {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}
    assert counts["handrail_grpc_requests_total", "ServerMetadata", "OK"] == 1
    assert counts["handrail_grpc_errors_total", "ModelConfig", "INVALID_ARGUMENT"] == 1


def test_the_key_reaches_no_model(client):
    assert KEY not in client.post("/", headers=BEARER, json={"inputs": "environment"}).text
    body = {"inputs": [{"name": "IN", "shape": [1], "datatype": "INT32", "data": [1]}]}
    seen = client.post("/v2/models/nosy/infer", headers=BEARER | {"x-team": "blue"}, json=body).text
    assert ("blue" in seen, KEY in seen) == (True, False)


def test_a_listed_origin_can_ask_first_and_read_a_refusal(client):
    origin = {"origin": "https://app.example"}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-a"}
    preflight, refusal = client.options("/", headers=origin | asked), client.post("/", headers=origin)
    assert (preflight.status_code, refusal.status_code) == (204, 401)
    assert preflight.headers["access-control-allow-headers"] == "authorization, x-a"
    assert {one.headers["access-control-allow-origin"] for one in (preflight, refusal)} == {origin["origin"]}
    other = client.options("/", headers={"origin": "https://other.example"} | asked)
    assert (other.status_code, "access-control-allow-origin" in other.headers) == (401, False)


def test_the_whole_log_is_json_and_holds_no_secret(server, client):
    client.post(
        "/?token=in-the-query", headers=BEARER, json={"inputs": "a private prompt", "say": "hi \x1b[2J"}
    )
    client.post("/", headers=BEARER | {"x-request-id": "trace-7"}, json={"inputs": "fail"})
    assert wait_for_entry(server, request_id="trace-7", level="WARNING")["status"] == 400
    assert wait_for_entry(server, model="talker", level="ERROR")["traceback"].endswith("ValueError: it broke")
    wait_for_entry(server, model="talker", message="hi \x1b[2J")
    assert any(entry["message"].startswith("Ready at https://") for entry in entries(server))
    assert not [text for text in (KEY, "in-the-query", "a private prompt", "\x1b") if text in server.log]


def test_a_client_without_tls_fails_alone(server, client):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{server.url.replace('https', 'http')}/health", trust_env=False)
    with grpc.insecure_channel(server.grpc_address) as channel, pytest.raises(grpc.RpcError):
        channel.unary_unary(f"{SERVICE}/ServerLive")(b"", timeout=10)
    assert client.get("/health", headers={"x-request-id": "after-plain"}).status_code == 200
    wait_for_entry(server, request_id="after-plain")


@pytest.mark.parametrize("route", ["", "/ModelInfer", "/ModelStreamInfer"])
def test_bench_brings_the_key_and_trusts_the_authority(server, folder, route):
    url = f"grpcs://{server.grpc_address}{route}" if route else server.url
    variables = {"SSL_CERT_FILE": str(folder / "ca.pem"), "HANDRAIL_API_KEY": KEY}
    result = run_handrail("bench", url, "--model=nosy", "--requests=2", env=variables)
    assert (result.returncode, "2 requests succeeded" in result.stdout) == (0, True), result.stderr


def test_bench_says_that_it_lacks_the_key(server, folder):
    result = run_handrail("bench", server.url, env={"SSL_CERT_FILE": str(folder / "ca.pem")})
    assert "answers 401; give its key with --api-key" in result.stderr


def test_by_default_a_foreign_page_is_refused_and_only_failures_are_logged(folder):
    with serve(folder / "talker") as server:
        body = json.dumps({"inputs": "x", "say": "\x1b[2Jwiped \x1b[31mred\nforged"})
        accepted = server.client.post("/", content=body, headers={"content-type": "application/json"})
        refused = server.client.post("/a%0Ab", content=body, headers={"origin": "https://other.example"})
        assert (accepted.status_code, refused.status_code) == (200, 403)
        server.wait_for_log(rf"WARNING POST /a%0Ab 403 .* request_id={refused.headers['x-request-id']}\n", 10)
        server.wait_for_log(r"\[talker\] \\x1b\[2Jwiped red\n\[talker\] forged\n", 10)
        assert accepted.headers["x-request-id"] not in server.log


def test_hugging_faces_client_and_a_json_log_with_no_triton_model(folder):
    with serve(folder / "talker", "--api-key", KEY, "--log-format=json") as server:
        with pytest.raises(Exception, match="The API key is wrong"):
            InferenceClient(server.url, token="wrong").text_classification("fail")
        with pytest.raises(Exception, match="it broke"):
            InferenceClient(server.url, token=KEY).text_classification("fail")
        wait_for_entry(server, status=401)


def test_a_failure_to_start_is_json_too():
    result = run_handrail("serve", "m", "--log-format=json", "--tls-cert=c.pem")
    assert json.loads(result.stderr)["level"] == "ERROR"
