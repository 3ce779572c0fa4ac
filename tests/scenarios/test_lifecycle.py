"""Starting and stopping: health tells the truth, and no process outlives the server."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.servers import HANDRAIL, has_ended, run_handrail, serve, wait_until, write_files
from tests.support.unruly import held_call, tell, write_unruly_handler


@pytest.fixture
def folder(tmp_path):
    return write_unruly_handler(tmp_path / "unruly")


def refuses_connections(server):
    url = httpx.URL(server.url)
    with socket.socket() as probe:
        return probe.connect_ex((url.host, url.port)) != 0


def test_health_waits_for_every_model_and_so_does_an_early_request(folder, tmp_path):
    (folder / "hold_load").touch()
    with serve(folder, write_unruly_handler(tmp_path / "quick"), wait=False) as server:
        assert server.client.post("/models/quick", json={"inputs": "pid"}).status_code == 200
        response = server.client.get("/health")
        assert (response.status_code, response.json()) == (503, {"error": "Not ready: 'unruly' is loading."})
        with ThreadPoolExecutor(1) as pool:
            early = pool.submit(tell, server, "note", text="early")
            (folder / "hold_load").unlink()
        assert early.result().json() == ["early"]
        for path in ("/health", "/"):
            response = server.client.get(path)
            assert (response.status_code, response.text) == (200, "Ok")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_package", "ModuleNotFoundError: No module named 'no_such_package'"),
        ("class EndpointHandler(:", "SyntaxError"),
        ("class Handler: ...", "defines no class EndpointHandler"),
        ("class EndpointHandler:\n def __init__(self, path): 1 / 0", "ZeroDivisionError: division by zero"),
        ("class EndpointHandler:\n def __init__(self, path): ...", "has no __call__ method"),
        ("import os; os._exit(9)", "its worker exited with status 9"),
        ("raise SystemExit(4)", "its worker exited with status 4"),
    ],
)
def test_a_handler_that_cannot_load_ends_the_server_with_the_cause(tmp_path, source, cause):
    result = run_handrail("serve", write_files(tmp_path / "broken", {"handler.py": source}), "--port", "0")
    assert result.returncode == 1
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("error: 'broken' failed to load: ")
    assert cause in last_line


BROKEN_HANDLER = {"handler.py": "class EndpointHandler:\n def __init__(self, path): 1 / 0"}
BROKEN_TRITON_MODEL = {
    "config.pbtxt": 'backend: "python" instance_group { kind: KIND_CPU count: %d }',
    "1/model.py": "class TritonPythonModel:\n def initialize(self, args): 1 / 0\n def execute(self, _): ...",
}


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("is_handler", [True, False])
def test_a_failed_load_shows_the_users_traceback_once(tmp_path, is_handler, copies):
    if is_handler:
        files, flags = BROKEN_HANDLER, ["--workers", copies, *["--shared-tmp"] * (copies > 1)]
    else:
        config = BROKEN_TRITON_MODEL["config.pbtxt"] % copies
        files, flags = BROKEN_TRITON_MODEL | {"config.pbtxt": config}, []
    result = run_handrail("serve", write_files(tmp_path / "broken", files), "--port", "0", *flags)
    log = result.stdout + result.stderr
    assert (result.returncode, log.count("Traceback"), log.count('.py", line 2, in')) == (1, 1, 1), log


def test_one_failed_load_ends_the_other_workers(folder, tmp_path):
    broken = write_unruly_handler(tmp_path / "broken")
    write_files(broken, {"hold_load": "", "break_load": ""})
    with serve(folder, broken, wait=False) as server:
        pid = tell(server, "pid").json()
        (broken / "hold_load").unlink()
        assert server.process.wait(60) == 1
        assert has_ended(pid)


def test_a_worker_leads_its_own_process_group(folder):
    with serve(folder) as server:
        pid = tell(server, "pid").json()
        assert os.getpgid(pid) == pid


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_no_process_outlives_the_server(folder, number):
    with serve(folder) as server:
        pids = [tell(server, action).json() for action in ("pid", "fork", "start_program")]
        server.process.send_signal(number)
        status = server.process.wait(60)
        wait_until(lambda: all(map(has_ended, pids)))
        assert "Traceback" not in server.log
    if number != signal.SIGKILL:
        assert status == 0
        assert (folder / "exited_cleanly").exists()


def test_a_thread_that_never_ends_does_not_keep_the_worker_alive(folder):
    with serve(folder) as server:
        tell(server, "start_thread")
        pid = tell(server, "pid").json()
    assert server.process.returncode == 0
    assert has_ended(pid)


def test_a_request_in_flight_is_answered_before_the_server_stops(folder):
    with serve(folder) as server:
        with held_call(server, folder) as response:
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
        assert response.result().status_code == 200
        assert server.process.wait(60) == 0


def test_a_second_signal_ends_a_hung_call(folder):
    with serve(folder) as server, held_call(server, folder) as response:
        (worker,) = server.workers()
        server.process.terminate()
        wait_until(lambda: refuses_connections(server))
        server.process.terminate()
        assert response.result().status_code == 503
        assert response.result().json() == {"error": "The server is shutting down."}
        assert server.process.wait(60) == 0
        assert has_ended(worker.pid)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("restarting", [False, True])
def test_a_signal_ends_a_load_in_progress(folder, restarting):
    if not restarting:
        (folder / "hold_load").touch()
    with serve(folder, wait=restarting) as server:
        if restarting:
            (folder / "hold_load").touch()
            (folder / "loading").unlink()
            tell(server, "hard_exit")
        wait_until((folder / "loading").exists)
        (worker,) = server.workers()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert has_ended(worker.pid)
        assert "Traceback" not in server.log


def test_an_interrupt_ends_run_without_waiting_for_the_call(folder):
    command = [HANDRAIL, "run", folder, "--prompt", "hold"]
    # A shell starts its background jobs with SIGINT ignored, and their children inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            wait_until((folder / "holding").exists)
        finally:
            process.send_signal(signal.SIGINT)
        # The worker writes to the same pipe, so this returns only when it has gone too.
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in errors
