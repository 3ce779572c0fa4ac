"""A handler that crashes, hangs, prints or forks harms only its own request."""

import http.client
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.servers import has_ended, serve, wait_until
from tests.support.unruly import held_call, tell, write_unruly_handler


@pytest.fixture
def folder(tmp_path):
    return write_unruly_handler(tmp_path / "unruly")


@pytest.fixture
def server(folder):
    with serve(folder) as server:
        yield server


def health(server):
    return server.client.get("/health").status_code


def send_without_waiting(server, action, **parameters):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/", json.dumps({"inputs": action, "parameters": parameters}))
    health(server)  # a round trip that starts later, so the front has read the request
    return closing(connection)


def test_an_exception_is_a_400_with_its_text_and_a_traceback_in_the_log(server):
    pid = tell(server, "pid").json()
    response = tell(server, "missing_key")
    assert (response.status_code, response.json()) == (400, {"error": "'text'"})
    server.wait_for_log(r'handler\.py", line \d+, in missing_key[\s\S]*KeyError')
    assert tell(server, "pid").json() == pid


@pytest.mark.parametrize(
    ("action", "ending"),
    [
        ("hard_exit", "exited with status 7"),
        ("segfault", "signal 11"),
        ("exit_with_thread", "stopped serving"),
    ],
)
def test_a_crash_fails_its_request_and_a_new_worker_takes_the_next(server, action, ending):
    pid = tell(server, "pid").json()
    response = tell(server, action)
    assert response.status_code == 500
    assert ending in response.json()["error"]
    assert tell(server, "pid").json() == server.workers()[0].pid != pid
    assert has_ended(pid)


def test_a_request_queued_behind_a_crash_is_answered(server, folder):
    with (
        held_call(server, folder, then="hard_exit") as crash,
        send_without_waiting(server, "note", text="queued") as queued,
    ):
        (folder / "release").touch()
        assert json.load(queued.getresponse()) == ["queued"]
    assert crash.result().status_code == 500


def test_health_is_503_from_a_death_until_the_reload_ends(server, folder):
    (folder / "hold_load").touch()
    os.kill(tell(server, "pid").json(), signal.SIGKILL)
    wait_until(lambda: health(server) == 503)
    assert server.client.get("/health").json() == {"error": "Not ready: 'unruly' is restarting."}
    (folder / "hold_load").unlink()
    wait_until(lambda: health(server) == 200)
    assert tell(server, "pid").status_code == 200


def test_a_restart_that_fails_is_tried_again(server, folder):
    (folder / "break_load").touch()
    tell(server, "hard_exit")
    response = tell(server, "pid")
    assert (response.status_code, health(server)) == (503, 503)
    assert "failed to restart" in response.json()["error"]
    assert "the weights are missing" in server.log
    (folder / "break_load").unlink()
    wait_until(lambda: health(server) == 200)
    assert tell(server, "pid").status_code == 200


def test_a_hung_handler_holds_up_neither_health_nor_another_model(folder, tmp_path):
    with serve(folder, write_unruly_handler(tmp_path / "other")) as server, held_call(server, folder) as hung:
        assert health(server) == 200
        assert server.client.post("/models/other", json={"inputs": "pid"}).status_code == 200
        assert not hung.done()


def test_calls_run_one_at_a_time(server):
    texts = [f"client {number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda text: tell(server, "echo_through_self", text=text).json(), texts))
    assert answers == [[text, 1] for text in texts]


def test_queued_calls_run_in_order_and_one_whose_client_left_does_not_run(server, folder):
    with held_call(server, folder), send_without_waiting(server, "note", text="first"):
        with send_without_waiting(server, "note", text="gone"):
            pass
        with send_without_waiting(server, "note", text="last") as last:
            (folder / "release").touch()
            assert json.load(last.getresponse()) == ["first", "last"]
    assert "Traceback" not in server.log


def test_the_answer_to_a_client_that_left_goes_to_nobody_else(server, folder):
    with send_without_waiting(server, "hold"):
        wait_until((folder / "holding").exists)
    with send_without_waiting(server, "note", text="mine") as mine:
        (folder / "release").touch()
        assert json.load(mine.getresponse()) == ["mine"]


def test_output_goes_to_the_log_whatever_its_encoding(folder):
    with serve(folder, "--env", "PYTHONIOENCODING=ascii") as server:
        assert tell(server, "chatter", text="✓").json() == ""
        for text in (r"printed \u2713", "raw", "on standard error"):
            server.wait_for_log(re.escape(text), timeout_s=30)


def test_a_crash_is_noticed_while_children_live_and_takes_them_along(server):
    children = [tell(server, action).json() for action in ("fork", "start_program")]
    assert not any(map(has_ended, children))
    assert tell(server, "hard_exit").status_code == 500
    wait_until(lambda: all(map(has_ended, children)))


def test_a_forked_child_that_returns_does_not_answer(server):
    pid = tell(server, "pid").json()
    assert tell(server, "fork_and_return_twice").json() == "parent"
    assert tell(server, "pid").json() == pid


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_handler_can_use_multiprocessing(server, method):
    assert tell(server, "use_pool", method=method).json() == [1, 2]


def test_a_result_far_larger_than_the_socket_buffers_arrives_whole(server):
    assert tell(server, "repeat", text="0123456789", times=3_000_000).json() == "0123456789" * 3_000_000
