"""Where a request's time went, as its client, the log, the metrics and a collector see it.

A model that sleeps gives lower bounds, which hold on any machine. Generations are in test_model_metrics.
"""

import json
import os
import queue
import secrets
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.servers import serve, wait_until, write_files
from tests.support.timings import attributes_of, grpc_collector, http_collector, phases_of, read_timing
from tests.support.triton_actors import actor
from tests.support.triton_repositories import request_body, write_ensemble, write_model

KEY, PARENT = "sk-timing-0123", "00f067aa0ba902b7"
BEARER = {"authorization": f"Bearer {KEY}"}
SETTINGS = f"""
    keys = [{{ name = "ada", secret = "{KEY}" }}]
    models = [{{ target = "./sleeper" }}, {{ target = "./repository" }}]
"""
HANDLER = """
    import os, pathlib, time

    class EndpointHandler:
        def __init__(self, path):
            while pathlib.Path(path, "closed").exists():
                time.sleep(0.01)

        def __call__(self, data):
            if isinstance(order := data["inputs"], list):
                return (1 / time_s + (time.sleep(time_s) or 0) for time_s in order)
            while isinstance(order, str) and os.path.exists(order):
                time.sleep(0.01)
            return os.getpid()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_files(
        tmp_path_factory.mktemp("timing"), {"sleeper/handler.py": HANDLER, "s.toml": SETTINGS}
    )
    write_files(folder / "repository", actor("asker"))
    write_model(folder / "repository/inner")
    write_ensemble(folder / "repository/twice", "inner", "inner")
    return folder


@pytest.fixture(scope="module")
def collector():
    with http_collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(folder, collector):
    flags = ["--access-log", "--log-format", "json", "--grpc-port", 0]
    with serve(folder / "s.toml", *flags, env=collector.variables | {"OTEL_SERVICE_NAME": "shop"}) as server:
        server.client.headers.update(BEARER)
        yield server


def traced(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "x-request-id": trace_id}


def entries(server, request_id):
    lines = [line for line in server.log.split("\n")[:-1] if request_id in line]
    return [entry for entry in map(json.loads, lines) if "duration_ms" in entry]


def entry_of(server, request_id):
    return wait_until(lambda: entries(server, request_id))[0]


def spans_of(collector, trace_id):
    """The request's span, which ends last, and its children."""
    wait_until(lambda: any(span.parent_span_id.hex() == PARENT for span in collector.spans(trace_id)))
    *children, root = collector.spans(trace_id)
    assert {child.parent_span_id for child in children} <= {root.span_id}
    return root, children


def samples(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value_of(server, name, **labels):
    named = (one for one in samples(server) if one.name == f"handrail_{name}")
    return sum(one.value for one in named if labels.items() <= one.labels.items())


def ask(server, order, headers=None):
    return server.client.post("/models/sleeper", json={"inputs": order}, headers=headers)


def open_later(server, gate):
    """Once a request has waited for 50 ms."""
    wait_until(lambda: value_of(server, "requests_waiting", model="sleeper"))
    time.sleep(0.05)
    gate.unlink()


def test_the_header_the_log_the_metrics_and_the_spans_agree(server, collector, tmp_path):
    (gate := tmp_path / "gate").touch()
    trace_id, headers = traced()
    queued = {"name": "model_request_phase_seconds_sum", "model": "sleeper", "key": "ada", "phase": "queue"}
    before_s, began_ns = value_of(server, **queued), time.time_ns()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, server, str(gate))
        wait_until(lambda: value_of(server, "requests_running", model="sleeper"))
        second = pool.submit(ask, server, 0, headers)
        open_later(server, gate)
    ahead, timing = (read_timing(one.result().headers["server-timing"]) for one in (first, second))
    assert (timing["model"], timing["key"], phases_of(timing)) == ("sleeper", "ada", ["queue", "compute"])
    assert min(ahead["compute"], timing["queue"]) >= 50

    entry = entry_of(server, trace_id)
    assert (entry["model"], entry["key"], entry["trace_id"]) == ("sleeper", "ada", trace_id)
    logged = [entry[name] for name in ("queue_ms", "compute_ms", "duration_ms")]
    assert logged == pytest.approx([timing["queue"], timing["compute"], timing["total"]], abs=0.011)
    counted_ms = (value_of(server, **queued) - before_s) * 1000
    assert counted_ms == pytest.approx(ahead["queue"] + timing["queue"], abs=0.02)

    root, children = spans_of(collector, trace_id)
    spent = {one.name: (one.end_time_unix_nano - one.start_time_unix_nano) / 1e6 for one in children}
    assert spent == pytest.approx({name: timing[name] for name in ("queue", "compute")}, abs=0.011)
    assert began_ns < root.start_time_unix_nano < root.end_time_unix_nano < time.time_ns()
    known = {"handrail.model": "sleeper", "handrail.key": "ada", "http.response.status_code": 200}
    assert (root.kind, attributes_of(root).items() >= known.items()) == (root.SPAN_KIND_SERVER, True)
    assert attributes_of(collector.batches[0].resource)["service.name"] == "shop"
    assert KEY not in server.log + str(collector.batches)


