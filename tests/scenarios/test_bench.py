"""`handrail bench` against a real server, over each protocol."""

import json
import shutil
import signal
import socket
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from handrail.bench.measure import measure
from handrail.bench.options import LoadProfile, Workload
from handrail.core.errors import HandrailError
from tests.support.grpc_models import write_models
from tests.support.servers import HANDRAIL, run_handrail, serve, wait_until, write_files

# It refuses a prompt that it has seen. Given a list of acts, it takes them in turn.
HANDLER = """
    import asyncio, collections, pathlib

    class EndpointHandler:
        def __init__(self, path):
            self.seen = collections.Counter()

        def __call__(self, data):
            turn = self.seen[str(data)]
            self.seen[str(data)] += 1
            if isinstance(data["inputs"], str):
                assert turn == 0, "a prompt came twice"
                return data
            act = data["inputs"][turn % len(data["inputs"])]
            if act == "raise":
                raise ValueError("\\x1b[2Jwiped\\nforged")
            if act == "hang":
                return self.hang(pathlib.Path(data["file"]))
            streams = {"stream": self.words(), "break": self.words(0)}
            return {"answer": 1, "refuse": {"error": "no"}, **streams}[act]

        def words(self, divisor=1):
            yield from "abc"
            1 / divisor

        async def hang(self, file):
            file.touch()
            yield "a"
            await asyncio.Event().wait()
"""
SPEAKER_CONFIG = """
    max_batch_size: 4
    model_transaction_policy { decoupled: true }
    input { name: "TEXT" data_type: TYPE_STRING dims: 1 }
    input { name: "SCALE" data_type: TYPE_FP32 dims: [2, -1] }
    input { name: "UNWANTED" data_type: TYPE_INT8 dims: 1 optional: true }
    output { name: "WORD" data_type: TYPE_STRING dims: 1 }
"""
SPEAKER = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
                assert given.keys() == {"TEXT", "SCALE"} and given["SCALE"].tolist() == [[[1], [1]]]
                sender = request.get_response_sender()
                for word in given["TEXT"].item().split():
                    sender.send(pb.InferenceResponse([pb.Tensor("WORD", np.array([[word]], object))]))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
SEQUENCE_CONFIG = """
    sequence_batching {}
    input { name: "IN" data_type: TYPE_INT32 dims: 3 }
    output { name: "OUT" data_type: TYPE_INT32 dims: 3 }
"""
SEQUENCE = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("OUT", r.inputs()[0].as_numpy())]) for r in requests]
"""


def write_checkpoint(folder, donor):
    """SmolLM2's tokenizer on one narrow layer. It is written without torch, which takes seconds to import."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = json.loads((donor / "config.json").read_text()) | sizes
    write_files(folder, {"config.json": json.dumps(config)})
    for file in donor.glob("*token*.json"):
        shutil.copyfile(file, folder / file.name)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
    ]
    shapes = {"embed_tokens": (config["vocab_size"], 32), "norm": 32}
    shapes |= {f"layers.0.{name}": (32, 32) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": 32 for name in ("input", "post_attention")}
    draw = np.random.default_rng(0).standard_normal
    weights = {f"model.{name}.weight": draw(shape, np.float32) for name, shape in shapes.items()}
    weights["model.embed_tokens.weight"][config["eos_token_id"]] = 0  # TGI cannot ask to ignore it
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm2_folder):
    folder = tmp_path_factory.mktemp("bench")
    files = {"speaker/config.pbtxt": SPEAKER_CONFIG, "speaker/1/model.py": SPEAKER}
    files |= {"sequence/config.pbtxt": SEQUENCE_CONFIG, "sequence/1/model.py": SEQUENCE}
    repository = write_models(write_files(folder / "repository", files), "mirror")
    handler = write_files(folder / "actor", {"handler.py": HANDLER})
    with serve(
        write_checkpoint(folder / "tiny", smollm2_folder), handler, repository, "--grpc-port", 0
    ) as server:
        yield server


def bench(server, path="", *, clients=2, requests=4, timeout_s=60, data=None, **work):
    url = path.replace("grpc", f"grpc://{server.grpc_address}") if path[:4] == "grpc" else server.url + path
    work = Workload(**work, data=data and json.dumps(data).encode())
    return measure(url, work, LoadProfile(clients, requests, None, timeout_s), lambda _: None)


def causes(report):
    return {failure.cause: failure.count for failure in report.failures}


@pytest.mark.parametrize(
    ("path", "protocol", "streams"),
    [
        ("", "OpenAI completions", True),
        ("/v1/chat/completions", "OpenAI chat", True),
        ("/generate_stream", "TGI", True),
        ("/models/tiny/generate", "TGI", False),
        ("/predict", "TGI", True),
        ("/v2", "KServe generate_stream", True),
        ("/v2/models/tiny/generate", "KServe generate", False),
        ("/v2/models/tiny/versions/1/infer", "KServe infer", False),
        ("grpc", "gRPC stream", True),
        ("grpc/ModelInfer", "gRPC unary", False),
    ],
)
def test_a_checkpoints_tokens_are_counted_over_each_protocol(server, path, protocol, streams):
    model = "tiny" if path.startswith("grpc") else None
    target, report = bench(server, path, model=model, prompt_tokens=20, max_new_tokens=6)
    assert (target.protocol, target.model, report.requests, report.failures) == (protocol, "tiny", 4, ())
    assert report.output_tokens == 4 * 6
    template_tokens = range(2, 50) if "chat" in path else range(2)  # the first word has no space before it
    assert report.prompt_tokens // 4 - 20 in template_tokens
    assert bool(report.first_token_ms) is bool(report.between_tokens_ms) is streams


