"""Batches, instances, warm-up and sequences, as a client of a real server sees them."""

import json
import queue
import struct
from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.servers import run_handrail, serve, wait_until, write_files

MODEL = """
import json, os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.name, self.history, self.totals = args["model_instance_name"], [], {}

    def execute(self, requests):
        self.history.append([{t.name(): t.as_numpy().tolist() for t in one.inputs()} for one in requests])
        return [self.answer(request) for request in requests]

    def answer(self, request):
        orders, given = json.loads(request.parameters()), self.history[-1]
        if orders.get("die"):
            os._exit(3)
        if gate := orders.get("gate"):
            open(f"{gate}.{self.name}", "w").close()
            while not os.path.exists(gate):
                time.sleep(0.005)
        value = int(pb_utils.get_input_tensor_by_name(request, "X").as_numpy().sum())
        key = request.correlation_id()
        self.totals[key] = value + (self.totals[key] if key and not request.flags() & 1 else 0)
        report = dict(name=self.name, pid=os.getpid(), batch=given, first=self.history[:3])
        text = json.dumps(dict(report, total=self.totals[key]), default=bytes.decode)
        return pb_utils.InferenceResponse([pb_utils.Tensor("REPORT", np.array([[text]], dtype=object))])
"""

TENSORS = """
max_batch_size: 4
input { name: "X" data_type: TYPE_INT32 dims: -1 }
output { name: "REPORT" data_type: TYPE_STRING dims: 1 }
"""

CONFIGS = {
    "batched": "dynamic_batching { max_queue_delay_microseconds: 600000000 }",
    "queued": """
        dynamic_batching { default_queue_policy { max_queue_size: 2 allow_timeout_override: true } }""",
    "warm": """
        input { name: "T" data_type: TYPE_STRING dims: 1 optional: true }
        instance_group { count: 2 kind: KIND_CPU }
        model_warmup { name: "zeros" batch_size: 2 count: 2
            inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } }
            inputs { key: "T" value { data_type: TYPE_STRING dims: 1 random_data: true } } }
        model_warmup { name: "file" batch_size: 1
            inputs { key: "X" value { data_type: TYPE_INT32 dims: 2 input_data_file: "x" } } }""",
    "summing": """
        instance_group { count: 2 kind: KIND_CPU }
        sequence_batching { max_sequence_idle_microseconds: 600000000
            control_input { name: "GO" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
            control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
        }""",
}


def write_model(folder, config, code=MODEL):
    return write_files(folder, {"config.pbtxt": TENSORS + config, "1/model.py": code})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        write_model(root / name, config)
    (root / "warm/warmup").mkdir()
    (root / "warm/warmup/x").write_bytes(struct.pack("<2i", 7, 8))
    with serve(root) as server:
        yield server


class Stream:
    """A gRPC stream, which keeps the order of requests and of responses."""

    def __init__(self, server):
        self.client = triton.InferenceServerClient(server.grpc_address)
        self._responses = queue.Queue()
        self.client.start_stream(lambda result, error: self._responses.put(error or result))

    def send(self, model, rows=((1,),), **options):
        array = np.array(rows, dtype=np.int32)
        tensor = triton.InferInput("X", array.shape, "INT32").set_data_from_numpy(array)
        self.client.async_stream_infer(model, [tensor], **options)

    def receive(self, count):
        """The first error is raised."""
        results = [self._responses.get(timeout=60) for _ in range(count)]
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
        return [json.loads(result.as_numpy("REPORT").item()) for result in results]

    def ask(self, model, rows=((1,),), **options):
        self.send(model, rows, **options)
        return self.receive(1)[0]

    def close(self):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()


@pytest.fixture
def stream(server):
    with closing(Stream(server)) as stream:
        yield stream


def occupy(stream, model, gate, count=1):
    """Keep that many instances inside `execute` until the file exists."""
    for _ in range(count):
        stream.send(model, parameters={"gate": str(gate)})
    wait_until(lambda: len(list(gate.parent.glob(f"{gate.name}.*"))) == count)


def waiting(server, model):
    prefix = f'nv_inference_pending_request_count{{model="{model}"'
    return next(
        float(line.split()[-1])
        for line in server.client.get("/metrics").text.splitlines()
        if line.startswith(prefix)
    )


def test_requests_are_grouped_by_rows_and_shape_and_counted(stream):
    requests = [[[1]] * 3, [[2]] * 2, [[3]], [[4, 4]], [[5, 5]] * 3]
    for rows in requests:
        stream.send("batched", rows)
    batches = [[each["X"] for each in report["batch"]] for report in stream.receive(5)]
    assert batches == [requests[:1], requests[1:3], requests[1:3], requests[3:], requests[3:]]
    (counted,) = stream.client.get_inference_statistics("batched").model_stats
    assert (counted.inference_count, counted.execution_count) == (10, 3)
    assert {batch.batch_size: batch.compute_infer.count for batch in counted.batch_stats} == {3: 2, 4: 1}


