"""What a `model.py` sees of the server, and what its client sees when it misbehaves."""

import json
import re

import httpx
import pytest

from tests.support.servers import run_handrail, serve, wait_until, write_files

CONFIG = """
    input { name: "ACT" data_type: TYPE_STRING dims: 1 }
    output { name: "SEEN" data_type: TYPE_STRING dims: 1 }
    parameters { key: "greeting" value: { string_value: "hello" } }
"""

ACTOR = """
    import asyncio, json, logging, os, sys, threading, time
    import numpy as np
    import triton_python_backend_utils as pb_utils
    import beside_config, beside_model
    from . import beside_model as relative

    FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    def say(value, **options):
        seen = pb_utils.Tensor("SEEN", np.array([json.dumps(value)]))
        return pb_utils.InferenceResponse([seen, pb_utils.Tensor("UNDECLARED", np.ones(1))], **options)

    class TritonPythonModel:
        def initialize(self, args):
            self.args = args
            self.loops = set()

        def finalize(self):
            pb_utils.Logger.log_info("finalized")

        def execute(self, requests):
            act, _, self.detail = requests[0].inputs()[0].as_numpy()[0].decode().partition(" ")
            return getattr(self, act)(requests[0])

        def describe(self, request):
            on_main = threading.current_thread() is threading.main_thread()
            imported = [beside_config.PLACE, beside_model.PLACE, relative.PLACE]
            return [say([self.args, __name__, pb_utils.get_model_dir(), on_main, imported])]

        def inspect(self, request):
            seen = [request.request_id(), json.loads(request.parameters()), request.correlation_id()]
            seen += [request.flags(), request.timeout(), list(request.requested_output_names())]
            return [say(seen, parameters={"tokens": 3})]

        def evaluate(self, request):
            return eval(self.detail)

        async def on_loop(self, request):
            await asyncio.sleep(0)
            self.loops.add(asyncio.get_running_loop())
            return [say(len(self.loops))]

        async def exit_on_loop(self, request):
            sys.exit("gave up")

        def later(self, request):
            sender = request.get_response_sender()
            threading.Timer(0.05, lambda: (sender.send(say("late")), sender.send(flags=FINAL))).start()

        def speak(self, request):
            logging.disable()
            pb_utils.Logger.log_verbose("whispered")
            pb_utils.Logger.log_info("said")
            pb_utils.Logger.log("two\\nlines", pb_utils.Logger.WARNING)
            logging.disable(logging.NOTSET)
            return [say(None)]

        def poll(self, request):
            print("polling")
            while not request.is_cancelled():
                time.sleep(0.01)
            print("saw the hang-up")
            return [say("unheard")]
"""

FILES = {
    "actor/config.pbtxt": CONFIG,
    "actor/beside_config.py": "PLACE = 'model'",
    "actor/3/beside_model.py": "PLACE = 'version'",
    "actor/3/model.py": ACTOR,
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("repository"), FILES)


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as running:
        yield running


def body(action):
    return {"inputs": [{"name": "ACT", "datatype": "BYTES", "shape": [1], "data": [action]}]}


def act(server, action, **extra):
    return server.client.post("/v2/models/actor/infer", json=body(action) | extra)


def seen(response):
    (output,) = response.json()["outputs"]
    return json.loads(output["data"][0])


def test_the_model_is_imported_and_initialized_as_in_triton(server, repository):
    arguments, *facts = seen(act(server, "describe"))
    config = json.loads(arguments.pop("model_config"))
    assert config == server.client.get("/v2/models/actor/config").json()
    assert config["parameters"] == {"greeting": {"string_value": "hello"}}
    assert arguments == {
        "model_name": "actor",
        "model_version": "3",
        "model_repository": str(repository / "actor"),
        "model_instance_kind": "CPU",
        "model_instance_name": "actor_0",
        "model_instance_device_id": "0",
    }
    assert facts == ["3.model", str(repository / "actor/3"), True, ["model", "version", "version"]]


def test_reserved_parameters_arrive_through_their_own_methods(server):
    assert seen(act(server, "inspect")) == ["", {}, 0, 0, 0, ["SEEN"]]
    parameters = {"heat": 0.5, "sequence_id": "s", "sequence_end": True, "timeout": 7, "priority": 1}
    response = act(server, "inspect", id="r", parameters=parameters)
    assert seen(response) == ["r", {"heat": 0.5}, "s", 2, 7, ["SEEN"]]
    assert response.json()["parameters"] == {"tokens": 3}


def test_coroutines_share_one_loop(server):
    assert [seen(act(server, "on_loop")) for _ in range(2)] == [1, 1]


def test_a_thread_may_answer_after_execute_has_returned(server):
    assert seen(act(server, "later")) == "late"


