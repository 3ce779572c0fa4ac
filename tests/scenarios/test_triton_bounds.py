"""gRPC's limits, the wait for a first load, and what a failed or unloaded model leaves behind."""

import json
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2

from handrail.protocols.grpc.wire import delimit
from tests.support.grpc_models import write_models
from tests.support.http2 import SERVICE, Http2Client, framed
from tests.support.memory import memory_cap
from tests.support.servers import serve, wait_until, write_files
from tests.support.triton_repositories import TENSORS, index, request_body, write_ensemble, write_model

LIMIT = 16 * 2**20
ENVIRONMENT = 'parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{}" }} }}'
FAILURES = {
    "unplanned": "'unplanned' cannot be served",
    "classless": "classless/1/model.py defines no class",
    "homeless": "names 'absent.tar.gz'",
    "unpacked": "unpacked/env.tar cannot be unpacked",
    "pipeline": "needs a model that failed: 'classless' failed to load: classless/1/model.py",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private place")
    models = write_models(folder / "the models", "mirror")
    write_model(models / "unplanned", config="response_cache { enable: true }")
    write_files(models / "classless", {"config.pbtxt": TENSORS, "1/model.py": ""})
    write_model(models / "homeless", config=ENVIRONMENT.format(folder / "absent.tar.gz"))
    write_model(models / "unpacked", config=ENVIRONMENT.format("$$TRITON_MODEL_DIRECTORY/env.tar"))
    (models / "unpacked/env.tar").write_text("no archive")
    write_ensemble(models / "pipeline", "classless")
    write_model(
        models / "slow", f"any(time.sleep(0.01) for _ in iter(pathlib.Path('{folder}/go').exists, True))"
    )
    write_model(models / "counting", "pb_utils.MetricFamily('own', '', pb_utils.MetricFamily.GAUGE).Metric()")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = [
        "--model-control-mode=explicit",
        "--load-model=mirror",
        f"--max-body-size={LIMIT}",
        "--max-queue=40",
    ]
    with serve(
        f"--model-repository={folder}/the models", *flags, env={"XDG_CACHE_HOME": str(folder)}
    ) as server:
        yield server
        assert "Traceback" not in server.log


def message_of(size):
    def with_data(count):
        inputs = [{"name": "UINT8", "datatype": "UINT8", "shape": [count]}]
        return service_pb2.ModelInferRequest(
            model_name="mirror", inputs=inputs, raw_input_contents=[bytes(count)]
        )

    data = with_data(2 * size - with_data(size).ByteSize()).SerializeToString()
    assert len(data) == size
    return data


def connect(server):
    options = {"max_receive_message_length": -1, "use_local_subchannel_pool": 1}
    return grpc.insecure_channel(
        server.grpc_address, [(f"grpc.{name}", value) for name, value in options.items()]
    )


def infer(server, data, *, streams=False, **options):
    with connect(server) as channel:
        try:
            if streams:
                (_,) = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")(iter([data]), **options)
            else:
                channel.unary_unary(f"{SERVICE}/ModelInfer")(data, **options)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
    return "OK"


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_message_may_be_as_large_as_a_body(server, streams, compression):
    refusal = infer(server, message_of(LIMIT + 1), streams=streams, compression=compression)
    assert refusal.startswith("RESOURCE_EXHAUSTED")
    assert str(LIMIT) in refusal
    assert infer(server, message_of(LIMIT), streams=streams, compression=compression) == "OK"


def http_status(server, size):
    tensor = {"name": "UINT8", "datatype": "UINT8", "shape": [size], "parameters": {"binary_data_size": size}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return server.client.post(
        "/v2/models/mirror/infer", content=head + bytes(size), headers=headers
    ).status_code


@pytest.mark.parametrize(("connections", "calls", "size"), [(40, 225, 60_000), (4, 10, LIMIT)])
def test_half_sent_messages_share_the_room_of_http_bodies(server, connections, calls, size):
    half = framed(message_of(size))[:-1]
    with memory_cap(server, 480), ExitStack() as stalled:
        for _ in range(connections):
            client = stalled.enter_context(Http2Client(server.grpc_address))
            for number in range(calls):
                client.send(client.open("ModelStreamInfer" if number % 2 else "ModelInfer"), half)
        client.sync()
        assert "too many large requests" in client.status(min(client.ended))[1]
        assert "too many large requests" in infer(server, message_of(LIMIT))
        assert (http_status(server, LIMIT - 200), http_status(server, 1000)) == (503, 200)
        assert [infer(server, message_of(1000), streams=streams) for streams in (False, True)] == ["OK"] * 2
    wait_until(lambda: infer(server, message_of(LIMIT)) == "OK")


def test_clients_that_do_not_read_are_cut_off_and_keep_nobody_out(server):
    large, calls = message_of(LIMIT), []
    with memory_cap(server, 550, front_only=True), ExitStack() as stalled:
        for number in range(40):
            client = stalled.enter_context(Http2Client(server.grpc_address, reads_responses=False))
            client.send(
                call := client.open("ModelStreamInfer" if number % 2 else "ModelInfer"),
                framed(large),
                ends=True,
            )
            while call not in client.headers:
                client.receive()
            calls.append(partial(client.status, call))
            if len(calls) > 22:  # sixteen fit
                assert calls.pop(0)()[1] == "Too many responses were left unread."
        assert [infer(server, large, streams=streams) for streams in (False, True)] == ["OK"] * 2


def typed(name, count, field, values):
    """`values` are the encoded bytes of the contents' field."""
    entry = service_pb2.ModelInferRequest.InferInputTensor(
        name=name, datatype=name.replace("STRING", "BYTES"), shape=[count]
    )
    contents = delimit(5, delimit(field, [values]) if field else [values])
    return b"".join([b"\n\x06mirror", *delimit(5, [entry.SerializeToString(), *contents])])


LARGE_MESSAGES = {
    "16 million numbers": (lambda: typed("UINT8", 16 * 10**6, 4, b"\1" * 16 * 10**6), "OK"),
    "too many numbers": (lambda: typed("INT64", 1, 3, b"\1" * 16 * 10**6), "has 16000000 values"),
    "a million strings": (lambda: typed("STRING", 10**6, None, b"\x42\0" * 10**6), "OK"),
    "8 million inputs": (lambda: b"\x2a\0" * 8 * 10**6, "more than 1 MiB besides"),
    "16 million sizes": (
        lambda: b"".join(delimit(5, delimit(3, [bytes(16 * 10**6)]))),
        "more than 1 MiB besides",
    ),
}


@pytest.mark.parametrize("name", LARGE_MESSAGES)
def test_a_large_message_holds_up_no_probe(server, name):
    make, outcome = LARGE_MESSAGES[name]
    data, waits, front = make(), [], psutil.Process(server.process.pid)
    with memory_cap(server, 120, front_only=True), ThreadPoolExecutor(1) as thread:
        asked = thread.submit(infer, server, data)
        while not (asked.done() and waits):
            before_s = sum(front.cpu_times()[:2])  # not the clock, which a busy machine would run up
            server.client.get("/v2/health/live").raise_for_status()
            waits.append(sum(front.cpu_times()[:2]) - before_s)
    assert outcome in asked.result()
    assert max(waits) < 0.25


def test_the_wait_for_a_first_load_is_bounded(server, folder):
    with ThreadPoolExecutor(42) as pool:
        pool.submit(server.client.post, "/v2/repository/models/slow/load")
        try:
            wait_until(lambda: index(server, "slow") == [("1", "LOADING")])
            asked = [
                pool.submit(server.client.post, "/v2/models/slow/infer", json=request_body())
                for _ in range(41)
            ]
            refused = next(as_completed(asked, timeout=60)).result()
        finally:
            (folder / "go").touch()
    assert "the limit is 40 (--max-queue)" in refused.text
    assert [one.result().status_code for one in asked].count(200) == 40


@pytest.mark.parametrize("name", FAILURES)
def test_a_failed_load_gives_clients_names_and_the_log_paths(server, name):
    logged = len(server.log)
    error = server.client.post(f"/v2/repository/models/{name}/load").json()["error"]
    assert FAILURES[name] in error
    assert "private place" not in error + server.client.post("/v2/repository/index").text
    wait_until(lambda: "private place" in server.log[logged:])


def test_a_models_own_metrics_go_when_it_is_unloaded(server):
    for action, is_shown in (("load", True), ("unload", False)):
        server.client.post(f"/v2/repository/models/counting/{action}").raise_for_status()
        assert ("\nown 0\n" in server.client.get("/metrics").text) == is_shown
