"""Loading and unloading on one server in explicit mode. Each test has models of its own."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.servers import has_ended, serve, wait_until, write_files
from tests.support.triton_repositories import (
    answerers,
    index,
    model_code,
    readiness,
    write_ensemble,
    write_model,
)

READY, UNLOADED = ("1", "READY"), ("1", "UNAVAILABLE", "unloaded")
TENSOR = {"data_type": "TYPE_STRING", "dims": [1]}
CONFIG = {"input": [{"name": "IN", **TENSOR}], "output": [{"name": "OUT", **TENSOR}]}
HOOK = """
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "IN", "data_type": "TYPE_STRING", "dims": [1]})
        config.add_output({"name": "OUT", "data_type": "TYPE_STRING", "dims": [1]})
        %s
        return config
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    with serve("--model-repository", models, "--model-control-mode=explicit") as server:
        assert readiness(server) == [200, 200]
        assert server.client.get("/info").status_code == 404
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status(), caught.value.message()


def test_a_model_is_loaded_and_unloaded_by_name(server, client, models):
    write_model(models / "plain")
    assert index(server, "plain") == [()]
    assert not client.is_model_ready("plain")
    client.load_model("plain")
    pid = answerers(server, "plain")["plain"]
    assert index(server, "plain") == [READY]
    client.unload_model("plain")
    assert has_ended(pid)
    assert (index(server, "plain"), readiness(server)) == ([UNLOADED], [200, 200])
    status, message = refusal(client.get_model_metadata, "plain")
    assert (status, "unknown model" in message) == ("404", True)
    client.unload_model("never_heard_of")


def test_loading_again_restarts_only_what_changed(server, client, models):
    write_model(models / "grows", "'one'", "version_policy { latest { num_versions: 2 } }")
    client.load_model("grows")
    first = answerers(server, "grows")
    write_files(models / "grows", {"2/model.py": model_code("'two'")})
    client.load_model("grows")
    assert (answerers(server, "grows/versions/1"), [*answerers(server, "grows")]) == (first, ["two"])
    write_files(models / "grows", {"10/model.py": model_code("'ten'"), "2/model.py": model_code("'second'")})
    client.load_model("grows")
    assert index(server, "grows") == [UNLOADED, ("2", "READY"), ("10", "READY")]
    assert [*answerers(server, "grows/versions/2"), *answerers(server, "grows")] == ["second", "ten"]


def test_the_old_version_serves_until_the_new_is_ready_and_stays_if_that_fails(
    server, client, models, tmp_path
):
    write_model(models / "edited", "'old'")
    client.load_model("edited")
    old = answerers(server, "edited")
    write_model(models / "edited", "1 / 0")
    status, message = refusal(client.load_model, "edited")
    assert (status, "ZeroDivisionError" in message) == ("400", True)
    assert (answerers(server, "edited"), readiness(server)) == (old, [200, 200])
    (gate := tmp_path / "gate").touch()
    waits = f"any(time.sleep(0.01) for _ in iter(lambda: os.path.exists({str(gate)!r}), False)) or 'new'"
    write_model(models / "edited", f"print('at the gate') or {waits}")
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as impatient:
        impatient.request("POST", "/v2/repository/models/edited/load")
        server.wait_for_log("at the gate")
    assert (answerers(server, "edited"), readiness(server)) == (old, [200, 200])
    gate.unlink()
    wait_until(lambda: "new" in answerers(server, "edited") and has_ended(old["old"]))


def test_a_model_that_fails_keeps_the_server_unready_until_it_is_unloaded(server, client, models):
    write_model(models / "broken", "1 / 0")
    assert refusal(client.load_model, "broken")[0] == "400"
    ((_, state, reason),) = index(server, "broken")
    assert (state, "ZeroDivisionError" in reason, readiness(server)) == ("UNAVAILABLE", True, [400, 503])
    client.unload_model("broken")
    assert readiness(server) == [200, 200]


def test_a_config_that_is_sent_replaces_the_file_for_that_load(server, client, models):
    write_model(models / "tuned", "len(json.loads(args['model_config'])['parameters'])")
    client.load_model("tuned", config=json.dumps(CONFIG | {"parameters": {"key": {"string_value": "value"}}}))
    assert [*answerers(server, "tuned")] == ["1"]
    client.load_model("tuned")
    assert [*answerers(server, "tuned")] == ["0"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[]", "must be a JSON object"),
        ('{"max_batch": 1}', 'no field named "max_batch"'),
        ('{"name": "other"}', "names it 'other'"),
        ('{"default_model_filename": "../../plain/1/model.py"}', "inside the model's folder"),
        ('{"parameters": {"EXECUTION_ENV_PATH": {"string_value": "elsewhere"}}}', "only as the model's own"),
    ],
)
def test_a_sent_config_that_is_wrong_changes_nothing(server, client, models, config, cause):
    write_model(models / "untouched")
    status, message = refusal(client.load_model, "untouched", config=config)
    assert (status, cause in message) == ("500", True), message
    assert (index(server, "untouched"), readiness(server)) == ([()], [200, 200])