def test_waiting_for_a_worker_to_load_is_told_from_the_queue(server, folder):
    (gate := folder / "sleeper/closed").touch()
    os.kill(ask(server, 0).json(), signal.SIGKILL)
    wait_until(lambda: value_of(server, "worker_restarts_total", model="sleeper"))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, server, 0)
        open_later(server, gate)
    assert read_timing(reply.result().headers["server-timing"])["load"] >= 50


def test_a_stream_ends_with_its_whole_timing_for_those_who_ask(server):
    assert "server-timing" not in ask(server, [0.01]).text
    *_, comment, _ = ask(server, [0.01, 0.05], {"prefer": "server-timing"}).text.split("\n\n")
    assert read_timing(comment.removeprefix(": server-timing: "))["compute"] >= 60

    body = b'{"inputs": [0.01, 0.05]}'
    head = f"POST /models/sleeper HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {KEY}\r\nte: trailers"
    head += f"\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.client.base_url.port), 60) as connection:
        connection.sendall(head.encode() + body)
        with connection.makefile("rb") as answer:
            trailer = answer.read().decode().partition("\r\n0\r\nserver-timing: ")[2]
    assert read_timing(trailer.removesuffix("\r\n\r\n"))["compute"] >= 60


def test_an_error_inside_a_stream_is_in_the_log_and_the_span(server, collector):
    trace_id, headers = traced()
    assert ask(server, [0.01, 0], headers).status_code == 200
    root, _ = spans_of(collector, trace_id)
    assert entry_of(server, trace_id)["error"] == attributes_of(root)["error.type"] == "user_code"
    assert root.status.code == root.status.STATUS_CODE_ERROR


def test_the_time_of_a_model_that_another_calls_has_spans_of_its_own(server, collector):
    inputs = "[pb_utils.Tensor('IN', np.array(['a']))]"
    call = f"pb_utils.InferenceRequest(model_name='inner', requested_output_names=[], inputs={inputs})"
    for path, body, expected in [
        ("twice/infer", request_body(), ["inner", "inner"]),
        ("asker/generate", {"ACT": f"[say({call}.exec().has_error())]"}, ["asker", "inner", "asker"]),
    ]:
        trace_id, headers = traced()
        reply = server.client.post(f"/v2/models/{path}", json=body, headers=headers)
        timing = read_timing(reply.raise_for_status().headers["server-timing"])
        assert (timing["model"], phases_of(timing)) == (path.split("/")[0], ["queue", "compute"])
        computing = [one for one in spans_of(collector, trace_id)[1] if one.name == "compute"]
        assert [attributes_of(one)["handrail.model"] for one in computing] == expected


def test_grpc_has_it_in_the_trailers_and_each_request_of_a_stream_has_a_line(server, collector):
    tensor = {"name": "IN", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"a"]}}
    request = service_pb2.ModelInferRequest(model_name="inner", inputs=[tensor])
    trace_id, headers = traced()
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        _, call = infer.with_call(request, metadata=[*(BEARER | headers).items()])
    timing = read_timing(dict(call.trailing_metadata())["server-timing"])
    assert (timing["model"], timing["key"], phases_of(timing)) == ("inner", "ada", ["queue", "compute"])
    assert spans_of(collector, trace_id)[0].name == "inference.GRPCInferenceService/ModelInfer"

    tensor = triton.InferInput("IN", [1], "BYTES").set_data_from_numpy(np.array(["a"], object))
    errors = queue.Queue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: errors.put(error), headers=BEARER | {"x-request-id": "s-1"})
        for name in ("inner", "twice"):
            client.async_stream_infer(name, [tensor])
            assert errors.get(timeout=60) is None
    wait_until(lambda: len(entries(server, '"s-1"')) == 3)
    assert [entry.get("model") for entry in entries(server, '"s-1"')] == ["inner", "twice", None]
    assert value_of(server, "grpc_requests_total", method="ModelStreamInfer") == 1


def test_a_clients_text_is_no_label_and_an_unsampled_trace_is_not_sent(server, collector):
    unsampled, headers = traced("00")
    ask(server, 0, headers)
    assert ask(server, 0, {"traceparent": "00-stray", "tracestate": "stray", "baggage": "stray"}).is_success
    trace_id, headers = traced()
    refused = server.client.post("/v1/completions", json={"model": "stray", "prompt": "Hi"}, headers=headers)
    assert (refused.status_code, "server-timing" in refused.headers) == (404, False)
    spans_of(collector, trace_id)
    assert collector.spans(unsampled) == []
    assert "stray" not in server.log + str(samples(server)) + str(collector.batches)


def test_spans_go_over_grpc_too_and_the_last_are_sent_at_the_end(folder):
    trace_id, headers = traced()
    with grpc_collector() as collector:
        with serve(
            folder / "sleeper", env=collector.variables | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
        ) as one:
            ask(one, 0, headers)
        assert [span.name for span in collector.spans(trace_id)][:2] == ["queue", "compute"]
