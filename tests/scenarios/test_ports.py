"""The three ports: which of them open, and how gRPC's calls end when the server stops."""

import queue
import socket
from pathlib import Path

import httpx
import psutil
import pytest
import tritonclient.grpc as triton

from tests.support.grpc_models import open_stream, said, steps, write_models
from tests.support.servers import run_handrail, serve, wait_until
from tests.support.unruly import write_unruly_handler


def listening(server):
    sockets = psutil.Process(server.process.pid).net_connections("tcp")
    return [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("flag", ["--grpc-port", "--metrics-port"])
def test_a_port_in_use_is_reported_with_its_flag_before_any_model_is_looked_for(flag):
    # Two gRPC servers would share a port, each taking some of the connections, if both allowed it.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        result = run_handrail("serve", "./missing", "--port", 0, flag, port)
    assert result.stderr == f"error: Port {port} is in use; choose another with {flag}.\n"


def test_one_port_cannot_serve_twice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    result = run_handrail("serve", write_models(tmp_path, "plain"), "--port", port, "--grpc-port", port)
    assert result.stderr == f"error: Port {port} is in use; choose another with --grpc-port.\n"


def test_a_server_that_no_request_could_reach_is_refused():
    result = run_handrail("serve", "./missing", "--allow-http=false", "--allow-grpc=false")
    assert result.stderr.startswith("error: --allow-http and --allow-grpc are both false")


def test_without_a_triton_model_grpc_is_not_even_loaded(tmp_path):
    with serve(write_unruly_handler(tmp_path / "unruly")) as server:
        assert (server.grpc_address, server.metrics_url, len(listening(server))) == (None, None, 1)
        assert "_httpunk" not in Path(f"/proc/{server.process.pid}/maps").read_text()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_grpc_and_metrics_are_served_without_http(tmp_path, host):
    if ":" in host and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    flags = [f"--model-repository={write_models(tmp_path, 'plain')}", "--allow-http=false", "--host", host]
    with serve(*flags, env={"GRPC_ENABLE_FORK_SUPPORT": "1"}) as server:
        assert server.url == f"grpc://{server.grpc_address}"
        assert [address.ip.removeprefix("::ffff:") for address in listening(server)] == [host] * 2
        with triton.InferenceServerClient(server.grpc_address) as client:
            worker = psutil.Process(said(client.infer("plain", steps(["process"])))["pid"])
        assert worker.environ()["GRPC_ENABLE_FORK_SUPPORT"] == "1"
        metrics = httpx.get(server.metrics_url, trust_env=False).text
        assert 'nv_inference_count{model="plain",version="1"} 1' in metrics
        assert httpx.get(server.metrics_url.replace("/metrics", "/v2"), trust_env=False).status_code == 404


def test_a_signal_lets_calls_in_flight_finish_and_waits_for_no_idle_stream(tmp_path):
    began, go, answers = tmp_path / "began", tmp_path / "go", queue.Queue()
    folder = write_models(tmp_path / "models", "plain", "decoupled")
    with (
        serve(f"--model-repository={folder}", "--exit-timeout-secs=600") as server,
        open_stream(server) as busy,
        open_stream(server) as idle,
    ):
        idle.send("plain", ["say", "opened"])
        busy.send("decoupled", ["say", "before"], ["await file", go], ["say", "after"])
        assert (said(idle.receive()), said(busy.receive())) == ("opened", "before")
        inputs = steps(["touch", began], ["await file", go], ["say", "unary"])
        busy.client.async_infer("plain", inputs, lambda result, error: answers.put(error or result))
        wait_until(began.exists)
        server.process.terminate()
        assert idle.receive().message() == "The server is shutting down."
        wait_until(lambda: not listening(server))
        go.touch()
        assert (said(answers.get(timeout=60)), said(busy.receive())) == ("unary", "after")
        assert busy.receive().status() == "StatusCode.UNAVAILABLE"
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("drain_s", [600, 0], ids=["second signal", "end of the drain"])
def test_a_call_that_never_ends_is_failed(tmp_path, drain_s):
    folder = write_models(tmp_path, "decoupled")
    with serve(folder, f"--exit-timeout-secs={drain_s}") as server, open_stream(server) as stream:
        stream.send("decoupled", ["say", 0], ["await file", tmp_path / "never"])
        stream.receive()
        server.process.terminate()
        if drain_s:
            wait_until(lambda: not listening(server))
            server.process.terminate()
        assert stream.receive().message() == "The server is shutting down."
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