@pytest.mark.parametrize(
    ("path", "model", "protocol", "streams"),
    [
        ("", "actor", "handler", False),
        ("/v2", "actor", "KServe infer", False),
        ("/", "mirror", "KServe infer", False),
        ("", "sequence", "KServe infer", False),
        ("", "speaker", "KServe generate_stream", True),
        ("grpc", "mirror", "gRPC unary", False),
        ("grpc", "sequence", "gRPC unary", False),
        ("grpc", "speaker", "gRPC stream", True),
    ],
)
def test_a_request_is_made_up_for_each_kind_of_model(server, path, model, protocol, streams):
    target, report = bench(server, path, model=model)
    assert (target.protocol, report.requests, report.failures) == (protocol, 4, ())
    assert (bool(report.between_chunks_ms), report.output_tokens) == (streams, None)


def test_the_server_gets_the_requests_and_one_more_from_each_client(server):
    def answered():
        return server.client.get("/v2/models/mirror/stats").json()["model_stats"][0]["inference_count"]

    before = answered()
    assert bench(server, "grpc/ModelStreamInfer", model="mirror", clients=3, requests=10)[1].requests == 10
    assert answered() - before == 13


@pytest.mark.parametrize(
    ("data", "protocol"),
    [
        ({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, "OpenAI chat"),
        ({"prompt": "Hi", "max_tokens": 2}, "OpenAI completions"),
        ({"inputs": "Hi", "parameters": {"max_new_tokens": 2}}, "TGI"),
    ],
)
def test_a_given_body_chooses_a_checkpoints_route(server, data, protocol):
    target, report = bench(server, data=data)
    assert (target.protocol, report.output_tokens) == (protocol, 8)


def test_a_handlers_failures_are_counted_by_cause(server):
    acts = ["answer", "stream", "raise", "refuse", "break"]
    _, report = bench(server, "/models/actor", clients=1, requests=10, data={"inputs": acts})
    assert causes(report) == {"HTTP 400": 2, "error in the answer": 2, "error in the stream": 2}
    assert report.requests == 4
    assert report.between_chunks_ms


def test_a_failure_in_warm_up_is_still_counted(server):
    _, report = bench(server, "/models/actor", data={"inputs": ["refuse", *["answer"] * 9]})
    assert (report.requests, causes(report)) == (4, {"error in the answer, in warm-up": 1})


def test_a_request_that_never_ends_times_out_and_the_next_is_answered(server, tmp_path):
    data = {"inputs": ["answer", "hang"], "file": str(tmp_path / "hung")}
    _, report = bench(server, "/models/actor", clients=1, requests=2, timeout_s=2, data=data)
    assert (report.requests, causes(report)) == (1, {"timed out": 1})


def test_a_grpc_stream_is_opened_again_after_an_error(server):
    body = json.dumps({"inputs": ["answer", "break", "stream"]})
    data = {"inputs": [{"name": "json_input", "datatype": "BYTES", "shape": [1], "data": [body]}]}
    _, report = bench(server, "grpc/ModelStreamInfer", model="actor", clients=1, requests=3, data=data)
    assert (report.requests, causes(report)) == (2, {"error in the stream": 1})


@pytest.mark.parametrize(
    ("path", "options", "reason"),
    [
        ("", {"model": "nobody"}, "No model 'nobody' is ready there. Models: .*mirror"),
        ("grpc", {"model": "nobody"}, "NOT_FOUND.*nobody"),
        ("grpc/Other", {}, "ends with its port"),
        ("grpc/ModelInfer", {"model": "speaker"}, "nothing was measured .gRPC UNIMPLEMENTED"),
        ("grpc", {"data": {"inputs": "Hi"}}, "the JSON body of KServe's infer"),
        ("/models/actor", {"model": "tiny"}, "leave out --model"),
        ("/v2/models/sequence", {"prompt_tokens": 3}, "needs an input of text"),
        ("/v2/models/sequence", {"max_new_tokens": 3}, "needs an input 'max_tokens'"),
        ("/elsewhere", {}, "nothing was measured .HTTP 404"),
        ("", {"data": {"prompt": "Hi"}, "max_new_tokens": 3}, "--data is the whole request"),
    ],
)
def test_a_mistake_is_named(server, path, options, reason):
    with pytest.raises(HandrailError, match=reason):
        bench(server, path, **options)


def test_a_server_that_is_not_there_gets_one_line():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = run_handrail("bench", f"127.0.0.1:{deaf.getsockname()[1]}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "Connection refused" in line


def test_json_is_alone_on_standard_output_and_the_choice_is_said(server):
    result = run_handrail("bench", server.url, "--seconds", 0.05, "--max-new-tokens", 3, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["output_tokens"]) == (0, 3 * report["requests"])
    assert f"Measuring tiny at {server.url}/v1/completions (OpenAI completions)." in result.stderr


@pytest.mark.parametrize("acts", [["raise"], ["answer", "raise"]], ids=["first", "later"])
def test_a_failure_sets_the_status_and_cannot_steer_the_terminal(server, acts):
    data = json.dumps({"inputs": acts})
    result = run_handrail("bench", f"{server.url}/models/actor", "--requests", 2, "--data", data)
    assert result.returncode == 1
    assert r"HTTP 400: \x1b[2Jwiped\nforged" in result.stdout + result.stderr


def test_ctrl_c_prints_what_was_measured(server, tmp_path):
    data = json.dumps({"inputs": ["answer", "answer", "answer", "hang"], "file": str(tmp_path / "hung")})
    command = [HANDRAIL, "bench", f"{server.url}/models/actor", "--requests", "9", "--data", data]
    hearing = ["env", "--default-signal=INT"]  # a shell's background job, which this may be, ignores it
    with subprocess.Popen([*hearing, *command], stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until((tmp_path / "hung").exists)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert "2 requests succeeded" in output
    assert "failed" not in output
