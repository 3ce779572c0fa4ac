"""Decoupled models, and models that call models."""

import json
import queue
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient

from tests.support.servers import serve, wait_until, write_files
from tests.support.triton_actors import DECOUPLED, TEXT_CONFIG, actor, evaluate, failure

TWO = "instance_group { count: 2 }"

CALLER = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor

    def ask(name, action, **options):
        inputs = [pb_utils.Tensor("ACT", np.array([action]))]
        return pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=[], **options)

    def read(response):
        if response.has_error():
            return [response.error().code().name, response.error().message()]
        return [json.loads(tensor.as_numpy()[0]) for tensor in response.output_tensors()]

    def from_threads():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda n: read(ask("callee", f"[say({n})]").exec())[0], range(40)))

    async def without_yielding(flag):
        pending = ask("callee", f"[say(os.mkdir({flag!r}))]").async_exec()
        while not os.path.exists(flag):
            time.sleep(0.01)
        stream = await ask("streamer", "self.emit(say(1), say(2))").async_exec(decoupled=True)
        return [say([read(await pending), *map(read, stream)])]

    async def give_up(flag):
        pending = ask("callee", f"[say(linger({flag!r}, request))]").async_exec()
        while not os.path.exists(flag):
            await asyncio.sleep(0.01)
        return [say(pending.cancel())]

    def twice(action):
        stream = ask("streamer", action).exec(decoupled=True)
        return [list(map(read, stream)) for _ in range(2)]

    def cancel_midway(action):
        stream = ask("streamer", action).exec(decoupled=True)
        first = read(next(stream))
        stream.cancel()
        return [first, *map(read, stream)]

    def problem_of(action):
        try:
            action()
        except pb_utils.TritonModelException as error:
            return error.message()

    def square(n):
        return read(ask("callee", f"[say({n} ** 2)]").exec())[0]

    def in_forks():
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return pool.map(square, range(6))

    def kill_a_fork(flag):
        call = ask("callee", f"[say(linger({flag!r}, request, 'its fork'))]")
        (child := multiprocessing.get_context("fork").Process(target=call.exec)).start()
        while not os.path.exists(flag):
            time.sleep(0.01)
        child.kill()

    def through(name, *later):
        action = f"[say(through(*{later}))]" if later else "[say('arrived')]"
        return read(ask(name, action).exec())[-1]

    async def without_waiting(flag):
        ask("caller", f"[say(os.mkdir({flag!r}))]").async_exec()
        await asyncio.sleep(0.6)  # past the server's checks for a deadlock
        return [say("left")]

    class TritonPythonModel(Actor):
        def initialize(self, args):
            self.early = problem_of(ask("callee", "[say(1)]").exec)
"""

CALLEE = """
    def linger(flag, request, cause='its awaitable'):
        os.mkdir(flag)
        while not request.is_cancelled():
            time.sleep(0.01)
        print("cancelled with", cause)

    TritonPythonModel = Actor
"""

STREAMER = """
    class TritonPythonModel(Actor):
        gate = asyncio.Event()

        def emit(self, *responses, last=None):
            for response in responses:
                self.request.get_response_sender().send(response)
            self.request.get_response_sender().send(last, FINAL)

        def linger(self, cause, *later, last=None):
            def wait(sender):
                sender.send(say(os.getpid()))
                while not sender.is_cancelled():
                    time.sleep(0.01)
                for response in later:
                    sender.send(response)
                sender.send(last, FINAL)
                print("cancelled", cause)

            threading.Thread(target=wait, args=[self.request.get_response_sender()]).start()

        def reuse_a_buffer(self):
            sender, buffer = self.request.get_response_sender(), np.zeros(1, np.int32)
            for buffer[0] in range(3):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("SEEN", buffer)]))
            sender.send(flags=FINAL)

        async def wait_at_gate(self, request):
            await self.gate.wait()
            request.get_response_sender().send(say("waited"), FINAL)

        async def open_gate(self, request):
            request.get_response_sender().send(say("opened"), FINAL)
            self.gate.set()

        async def stumble(self, error):
            raise error
"""

# Its exec() blocks the event loop, on which every later request of that instance would have to begin.
LOOPER = """
    class TritonPythonModel:
        async def execute(self, requests):
            (request,) = requests
            left = int(request.inputs()[0].as_numpy()[0])
            inputs = [pb_utils.Tensor("ACT", np.array([str(left - 1)]))]
            call = pb_utils.InferenceRequest(model_name="looper", inputs=inputs, requested_output_names=[])
            await asyncio.sleep(0.05)  # its batch has ended
            response = next(call.exec(decoupled=True)) if left else say("arrived")
            request.get_response_sender().send(response, FINAL)
