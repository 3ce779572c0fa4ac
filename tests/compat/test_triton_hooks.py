"""A model's optional hooks, its metrics, its control of other models, and its own packages."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as httpclient
from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import serve, write_files
from tests.support.triton_actors import actor, evaluate, failure

HOST = """
    import c_python_backend_utils
    import tritonclient.grpc

    Family = pb_utils.MetricFamily
    imports = Family("imports", "Imports of the model.", Family.COUNTER)
    imports.Metric().increment(1)

    class TritonPythonModel(Actor):
        verdict = "True"

        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "MORE", "data_type": "TYPE_FP32", "dims": [-1], "optional": True})
            return config

        def initialize(self, args):
            self.inputs = [entry["name"] for entry in json.loads(args["model_config"])["input"]]
            self.depth = Family("depth", "A gauge.", Family.GAUGE)
            self.sizes = Family("sizes", "A histogram.", Family.HISTOGRAM)

        def is_ready(self):
            return eval(self.verdict)

        async def decide(self, verdict):
            return verdict

        def wait_for_a_check(self):
            checked = self.checked = threading.Event()
            self.verdict = "self.checked.set() or True"
            print("waiting for a check")
            return checked.wait(60)
"""

SPARE = """
    imports = pb_utils.MetricFamily("imports", "", pb_utils.MetricFamily.COUNTER)
    imports.Metric().increment(10)
    imports.Metric({'of': 'spare'})
    pb_utils.MetricFamily("spare_only", "", pb_utils.MetricFamily.COUNTER)

    class TritonPythonModel(Actor):
        def finalize(self):
            pb_utils.InferenceRequest(model_name="host", inputs=[], requested_output_names=[]).exec()
"""

# It loads the model that its config names, and answers by calling itself.
CIRCULAR = """
    class TritonPythonModel(Actor):
        def initialize(self, args):
            self.name = args["model_name"]
            if other := json.loads(args["model_config"])["parameters"].get("loads"):
                pb_utils.load_model(other["string_value"])

        def execute(self, requests):
            call = pb_utils.InferenceRequest(model_name=self.name, inputs=[], requested_output_names=[])
            return [call.exec()]
"""
LOADS = 'parameters {{ key: "loads" value {{ string_value: "{}" }} }}'
WARM_UP = """model_warmup {
    batch_size: 1
    inputs { key: "ACT" value { data_type: TYPE_STRING dims: 1 zero_data: true } }
}"""

HALVES = """
    input { name: "HALF" data_type: TYPE_BF16 dims: -1 }
    output { name: "HALF" data_type: TYPE_BF16 dims: -1 }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = actor("host", HOST) | actor("spare", SPARE) | actor("halves", config=HALVES)
    for name, other in {"own": "own", "ping": "pong", "pong": "ping"}.items():
        files |= actor(name, CIRCULAR, LOADS.format(other))
    files |= actor("warm", CIRCULAR, WARM_UP)
    repository = write_files(tmp_path_factory.mktemp("repository"), files)
    with serve(repository, "--model-control-mode=explicit", "--load-model=host") as running:
        yield running