def test_a_name_cannot_lead_out_of_the_repository(server, models, tmp_path):
    outside = write_model(tmp_path / "outside")
    asks = "[pb_utils.load_model(r.inputs()[0].as_numpy()[0].decode()) for r in requests]"
    write_model(models / "asker")
    write_files(
        models / "asker", {"1/model.py": f"{model_code(0)}\n    execute = lambda self, requests: {asks}"}
    )
    assert server.client.post("/v2/repository/models/asker/load").status_code == 200
    for name in (str(outside), f"../{tmp_path.name}/outside", ".", "asker/1"):
        body = {"inputs": [{"name": "IN", "datatype": "BYTES", "shape": [1], "data": [name]}]}
        assert (
            "No repository has a model named" in server.client.post("/v2/models/asker/infer", json=body).text
        )


def test_auto_complete_may_be_inherited_and_is_followed_by_defaults_and_checks(server, client, models):
    base = f"class Base:{HOOK % 'config.set_max_batch_size(4); config.set_dynamic_batching()'}"
    code = "from base import Base\n" + model_code(0).replace("TritonPythonModel:", "TritonPythonModel(Base):")
    write_files(models / "bare", {"base.py": base, "1/model.py": code})
    client.load_model("bare")
    assert client.get_model_config("bare")["dynamic_batching"]["preferred_batch_size"] == [4]
    assert client.get_model_metadata("bare")["inputs"][0]["shape"] == [-1, 1]
    write_files(
        models / "bare", {"base.py": f"class Base:{HOOK % 'config.as_dict().update(runtime=__name__)'}"}
    )
    assert (
        "after auto_complete_config, Handrail does not support runtime"
        in refusal(client.load_model, "bare")[1]
    )


def test_a_model_with_no_hook_is_imported_once(server, client, models):
    write_files(write_model(models / "once"), {"1/model.py": f"print('importing')\n{model_code(0)}"})
    client.load_model("once")
    client.unload_model("once")
    assert server.log.count("[once] importing") == 1


def test_an_ensemble_loads_its_members_and_follows_them(server, client, models):
    write_model(models / "left")
    write_model(models / "right")
    write_ensemble(models / "pair", "left", "right")
    write_ensemble(models / "outer", "pair")
    client.load_model("outer")
    assert [*answerers(server, "outer")] == ["left", "right"]
    client.unload_model("right")
    assert index(server, "pair") == [("1", "UNAVAILABLE", "its member 'right' is not loaded")]
    assert (client.is_model_ready("outer"), readiness(server)) == (False, [200, 200])
    write_model(models / "right", "'mended'")
    client.load_model("right")
    assert [*answerers(server, "outer")] == ["left", "mended"]
    client.load_model("right", config=json.dumps(CONFIG | {"output": [{"name": "OTHER", **TENSOR}]}))
    assert "has the key 'OUT'" in index(server, "pair")[0][2]
    client.unload_model("outer", unload_dependents=True)
    assert [index(server, name) for name in ("left", "right")] == [[UNLOADED], [READY]]
    assert readiness(server) == [200, 200]


def test_unloading_a_member_lets_an_ensembles_open_request_finish(server, client, models, tmp_path):
    write_model(models / "slow")
    write_model(models / "last")
    write_ensemble(models / "chain", "slow", "last")
    client.load_model("chain")
    gate = tmp_path / "gate"
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(answerers, server, "chain", gate=str(gate))
        wait_until(gate.exists)
        client.unload_model("last")
        client.unload_model("slow")
        states = [index(server, name) for name in ("chain", "slow", "last")]
        wait_until(lambda: gate.unlink(missing_ok=True) or answer.done())
    assert (states, [*answer.result()]) == ([[("1", "UNLOADING")]] * 3, ["slow", "last"])
    wait_until(lambda: index(server, "last") == [UNLOADED] and all(map(has_ended, answer.result().values())))


def test_ensembles_that_contain_each_other_are_refused(server, client, models):
    write_ensemble(models / "egg", "hen")
    write_ensemble(models / "hen", "egg")
    assert "contains itself: hen -> egg -> hen" in refusal(client.load_model, "egg")[1]
    client.unload_model("egg", unload_dependents=True)
    assert readiness(server) == [200, 200]


def test_simultaneous_loads_start_one_process(server, models):
    write_model(models / "wanted", "print('starting') or 0")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(server.client.post, ["/v2/repository/models/wanted/load"] * 4))
    assert [reply.status_code for reply in replies] == [200] * 4
    assert server.client.post("/v2/repository/models/wanted/unload").status_code == 200
    assert server.log.count("[wanted] starting") == 1
