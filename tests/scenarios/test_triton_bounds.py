"""gRPC's limits, the wait for a first load, and what a failed or unloaded model leaves behind."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.support.grpc_models import write_models
from tests.support.servers import serve, wait_until, write_files
from tests.support.triton_repositories import TENSORS, index, request_body, write_ensemble, write_model

LIMIT = 16 * 2**20
SERVICE = "/inference.GRPCInferenceService"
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
    """Its window does not grow, so that what it leaves unread stays with the server."""
    options = {"max_receive_message_length": -1, "http2.bdp_probe": 0, "use_local_subchannel_pool": 1}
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


def test_clients_that_do_not_read_fill_a_bounded_room_which_they_give_back(server):
    large = message_of(LIMIT)
    with ExitStack() as stalled:
        for _ in range(17):
            call = stalled.enter_context(connect(server)).stream_stream(f"{SERVICE}/ModelStreamInfer")(
                iter([large])
            )
            stalled.callback(call.cancel)
            call.initial_metadata()  # comes with the first response, or with a refusal
        for streams in (False, True):
            assert "too many large messages" in infer(server, message_of(2**17), streams=streams)
            assert infer(server, message_of(1000), streams=streams) == "OK"
    wait_until(lambda: infer(server, large) == "OK")
    assert [infer(server, large) for _ in range(17)] == ["OK"] * 17  # more than the room holds at once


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