@pytest.mark.parametrize(
    ("code", "status"),
    {"INTERNAL": 500, "NOT_FOUND": 404, "INVALID_ARG": 400, "UNAVAILABLE": 503, "UNSUPPORTED": 501}.items(),
)
def test_a_returned_error_keeps_its_text_and_sets_the_status(server, code, status):
    response = act(
        server, f"evaluate [say(1, error=pb_utils.TritonError('no', pb_utils.TritonError.{code}))]"
    )
    assert (response.status_code, response.json()) == (status, {"error": "no"})


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("evaluate {}['text']", "KeyError: 'text' (model.py, line "),
        ("evaluate sys.exit('gave up')", "SystemExit: gave up"),
        ("exit_on_loop", "SystemExit: gave up"),
        ("evaluate exec('raise asyncio.CancelledError')", "CancelledError"),
        ("evaluate (say(1),)", "for model 'actor_0', message: Expected a list in the execute return"),
        ("evaluate []", "objects do not match the number"),
        ("evaluate ['text']", "return list, found type '<class 'str'>'"),
        (
            "evaluate request.get_response_sender().send(flags=FINAL)",
            "cannot send complete final before sending a response",
        ),
        ("evaluate request.get_response_sender().send()", "must be provided"),
        ("evaluate request.set_release_flags(2)", "is not configured to handle such release flag"),
    ],
)
def test_a_failure_in_execute_is_500_and_the_instance_goes_on(server, repository, action, cause):
    workers = server.workers()
    response = act(server, action)
    assert response.status_code == 500
    assert cause in response.json()["error"]
    assert str(repository) not in response.text
    assert act(server, "inspect").status_code == 200
    assert server.workers() == workers


def test_a_hang_up_reaches_is_cancelled(server):
    with pytest.raises(httpx.ReadTimeout):
        server.client.post("/v2/models/actor/infer", json=body("poll"), timeout=httpx.Timeout(30, read=1))
    server.wait_for_log("saw the hang-up", timeout_s=30)


def test_a_dead_model_is_restarted_and_finalize_runs_at_shutdown(repository):
    with serve(f"actor={repository / 'actor'}") as server:
        response = act(server, "evaluate os._exit(3)")
        assert response.status_code == 500
        assert "status 3" in response.json()["error"]
        wait_until(lambda: server.client.get("/v2/health/ready").status_code == 200)
        assert act(server, "inspect").status_code == 200
        server.process.terminate()
        server.wait_for_log(r"I\d{4} [\d:.]+ \d+ model\.py:\d+\] finalized")


def test_the_log_flags_choose_the_levels_the_format_and_the_file(repository, tmp_path):
    flags = ["--log-verbose=1", "--log-info=false", "--log-format=ISO8601", f"--log-file={tmp_path}/log"]
    with serve(repository, *flags) as server:
        act(server, "speak")
    lines = re.sub(r"(?m)^[\d-]+T[\d:]+Z (.) \d+ model\.py:\d+\]", r"\1", (tmp_path / "log").read_text())
    assert "I whispered\nW two\n    lines\n" in lines
    assert "said" not in lines


def test_verbose_lines_are_off_by_default(server):
    act(server, "speak")
    server.wait_for_log(r"\] said\n.*\] two\n")
    assert "whispered" not in server.log


def test_a_model_sets_up_logging_as_it_likes(server):
    setup = "log.basicConfig(level=log.DEBUG, format='<%(message)s>')"
    act(server, f"evaluate [say([log := __import__('logging'), {setup}, log.debug('mine')] and 1)]")
    server.wait_for_log("<mine>", timeout_s=30)
    act(server, "evaluate {}['logged once']")
    server.wait_for_log("KeyError: 'logged once'", timeout_s=30)
    assert "<The model" not in server.log


def test_a_version_that_is_no_number_is_an_unknown_path(server):
    statuses = [server.client.get(f"/v2/models/actor/versions/{one}/ready").status_code for one in "39x"]
    assert statuses == [200, 400, 404]


def test_a_loading_model_is_live_but_not_ready(tmp_path):
    model = """
        import os, time
        class TritonPythonModel:
            def initialize(self, args):
                while not os.path.exists(args["model_repository"] + "/go"):
                    time.sleep(0.01)
            def execute(self, requests): ...
    """
    write_files(tmp_path, {"slow/config.pbtxt": CONFIG, "slow/1/model.py": model})
    with serve(tmp_path, wait=False) as server:
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/slow/ready")
        assert [server.client.get(path).status_code for path in paths] == [200, 400, 400]
        assert server.client.post("/v2/repository/index").json()[0]["state"] == "LOADING"
        assert server.client.post("/v2/repository/index", json={"ready": True}).json() == []
        (tmp_path / "slow/go").touch()
        wait_until(lambda: all(server.client.get(path).is_success for path in paths))


@pytest.mark.parametrize("target", ["", "actor", "actor/3/model.py"])
def test_run_prints_only_the_answer(repository, target):
    done = run_handrail("run", repository / target, "--data", json.dumps(body("evaluate [say(6 * 7)]")))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["outputs"][0]["data"] == ["42"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("", "defines no class TritonPythonModel"),
        ("class TritonPythonModel: ...", "no method execute"),
        ("class TritonPythonModel:\n def auto_complete_config(c): ...", "a ModelConfig, not NoneType"),
        ("class TritonPythonModel:\n execute = 0\n def initialize(s, a): 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_model_that_cannot_load_stops_the_command(tmp_path, code, cause):
    write_files(tmp_path, {"broken/config.pbtxt": CONFIG, "broken/1/model.py": code})
    done = run_handrail("run", tmp_path, "--data", "{}")
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]