def test_a_queue_rejects_late_and_surplus_requests_and_drops_cancelled_ones(server, stream, tmp_path):
    occupy(stream, "queued", gate := tmp_path / "gate")
    with closing(Stream(server)) as leaver, closing(Stream(server)) as other:
        with pytest.raises(InferenceServerException, match="timeout expired"):
            other.ask("queued", [[2]], timeout=1000)
        leaver.send("queued", [[3]])
        stream.send("queued", [[4]])
        wait_until(lambda: waiting(server, "queued") == 2)
        with pytest.raises(InferenceServerException, match=r"Exceeds maximum queue size.* 2"):
            other.ask("queued", [[5]])
    wait_until(lambda: waiting(server, "queued") == 1)
    gate.touch()
    assert stream.receive(2)[1]["first"] == [[{"X": [[1]]}], [{"X": [[4]]}]]


def test_instances_run_side_by_side_and_each_warms_up_also_after_a_restart(stream, tmp_path):
    pids = set()
    for gate in (tmp_path / "before", tmp_path / "after"):
        if pids:
            with pytest.raises(InferenceServerException, match="exited with status 3"):
                stream.ask("warm", parameters={"die": True})
        occupy(stream, "warm", gate, count=2)
        gate.touch()
        reports = stream.receive(2)
        assert {report["name"] for report in reports} == {"warm_0_0", "warm_0_1"}
        zeros = [{"X": [[0]], "T": [[""]]}] * 2
        assert [report["first"] for report in reports] == [[zeros, zeros, [{"X": [[7, 8]]}]]] * 2
        pids |= {report["pid"] for report in reports}
    assert len(pids) == 3


def test_more_sequences_than_slots_each_keep_their_own_state(stream):
    ids, steps = range(1, 13), range(1, 6)
    for step in steps:
        for key in ids:
            stream.send(
                "summing", [[key * step]], sequence_id=key, sequence_start=step == 1, sequence_end=step == 5
            )
    reports = stream.receive(60)
    assert [report["total"] for report in reports] == [
        key * sum(steps[:step]) for step in steps for key in ids
    ]
    assert {"ID": [[1]], "GO": [[1.0]], "X": [[1]]} in reports[0]["batch"]
    assert len({report["pid"] for report in reports}) == 2


def test_a_death_ends_only_the_sequences_of_that_instance(stream):
    for key in (21, 22):
        stream.ask("summing", sequence_id=key, sequence_start=True)
    with pytest.raises(InferenceServerException, match="exited with status 3"):
        stream.ask("summing", sequence_id=21, parameters={"die": True})
    with pytest.raises(InferenceServerException, match="lost its state"):
        stream.ask("summing", sequence_id=21)
    assert stream.ask("summing", sequence_id=22, sequence_end=True)["total"] == 2
    assert stream.ask("summing", sequence_id=21, sequence_start=True, sequence_end=True)["total"] == 1


def test_a_reload_warms_up_the_new_code_and_ends_open_sequences(tmp_path):
    sample = 'inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } }'
    sequences = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    folder = write_model(tmp_path / "m", f"{sequences} model_warmup {{ batch_size: 1 {sample} }}")
    with serve(folder, "--reload") as server, closing(Stream(server)) as stream:
        stream.ask("m", sequence_id=1, sequence_start=True)
        write_files(folder, {"1/model.py": MODEL.replace("name=self.name", "name='edited'")})
        server.wait_for_log("Reloaded m")
        with pytest.raises(InferenceServerException, match="lost its state"):
            stream.ask("m", sequence_id=1)
        report = stream.ask("m", sequence_id=1, sequence_start=True)
        assert (report["name"], report["first"][0]) == ("edited", [{"X": [[0]]}])


def test_an_error_in_a_warm_up_fails_the_load(tmp_path):
    sample = 'inputs { key: "X" value { data_type: TYPE_INT32 dims: 3 random_data: true } }'
    code = MODEL.replace("value = int(", "value = 1 / 0 + int(")
    folder = write_model(tmp_path / "m", f'model_warmup {{ name: "noise" batch_size: 1 {sample} }}', code)
    ended = run_handrail("serve", folder, "--port", "0")
    assert ended.returncode == 1
    assert "its warm-up 'noise' ended in an error" in ended.stderr