"""

RELAY = """
    platform: "ensemble"
    ensemble_scheduling { step {
        model_name: "caller" model_version: -1
        input_map { key: "ACT" value: "ACT" } output_map { key: "SEEN" value: "SEEN" }
    } }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = actor("caller", CALLER) | actor("callee", CALLEE) | actor("streamer", STREAMER, DECOUPLED)
    files |= actor("twin", CALLER, TWO) | actor("looper", LOOPER, TWO + DECOUPLED)
    files |= {"relay/config.pbtxt": TEXT_CONFIG + RELAY, "relay/1/.keep": ""}
    with serve(write_files(tmp_path_factory.mktemp("repository"), files)) as running:
        yield running


@contextmanager
def grpc_stream(server):
    """Yields a function that sends an action to the streamer, and one that reads the next response."""
    arrivals = queue.SimpleQueue()

    def send(action):
        tensor = grpcclient.InferInput("ACT", [1], "BYTES").set_data_from_numpy(np.array([action], object))
        client.async_stream_infer("streamer", [tensor], enable_empty_final_response=True)

    def receive():
        result, error = arrivals.get(timeout=60)
        if error:
            return error.message()
        seen = result.as_numpy("SEEN")
        is_final = result.get_response().parameters["triton_final_response"].bool_param
        return None if seen is None else seen.tolist()[0], is_final

    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        try:
            yield send, receive
        finally:
            client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize(
    ("action", "responses"),
    [
        ("self.emit()", [(None, True)]),
        ("self.emit(say(1), last=say(2))", [(b"1", False), (b"2", True)]),
        ("self.emit(fault('no'), say(1))", ["no", (b"1", False), (None, True)]),
        ("self.emit(last=fault('no'))", ["no"]),
        ("self.reuse_a_buffer()", [(0, False), (1, False), (2, False), (None, True)]),
    ],
)
def test_a_decoupled_model_sends_any_number_of_responses(server, action, responses):
    with grpc_stream(server) as (send, receive):
        send(action)
        assert [receive() for _ in responses] == responses


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("[say(1)]", "must return None"),
        ("self.stumble(KeyError('lost'))", "KeyError: 'lost'"),
        ("self.stumble(KeyboardInterrupt())", "KeyboardInterrupt"),
    ],
)
def test_a_failure_in_a_decoupled_execute_ends_the_request(server, action, cause):
    with grpc_stream(server) as (send, receive):
        send(action)
        assert cause in receive()


def test_a_decoupled_models_coroutines_overlap(server):
    with grpc_stream(server) as (send, receive):
        send("self.wait_at_gate(request)")
        send("self.open_gate(request)")
        assert {receive(), receive()} == {(b'"opened"', True), (b'"waited"', True)}


def test_cancelling_a_grpc_stream_reaches_the_sender(server):
    with grpc_stream(server) as (send, receive):
        send("self.linger('over gRPC')")
        receive()
    server.wait_for_log("cancelled over gRPC", timeout_s=30)


def test_an_http_hang_up_reaches_a_sender_that_is_silent(server):
    body = {"ACT": "self.linger('over HTTP')"}
    with server.client.stream("POST", "/v2/models/streamer/generate_stream", json=body) as response:
        next(response.iter_lines())
    server.wait_for_log("cancelled over HTTP", timeout_s=30)


def test_a_call_carries_the_requests_fields_there_and_the_parameters_back(server):
    fields = "request.request_id(), request.correlation_id(), request.flags(), request.timeout()"
    action = f"[say([{fields}, request.parameters()], parameters={{'n': 2}})]"
    options = "request_id='r', correlation_id=np.int64(7), flags=3, timeout=9, parameters={'k': True}"
    called = f"ask('callee', {action!r}, model_version=1, {options}).exec()"
    seen = evaluate(server, "caller", f"[read(response := {called}), response.parameters()]")
    assert seen == [[["r", 7, 3, 9, '{"k":true}']], '{"n":2}']


def test_a_models_name_may_come_straight_from_a_bytes_tensor(server):
    name = "np.array([b'callee'], object)[0]"
    called = f"pb_utils.is_model_ready({name}, b'1'), read(ask({name}, '[say(1)]').exec())"
    assert evaluate(server, "caller", f"[{called}]") == [True, [1]]


def test_a_model_may_pass_on_its_inputs_and_return_anothers_response(server):
    forward = "pb_utils.InferenceRequest(inputs=request.inputs(), requested_output_names=['SEEN'], "
    action = f"[{forward}model_name='callee').exec() if 'ask' in globals() else say('from the callee')]"
    response = server.client.post("/v2/models/caller/generate", json={"ACT": action})
    assert json.loads(response.json()["SEEN"]) == "from the callee"


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ("ask('absent', '')", "Failed for execute the inference request. Model 'absent' is not ready."),
        ("ask('callee', '', model_version=2)", "version 2 is not found"),
        ("ask('callee', 1.5)", "data-type is 'FP64'"),
        ("ask('callee', '1 / 0')", "ZeroDivisionError"),
        ("ask('callee', '[fault(\"its own words\")]')", "its own words"),
        ("ask('streamer', 'self.emit()')", "Model streamer is using the decoupled."),
    ],
)
def test_a_failed_call_is_a_response(server, request_, cause):
    code, message = evaluate(server, "caller", f"read({request_}.exec())")
    assert code == "INTERNAL"
    assert cause in message


