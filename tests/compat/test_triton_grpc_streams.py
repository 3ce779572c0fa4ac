import asyncio
import os
import signal

import grpc
import pytest
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc import service_pb2

from tests.support.grpc_models import is_final, open_stream, said, steps, write_models
from tests.support.servers import serve, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_models(tmp_path_factory.mktemp("models"), "plain", "decoupled", "sequence")
    with serve(folder, "--grpc-header-forward-pattern", "team") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def stream(server):
    with open_stream(server, {"team": "blue"}) as stream:
        yield stream


def test_a_decoupled_model_is_heard_as_it_speaks_and_after_a_half_close(stream, tmp_path):
    stream.send("decoupled", ["say", 1], ["await file", tmp_path / "go"], ["say", 2], ["say last", 3])
    first = stream.receive()
    (tmp_path / "go").touch()
    heard = [(said(result), is_final(result)) for result in (first, *stream.rest())]
    assert heard == [(1, False), (2, False), (3, True)]


def test_a_final_flag_alone_is_sent_only_on_request(stream):
    stream.send("decoupled", ["say", 1], request_id="without")
    stream.send("decoupled", request_id="alone", enable_empty_final_response=True)
    stream.send("decoupled", ["say last", 1], request_id="flagged", enable_empty_final_response=True)
    stream.send("plain", ["say", 1], request_id="plain", enable_empty_final_response=True)
    heard = [(one.get_response().id, len(one.get_response().outputs), is_final(one)) for one in stream.rest()]
    assert sorted(heard) == [
        ("alone", 0, True),
        ("flagged", 1, True),
        ("plain", 1, True),
        ("without", 1, False),
    ]


def test_only_a_decoupled_models_responses_overtake(stream, tmp_path):
    stream.send("plain", ["await file", tmp_path / "go"], ["say", "slow"])
    stream.send("nothing")
    stream.send("sequence", ["say", "quick"], sequence_id=9, sequence_start=True, sequence_end=True)
    stream.send("decoupled", ["say", "overtakes"])
    assert said(stream.receive()) == "overtakes"
    (tmp_path / "go").touch()
    slow, unknown, quick = stream.rest()
    assert (said(slow), said(quick)) == ("slow", "quick")
    assert "unknown model" in unknown.message()


def test_sequences_that_share_a_stream_each_run_in_order(stream):
    for sequence_id in (7, "seven"):
        for step in range(20):
            flags = {"sequence_start": step == 0, "sequence_end": step == 19}
            stream.send("sequence", ["remember", step], sequence_id=sequence_id, **flags)
    assert [said(result) for result in stream.rest()] == [list(range(step + 1)) for step in range(20)] * 2


def test_the_streams_metadata_reaches_every_request(stream):
    stream.send("plain", ["parameters"])
    stream.send("decoupled", ["parameters"])
    assert [said(result) for result in stream.rest()] == [{"team": "blue"}] * 2


def test_an_error_leaves_its_request_and_the_stream_going(stream):
    stream.send("decoupled", ["fail", "틀" * 9000, "INTERNAL"], ["fail", "", "INTERNAL"], ["say", "still"])
    long, wordless, result = stream.receive(), stream.receive(), stream.receive()
    assert (long.message(), long.status(), said(result)) == ("틀" * 9000, None, "still")
    assert wordless.message()
    stream.send("plain", ["say", "again"])
    assert said(stream.receive()) == "again"


def test_an_error_says_which_request_it_ends(server):
    requests = [
        service_pb2.ModelInferRequest(id="a", model_name="nothing").SerializeToString(),
        b"\xff",
        service_pb2.ModelInferRequest(id="b", model_name="plain").SerializeToString(),
    ]
    with grpc.insecure_channel(server.grpc_address) as channel:
        answers = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(iter(requests))
        unknown, garbled, lacking = map(service_pb2.ModelStreamInferResponse.FromString, answers)
    assert unknown.infer_response == service_pb2.ModelInferResponse(id="a")
    assert garbled.error_message == "The message is not a valid ModelInferRequest."
    assert "STEPS" in lacking.error_message
    final = {"triton_final_response": {"bool_param": True}}
    assert lacking.infer_response == service_pb2.ModelInferResponse(
        id="b", model_name="plain", parameters=final
    )


def test_on_request_the_first_error_ends_the_stream_and_cancels_the_rest(server, tmp_path):
    with open_stream(server, {"triton_grpc_error": "true"}) as stream:
        stream.send("decoupled", ["say", "began"], ["await cancel"], ["touch", tmp_path / "ended"])
        assert said(stream.receive()) == "began"
        stream.send("plain", ["say", "before"])
        stream.send("plain", ["fail", "no", "INVALID_ARG"])
        stream.send("plain", ["say", "after"])
        before, error = stream.rest()
    assert (said(before), error.status(), error.message()) == ("before", "StatusCode.INVALID_ARGUMENT", "no")
    wait_until((tmp_path / "ended").exists)


@pytest.mark.parametrize("half_closes", [False, True])
def test_cancelling_an_asyncio_stream_cancels_each_of_its_requests(server, tmp_path, half_closes):
    files = [tmp_path / "first", tmp_path / "second"]

    async def requests():
        for file in files:
            yield {"model_name": "decoupled", "inputs": steps(["say", 0], ["await cancel"], ["touch", file])}
        if not half_closes:
            await asyncio.Event().wait()

    async def cancel_midway():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            responses = client.stream_infer(requests())
            assert [said((await anext(responses))[0]) for _ in files] == [0, 0]
            responses.cancel()
            await asyncio.to_thread(wait_until, lambda: all(file.exists() for file in files))

    asyncio.run(cancel_midway())


def test_a_worker_that_is_killed_fails_its_request_and_the_stream_reaches_its_replacement(server, stream):
    stream.send("decoupled", ["process"], ["await cancel"])
    first = said(stream.receive())
    os.kill(first["pid"], signal.SIGKILL)
    assert "signal 9" in stream.receive().message()
    stream.send("decoupled", ["process"])
    second = said(stream.receive())
    assert second["pid"] != first["pid"]
    assert [name for name in second["variables"] if "GRPC" in name and name not in os.environ] == []
    assert not any(worker.net_connections("inet") for worker in server.workers())
    assert "fork() handlers" not in server.log
