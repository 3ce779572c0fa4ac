"""A worker that hangs or dies, or a queue that fills, costs only the requests concerned."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from tests.support.servers import has_ended, serve, wait_until, write_files
from tests.support.unruly import held_call, tell, write_unruly_handler

STREAMER = {
    "config.pbtxt": """
        backend: "python"
        model_transaction_policy { decoupled: true }
        input [{ name: "HEEDS" data_type: TYPE_BOOL dims: [1] }]
        output [{ name: "PID" data_type: TYPE_INT32 dims: [1] }]
        instance_group [{ kind: KIND_CPU }]
    """,
    "1/model.py": """
        import os, threading, time
        import numpy as np
        import triton_python_backend_utils as pb_utils

        class TritonPythonModel:
            def execute(self, requests):
                threading.Thread(target=self.stream, args=requests, daemon=True).start()

            def stream(self, request):
                sender = request.get_response_sender()
                heeds = pb_utils.get_input_tensor_by_name(request, "HEEDS").as_numpy()[0]
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("PID", np.int32([os.getpid()]))]))
                while not (heeds and sender.is_cancelled()):
                    time.sleep(0.01)
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
}


@pytest.fixture
def folder(tmp_path):
    return write_unruly_handler(tmp_path / "unruly")


def metric(server, name):
    lines = server.client.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(name))


def queue_behind(server, pool, count, action, **parameters):
    """One by one, so that they wait in this order."""
    futures = []
    for _ in range(count):
        waiting = metric(server, "inf_queue_size")
        futures.append(pool.submit(tell, server, action, **parameters))
        wait_until(lambda: metric(server, "inf_queue_size") > waiting)  # noqa: B023
    return futures


def test_a_hang_in_native_code_fails_its_request_alone(folder):
    with serve(folder, "--timeout", "1") as server, ThreadPoolExecutor() as pool:
        pid = tell(server, "pid").json()
        hung = pool.submit(tell, server, "hang_holding_the_gil")
        wait_until((folder / "holding").exists)
        (folder / "hold_load").touch()
        (queued,) = queue_behind(server, pool, 1, "pid")
        assert hung.result().status_code == 504
        assert "within 1 s (--timeout)" in hung.result().json()["error"]
        wait_until(lambda: server.client.get("/health").status_code == 503)
        (folder / "hold_load").unlink()
        assert queued.result().json() == server.workers()[0].pid != pid
        assert has_ended(pid)
        assert "kept a request past --timeout" in server.log
        counts = [metric(server, f"handrail_{name}_total") for name in ("timeouts", "worker_restarts")]
        assert counts == [1, 1]


def test_a_stream_past_its_deadline_is_cancelled_and_its_worker_ended_only_if_it_goes_on(tmp_path):
    def stream(*, heeds):
        text = server.client.post("/v2/models/streamer/generate_stream", json={"HEEDS": heeds}).text
        first, last = (json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[:-1])
        assert "--timeout" in last["error"]
        return first["PID"]

    with serve(write_files(tmp_path / "streamer", STREAMER), "--timeout", "0.5") as server:
        pid = stream(heeds=True)
        assert stream(heeds=False) == pid
        wait_until(lambda: has_ended(pid))
        assert stream(heeds=True) != pid
        assert server.log.count("is being restarted") == 1
        assert metric(server, "handrail_timeouts_total") == 3


def test_a_full_queue_refuses_at_once_on_every_protocol(folder):
    with serve(folder, "--max-queue", "2", "--grpc-port", "0") as server, ThreadPoolExecutor() as pool:
        with held_call(server, folder), grpcclient.InferenceServerClient(server.grpc_address) as client:
            queued = queue_behind(server, pool, 2, "pid")
            body = {"json_input": json.dumps({"inputs": "pid"})}
            for refusal in tell(server, "pid"), server.client.post("/v2/models/unruly/generate", json=body):
                assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
                assert "the limit is 2 (--max-queue)" in refusal.json()["error"]
            tensor = grpcclient.InferInput("json_input", [1], "BYTES")
            tensor.set_data_from_numpy(np.array([body["json_input"]], dtype=object))
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*--max-queue"):
                client.infer("unruly", [tensor])
        assert [one.result().status_code for one in queued] == [200, 200]
        assert tell(server, "pid").status_code == 200


def test_keys_take_turns_in_the_queue_and_one_cannot_fill_it_against_another(folder):
    flags = ("--max-queue", "4", "--api-key", "heavy", "--api-key", "light")
    with serve(folder, *flags) as server, ThreadPoolExecutor(6) as pool:
        server.client.headers["authorization"] = "Bearer heavy"
        with held_call(server, folder):
            for key, share in (("heavy", 4), ("light", 2)):
                server.client.headers["authorization"] = f"Bearer {key}"
                queue_behind(server, pool, share, "note", text=key)
                assert tell(server, "pid").status_code == 503
        pool.shutdown()
        assert tell(server, "note", text="end").json() == [*["light", "heavy"] * 2, "heavy", "heavy", "end"]


def test_a_worker_killed_for_memory_leaves_the_requests_that_it_had_not_begun(folder):
    with serve(folder) as server, ThreadPoolExecutor() as pool:
        pid = [tell(server, "pid").json() for _ in range(5)][-1]  # quick, so the next are sent early
        with held_call(server, folder) as held:
            queued = [queue_behind(server, pool, 1, "note", text=text)[0] for text in "abc"]
            os.kill(pid, signal.SIGKILL)
            assert (held.result().status_code, "signal 9" in held.result().text) == (500, True)
        assert [one.result().json() for one in queued] == [["a"], ["a", "b"], ["a", "b", "c"]]


def test_a_worker_that_native_code_holds_does_not_outlive_a_killed_server(folder):
    with serve(folder) as server, ThreadPoolExecutor() as pool:
        pids = [tell(server, action).json() for action in ("pid", "fork")]
        pool.submit(tell, server, "hang_holding_the_gil")
        wait_until((folder / "holding").exists)
        server.process.kill()
        wait_until(lambda: all(map(has_ended, pids)), timeout_s=20)