def test_threads_each_get_their_own_answers(server):
    assert evaluate(server, "caller", "from_threads()") == list(range(40))


def test_an_async_call_starts_before_it_is_awaited(server, tmp_path):
    response = server.client.post(
        "/v2/models/caller/generate", json={"ACT": f"without_yielding('{tmp_path}/f')"}
    )
    assert json.loads(response.json()["SEEN"]) == [[None], [1], [2], []]


@pytest.mark.parametrize(
    ("action", "responses"),
    [
        ("self.emit()", [[]]),
        ("self.emit(say(1), last=say(2))", [[1], [2]]),
        ("self.emit(fault('no'), say(1))", [["INTERNAL", "no"], [1], []]),
        ("self.emit(say(1), last=fault('no'))", [[1], ["INTERNAL", "no"]]),
    ],
)
def test_a_stream_of_responses_can_be_read_twice(server, action, responses):
    assert evaluate(server, "caller", f"twice({action!r})") == [responses, responses]


def test_a_plain_model_may_be_called_as_a_stream(server):
    assert evaluate(server, "caller", "list(map(read, ask('callee', '[say(1)]').exec(True)))") == [[1]]


@pytest.mark.parametrize(
    ("ending", "responses"),
    [
        ("last=fault('as asked', pb_utils.TritonError.CANCELLED)", [["CANCELLED", "as asked"]]),
        ("say(1), last=say(2)", [[1], [2]]),
    ],
    ids=["obeyed", "ignored"],
)
def test_a_cancelled_stream_ends_as_its_callee_chooses(server, ending, responses):
    action = f"self.linger('by its caller', {ending})"
    assert evaluate(server, "caller", f"cancel_midway({action!r})")[1:] == responses


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        (["caller"], "no instance is free: 'caller' -> 'caller'."),
        (["relay"], "no instance is free: 'caller' -> 'caller'."),
        (["twin", "caller"], "no instance is free: 'twin' -> 'caller' -> 'twin'."),
        (["twin", "twin"], "arrived"),
        (["twin", "twin", "twin"], "no instance is free: 'twin' -> 'twin'."),
    ],
)
def test_a_cycle_of_calls_fails_when_it_finds_no_free_instance(server, names, outcome):
    assert outcome in evaluate(server, "caller", f"through(*{names})")


@pytest.mark.parametrize(("depth", "outcome"), [(1, "arrived"), (2, "free: 'looper' -> 'looper'.")])
def test_an_instance_that_is_blocked_between_batches_gets_no_calls(server, depth, outcome):
    assert outcome in server.client.post("/v2/models/looper/generate", json={"ACT": str(depth)}).text


def test_a_model_may_call_itself_if_it_does_not_wait(server, tmp_path):
    body = {"ACT": f"without_waiting('{tmp_path}/flag')"}
    assert server.client.post("/v2/models/caller/generate", json=body).json()["SEEN"] == '"left"'
    wait_until((tmp_path / "flag").exists)


def test_cancelling_an_awaitable_cancels_its_call(server, tmp_path):
    server.client.post("/v2/models/caller/generate", json={"ACT": f"give_up('{tmp_path}/flag')"})
    server.wait_for_log("cancelled with its awaitable", timeout_s=30)


def test_calls_are_refused_in_initialize(server):
    assert "BLS is only supported during the 'execute' function." in evaluate(server, "caller", "self.early")


def test_a_pool_of_forked_processes_can_make_calls(server):
    assert evaluate(server, "caller", "in_forks()") == [0, 1, 4, 9, 16, 25]


def test_a_forks_death_cancels_its_calls(server, tmp_path):
    evaluate(server, "caller", f"kill_a_fork('{tmp_path}/flag')")
    server.wait_for_log("cancelled with its fork", timeout_s=30)


def test_a_callers_death_cancels_its_calls(server):
    action = "[next(ask('streamer', 'self.linger(\"by a death\")').exec(True)), os._exit(1)]"
    assert "restarted" in failure(server, "caller", action)
    server.wait_for_log("cancelled by a death", timeout_s=30)


def test_a_model_killed_mid_stream_fails_the_stream_and_is_restarted(server):
    with grpc_stream(server) as (send, receive):
        send("self.linger('never')")
        first_pid, _ = receive()
        psutil.Process(int(first_pid)).kill()
        assert "signal 9" in receive()
        wait_until(lambda: server.client.get("/v2/models/streamer/ready").is_success)
        send("self.emit(last=say(os.getpid()))")
        second_pid, is_final = receive()
        assert is_final
        assert second_pid != first_pid
