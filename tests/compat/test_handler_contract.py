"""What a handler written for Inference Endpoints counts on, and what its clients do."""

import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

import handrail
from handrail.core.limits import DEFAULT_LIMITS
from tests.support.servers import run_handrail, serve, write_files

FILES = {
    "echo/handler.py": """
        import argparse, asyncio, logging, os

        argparse.ArgumentParser().parse_args()

        class EndpointHandler:
            def __init__(self, any_name):
                self.folder = any_name
                logging.getLogger(__name__).info("an info line")
                logging.getLogger("httpx2").info("a request to the Hub")

            def __call__(self, data):
                if data.get("inputs") == "surroundings":
                    import sibling

                    awaited = asyncio.run(asyncio.sleep(0, 1))
                    return [self.folder, os.getcwd(), __name__, sibling.WORD, awaited]
                return data

        if __name__ == "__main__":
            raise SystemExit("the main block ran")
    """,
    "echo/sibling.py": "WORD = 'beside'",
    "legacy/pipeline.py": """
        class PreTrainedPipeline:
            def __init__(self, path=""):
                pass

            def __call__(self, data):
                if unused := sorted(set(data.get("parameters", {})) - {"max_new_tokens"}):
                    raise ValueError(f"cannot use {unused}")
                return [{"generated_text": data["inputs"].upper()}]
    """,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("handlers"), FILES)


@pytest.fixture(scope="module")
def server(root):
    with serve(root / "echo", f"shout={root / 'legacy'}") as server:
        yield server


def test_the_handler_is_loaded_as_in_the_vendors_container(server, root, pytestconfig):
    answer = server.client.post("/", json={"inputs": "surroundings"}).json()
    working_directory = str(pytestconfig.invocation_params.dir)
    assert answer == [str(root / "echo"), working_directory, "handler.EndpointHandler", "beside", 1]
    assert "an info line" in server.log
    assert "a request to the Hub" not in server.log


@pytest.mark.parametrize("path", ["/", "/predict", "/models/echo", "/models/echo/", "/models/echo/predict"])
def test_the_whole_body_arrives_and_the_answer_is_compact_json(server, path):
    body = '{"inputs":{"é":[1,2.5,null]},"parameters":null,"other":true}'.encode()
    response = server.client.post(path, content=body, headers={"content-type": "application/json"})
    assert (response.headers["content-type"], response.content) == ("application/json", body)


@pytest.mark.parametrize(
    "label", [None, "Application/JSON; charset=utf-8", "application/x-www-form-urlencoded"]
)
def test_json_is_read_under_the_labels_that_clients_give_it(server, label):
    headers = {"accept": "application/json, text/plain, */*"} | ({"content-type": label} if label else {})
    assert server.client.post("/", content='{"instances": []}', headers=headers).json() == {"instances": []}


def test_the_query_becomes_parameters_unless_the_body_has_its_own(server):
    url = "/?beams=1&beams=2&sample=true&temperature=0.5&offset=-1"
    parameters = {"beams": 2, "sample": True, "temperature": "0.5", "offset": "-1"}
    assert server.client.post(url, json={"inputs": 1}).json()["parameters"] == parameters
    assert server.client.post(url, json={"inputs": 1, "parameters": {}}).json()["parameters"] == {}


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "reason"),
    [
        ("/", b'{"inputs": ', {}, 400, "not valid JSON"),
        ("/", b"", {}, 400, "The body is empty"),
        ("/", b'{"text": "hi"}', {}, 400, "the key 'inputs'"),
        ("/", b'["inputs"]', {}, 400, "must be a JSON object"),
        ("/", b"\x89PNG", {"content-type": "image/png"}, 400, "The image is damaged"),
        ("/", b'{"inputs": 1}', {"accept": "image/png"}, 400, "answers in application/json"),
        ("/models/nothing", b'{"inputs": 1}', {}, 404, "this server has: echo, shout"),
        ("/nowhere", b"{}", {}, 404, "Not Found: POST /nowhere"),
        ("/health", b"{}", {}, 405, "Method Not Allowed"),
    ],
)
def test_a_bad_request_is_told_why_and_the_server_goes_on(server, path, body, headers, status, reason):
    response = server.client.post(path, content=body, headers=headers)
    assert response.status_code == status
    assert reason in response.json()["error"]
    assert server.client.post("/", json={"inputs": 1}).json() == {"inputs": 1}


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_may_reach_the_limit_but_not_pass_it(server, chunked):
    def post(size):
        body = b'{"inputs": 1}'.ljust(size)
        return server.client.post("/", content=iter([body]) if chunked else body)

    response = post(DEFAULT_LIMITS.max_body_bytes + 1)
    assert response.status_code == 413
    assert "64 MiB" in response.json()["error"]
    assert post(DEFAULT_LIMITS.max_body_bytes).json() == {"inputs": 1}


def test_inference_client_gets_text_and_the_handlers_own_error(server):
    with InferenceClient(f"{server.url}/models/shout", token="unused") as client:
        assert client.text_generation("quiet", max_new_tokens=2) == "QUIET"
        with pytest.raises(BadRequestError, match=r"cannot use \['seed'\]"):
            client.text_generation("quiet", seed=1)


def test_a_bare_file_is_a_target(root):
    result = run_handrail("run", root / "legacy" / "pipeline.py", "--prompt", "quiet")
    assert json.loads(result.stdout) == [{"generated_text": "QUIET"}]


def test_a_worker_runs_a_handler_with_only_the_standard_library(root, tmp_path):
    # Python imports sitecustomize after it has put the installed packages on the path.
    hide_packages = "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]"
    write_files(tmp_path, {"sitecustomize.py": hide_packages, "probe/handler.py": "import starlette"})
    (tmp_path / "handrail").symlink_to(handrail.__path__[0])
    flags = ["--env", f"PYTHONPATH={tmp_path}", "--prompt", "hi"]
    assert "No module named 'starlette'" in run_handrail("run", tmp_path / "probe", *flags).stderr
    assert run_handrail("run", root / "echo", *flags).stdout == '{"inputs":"hi"}\n'