def samples(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_the_completed_config_reaches_the_model_and_its_clients(server):
    assert evaluate(server, "host", "self.inputs") == ["ACT", "MORE"]
    inputs = server.client.get("/v2/models/host").json()["inputs"]
    assert [entry["name"] for entry in inputs] == ["ACT", "MORE"]


def test_bf16_passes_through_dlpack(server):
    values = np.array([1.5, -2], httpclient.triton_to_np_dtype("BF16"))
    half = "pb_utils.get_input_tensor_by_name(request, 'HALF')"
    action = f"[pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack('HALF', {half}.to_dlpack())])]"
    inputs = [
        httpclient.InferInput("ACT", [1], "BYTES").set_data_from_numpy(np.array([action], object)),
        httpclient.InferInput("HALF", [2], "BF16").set_data_from_numpy(values),
    ]
    with httpclient.InferenceServerClient(server.url.removeprefix("http://")) as client:
        client.load_model("halves")
        result = client.infer("halves", inputs)
    assert (result.get_output("HALF")["datatype"], result.as_numpy("HALF").tolist()) == ("BF16", [1.5, -2])


def test_a_model_may_import_tritonclient_and_the_native_module(server):
    assert evaluate(server, "host", "tritonclient.grpc.model_config_pb2.ModelConfig(name='n').name") == "n"
    assert evaluate(server, "host", "c_python_backend_utils.Tensor is pb_utils.Tensor")


@pytest.mark.parametrize(
    ("verdict", "status"),
    [("False", 400), ("'yes'", 400), ("1 / 0", 400), ("self.decide(False)", 400), ("self.decide(True)", 200)],
)
def test_is_ready_decides_the_models_readiness(server, verdict, status):
    evaluate(server, "host", f"setattr(self, 'verdict', {verdict!r})")
    assert server.client.get("/v2/models/host/ready").status_code == status
    assert evaluate(server, "host", "pb_utils.is_model_ready('host', '1')") == (status == 200)


def test_is_ready_is_asked_while_execute_runs(server):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(evaluate, server, "host", "self.wait_for_a_check()")
        server.wait_for_log("waiting for a check")
        assert server.client.get("/v2/models/host/ready").status_code == 200
        assert waiting.result()


def test_metrics_appear_under_their_own_names_and_labels(server):
    label = 'say "no"\n\\'
    gauge = f"self.depth.Metric({{'queue': {label!r}}})"
    assert evaluate(server, "host", f"[{gauge}.set(5), {gauge}.increment(-2), {gauge}.value()][-1]") == 3
    evaluate(server, "host", "[self.sizes.Metric(buckets=[1, 10]).observe(size) for size in (1, 4, 50)]")
    seen = samples(server)
    assert seen["depth", label] == 3
    assert [seen["sizes_bucket", bound] for bound in ("1", "10", "+Inf")] == [1, 2, 3]
    assert (seen["sizes_count",], seen["sizes_sum",]) == (3, 55)


def test_a_metric_that_clashes_raises_in_the_model(server):
    assert "already a counter" in failure(server, "host", "Family('imports', '', Family.GAUGE)")
    both = "[Family('unused', '', Family.GAUGE), Family('unused', '', Family.COUNTER)]"
    assert "already a gauge" in failure(server, "host", both)


def test_a_family_keeps_its_first_description(server):
    make = "Family('twice', {!r}, pb_utils.COUNTER)".format
    evaluate(server, "host", f"setattr(self, 'twice', [{make('First.')}, {make('Second.')}])")
    evaluate(server, "host", "self.twice[1].Metric().increment(2)")
    assert "# HELP twice First.\n# TYPE twice counter\ntwice 2\n" in server.client.get("/metrics").text


@pytest.mark.parametrize(
    ("name", "cycle"),
    [("own", "'own' -> 'own'"), ("ping", "'pong' -> 'ping' -> 'pong'"), ("warm", "'warm' -> 'warm'")],
)
def test_a_load_that_waits_for_itself_fails(server, name, cycle):
    reply = server.client.post(f"/v2/repository/models/{name}/load")
    assert reply.status_code == 400
    assert reply.json()["error"].startswith(f"load failed for model '{name}': ")
    assert f"cannot wait for its own load: {cycle}." in reply.json()["error"]


def test_a_model_loads_and_unloads_another_which_shares_its_counter(server):
    ready, count = "pb_utils.is_model_ready('spare')", "imports.Metric().value()"
    assert evaluate(server, "host", f"[{ready}, {count}]") == [False, 1]
    assert evaluate(server, "host", f"[pb_utils.load_model('spare'), {ready}, {count}]") == [None, True, 11]
    assert 'imports{of="spare"}' in server.client.get("/metrics").text
    other_kind = "Family('spare_only', '', Family.GAUGE) and None"
    assert "already a counter" in failure(server, "host", other_kind)
    assert evaluate(server, "host", f"[pb_utils.unload_model('spare'), {ready}]") == [None, False]
    assert evaluate(server, "host", f"[{count}, {other_kind}]") == [11, None]
    assert 'imports{of="spare"}' not in server.client.get("/metrics").text
    server.wait_for_log(r"exec\(\) cannot be used in finalize", timeout_s=30)
    assert "named 'absent'" in failure(server, "host", "pb_utils.load_model('absent')")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1 has no release for this Python")
def test_numpy_1_and_numpy_2_serve_side_by_side(tmp_path, pytestconfig):
    code = """
        def round_trip(dtype):
            capsule = pb_utils.Tensor("X", np.arange(2).astype(dtype)).to_dlpack()
            array = pb_utils.Tensor.from_dlpack("X", capsule).as_numpy()
            array[0] = 1
            return [array.dtype.name, array.tolist()]

        TritonPythonModel = Actor
    """
    files = actor("old", code) | actor("new", code) | {"old/requirements.txt": "numpy==1.26.4"}
    kept_between_runs = {"XDG_CACHE_HOME": str(pytestconfig.cache.mkdir("numpy_1"))}
    with serve(write_files(tmp_path, files), env=kept_between_runs) as server:
        for name, major in {"old": "1", "new": "2"}.items():
            seen = evaluate(server, name, "[np.__version__[0], round_trip(bool), round_trip('f2')]")
            assert seen == [major, ["bool", [True, True]], ["float16", [1, 1]]]
