"""Iterative sequences: a model that takes one step of each request in a batch, and has them run again."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import tritonclient.grpc as triton

from tests.support.servers import serve, wait_until, write_files
from tests.support.triton_actors import DECOUPLED, actor, evaluate, failure

ITERATIVE = """
    max_batch_size: 2
    sequence_batching {
        iterative_sequence: true
        control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
        oldest {}
    }
"""

# A request counts down from its input, or for ever from 0. One that starts at 3 waits for company first.
COUNTER = """
    class TritonPythonModel:
        counts = {}

        def execute(self, requests):
            for request in requests:
                key, sender = request.correlation_id(), request.get_response_sender()
                start, text = (tensor.as_numpy().item() for tensor in request.inputs())
                assert bool(start) == bool(request.flags()) == (key not in self.counts)
                left = self.counts.pop(key, int(text))
                if request.is_cancelled():
                    print("saw the cancellation")
                if left != 3 or len(requests) == 2:
                    sender.send(say([left, len(requests)]), FINAL if left == 1 else 0)
                    left -= 1
                if left:
                    self.counts[key] = left
                    request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            time.sleep(0.005)
"""

RETRIER = """
    class TritonPythonModel(Actor):
        def on_second_step(self):
            if not self.request.flags():
                return [say("again")]
            self.request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            return [None]
"""

# It sets the flag only after an await, and has a pool from `initialize` do each step.
AWAITER = """
    import multiprocessing

    def step():
        inputs = [pb_utils.Tensor("ACT", np.array(["[say('relayed')]"]))]
        call = pb_utils.InferenceRequest(model_name="retrier", inputs=inputs, requested_output_names=[])
        return json.loads(call.exec().output_tensors()[0].as_numpy()[0])

    class TritonPythonModel:
        def initialize(self, args):
            self.pool = multiprocessing.get_context("fork").Pool(1)

        async def execute(self, requests):
            (request,) = requests
            result = await asyncio.to_thread(self.pool.apply, step)
            request.get_response_sender().send(say(result), 0 if request.flags() else FINAL)
            if request.flags():
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    plain = "sequence_batching { iterative_sequence: true }"
    files = actor("counter", COUNTER, ITERATIVE + DECOUPLED) | actor("retrier", RETRIER, plain)
    files |= actor("awaiter", AWAITER, plain + DECOUPLED)
    return write_files(tmp_path_factory.mktemp("repository"), files)


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, "--reload") as running:
        yield running


def count(server, first, model="counter", **parameters):
    reply = server.client.post(f"/v2/models/{model}/generate_stream", json={"ACT": str(first), **parameters})
    return [
        json.loads(json.loads(line[5:])["SEEN"]) for line in reply.text.splitlines() if line[:5] == "data:"
    ]


def test_a_request_joins_one_that_is_under_way_and_they_step_together(server):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(count, [server] * 2, [3, 3])) == [[[3, 2], [2, 2], [1, 2]]] * 2


def test_a_grpc_stream_gets_every_step_and_one_final_flag(server):
    given, answers = triton.InferInput("ACT", [1, 1], "BYTES"), queue.Queue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("counter", [given.set_data_from_numpy(numpy.array([["2"]], object))])
        steps = [answers.get(timeout=30) for _ in range(2)]
    assert [json.loads(step.as_numpy("SEEN").item())[0] for step in steps] == [2, 1]
    finals = [step.get_response().parameters["triton_final_response"].bool_param for step in steps]
    assert (finals, answers.empty()) == ([False, True], True)


def test_a_clients_own_id_can_be_used_again(server):
    assert [count(server, 2, sequence_id=7) for _ in range(3)] == [[[2, 1], [1, 1]]] * 3


def test_a_cancelled_request_is_seen_once_more_and_frees_its_slot(server):
    with server.client.stream("POST", "/v2/models/counter/generate_stream", json={"ACT": "0"}) as reply:
        next(reply.iter_lines())
    server.wait_for_log("saw the cancellation", timeout_s=30)
    wait_until(lambda: count(server, 1) == [[1, 1]])


def test_a_reload_lets_a_request_take_all_its_steps(server, repository):
    with server.client.stream("POST", "/v2/models/counter/generate_stream", json={"ACT": "0"}) as reply:
        lines = (line for line in reply.iter_lines() if line)
        next(lines)
        (repository / "counter/1/extra.py").touch()
        assert all("SEEN" in next(lines) for _ in range(150))  # long enough for the edit to be noticed
    server.wait_for_log("Reloaded counter", timeout_s=30)
    assert count(server, 1) == [[1, 1]]


def test_a_coroutine_is_released_when_it_returns_and_its_pool_can_make_calls(server):
    assert count(server, 0, "awaiter") == ["relayed"] * 2


def test_a_model_that_is_not_decoupled_answers_in_a_later_step(server):
    for _ in range(2):
        reply = server.client.post("/v2/models/retrier/generate", json={"ACT": "self.on_second_step()"})
        assert reply.json()["SEEN"] == '"again"'
    assert "Expected a None object" in failure(server, "retrier", "request.set_release_flags(2)")


def test_a_death_between_steps_frees_the_slot(server):
    action = "self.on_second_step() if request.flags() else os._exit(1)"
    assert "restarted" in server.client.post("/v2/models/retrier/generate", json={"ACT": action}).text
    assert evaluate(server, "retrier", "request.flags()") == 1
