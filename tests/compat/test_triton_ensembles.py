"""Ensembles, and handlers and checkpoints under /v2, on a real server through Triton's own clients."""

import base64
import io
import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.support.checkpoints import save_tiny_smolvlm
from tests.support.servers import serve, write_files

ASK = """
    platform: "ensemble"
    input { name: "QUESTION" data_type: TYPE_STRING dims: 1 }
    output { name: "ANSWER" data_type: TYPE_STRING dims: 1 }
    ensemble_scheduling {
      step {
        model_name: "tiny"
        model_version: -1
        input_map { key: "text_input" value: "QUESTION" }
        output_map { key: "text_output" value: "ANSWER" }
      }
    }
"""
HANDLER = """
    class EndpointHandler:
        def __init__(self, path=""):
            pass

        def __call__(self, data):
            if data.get("spell"):
                return (letter for letter in data["inputs"])
            return data["inputs"].upper()
"""
PYTHON_MODEL = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

def text_of(message, name):
    find = pb_utils.get_input_tensor_by_name if name == "IN" else pb_utils.get_output_tensor_by_name
    return find(message, name).as_numpy().item().decode()

def tensor(name, text, shape=(1,)):
    return pb_utils.Tensor(name, np.full(shape, text.encode(), dtype=object))

def reply(text, shape=(1,)):
    return pb_utils.InferenceResponse([tensor("OUT", text, shape)])

class TritonPythonModel:
    def execute(self, requests):
        [request] = requests
        text = text_of(request, "IN")
        {body}
"""
BODIES = {
    "wrap": 'return [reply(json.dumps({"inputs": text}))]',
    "shout": """
        if text == "hush":
            refusal = pb_utils.TritonError("Not now.", pb_utils.TritonError.UNAVAILABLE)
            return [pb_utils.InferenceResponse(error=refusal)]
        return [reply(text + json.loads(request.parameters()).get("mark", "!"), (1, 1))]
    """,
    "words": """
        sender = request.get_response_sender()
        for word in text.split():
            sender.send(reply(word))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
    "caller": """
        body = tensor("json_input", json.dumps({"inputs": text}))
        loud = pb_utils.InferenceRequest(model_name="upper", requested_output_names=[], inputs=[body]).exec()
        limit = pb_utils.Tensor("max_tokens", np.array([4], np.int32))
        inputs = [tensor("text_input", text_of(loud, "json_output")), limit]
        more = pb_utils.InferenceRequest(model_name="tiny", requested_output_names=[], inputs=inputs).exec()
        return [reply(text_of(more, "text_output"))]
    """,
}
TENSORS = """
input { name: "IN" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
"""
SETTINGS = {"shout": "max_batch_size: 4", "words": "model_transaction_policy { decoupled: true }"}
PORTS = {"upper": ("json_input", "json_output"), "tiny": ("text_input", "text_output")}
CHAINS = {
    "louder": ["shout", "shout"],
    "each": ["words", "louder"],
    "story": ["wrap", "upper", "tiny"],
}


def chain_config(members):
    names = ["IN", *(f"between{index}" for index in range(1, len(members))), "OUT"]
    steps = []
    for member, source, target in zip(members, names, names[1:], strict=False):
        takes, gives = PORTS.get(member, ("IN", "OUT"))
        maps = f'input_map {{ key: "{takes}" value: "{source}" }} '
        maps += f'output_map {{ key: "{gives}" value: "{target}" }}'
        steps.append(f'step {{ model_name: "{member}" model_version: -1 {maps} }}')
    return f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {" ".join(steps)} }}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"upper/handler.py": HANDLER}
    for name, body in BODIES.items():
        files[f"models/{name}/1/model.py"] = PYTHON_MODEL.format(body=body.strip())
        files[f"models/{name}/config.pbtxt"] = TENSORS + SETTINGS.get(name, "")
    for name, members in CHAINS.items():
        files |= {f"models/{name}/1/.keep": "", f"models/{name}/config.pbtxt": chain_config(members)}
    files |= {"models/ask/1/.keep": "", "models/ask/config.pbtxt": ASK}
    folder = write_files(tmp_path_factory.mktemp("ensembles"), files)
    flags = [f"--{protocol}-header-forward-pattern=^mark$" for protocol in ("http", "grpc")]
    with serve(folder / "models", folder / "upper", save_tiny_smolvlm(folder / "tiny"), *flags) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def infer(request, server):
    module = getattr(tritonclient, request.param)
    address = server.grpc_address if request.param == "grpc" else server.url.removeprefix("http://")
    with module.InferenceServerClient(address) as client:
        yield lambda model, parameters=None, headers=None, **given: client.infer(
            model, inputs(module, given), parameters=parameters, headers=headers
        )


def inputs(module, given):
    arrays = {
        name: np.array([value], object if isinstance(value, str) else None) for name, value in given.items()
    }
    return [
        module.InferInput(name, [1], np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def text(result, name="OUT"):
    [value] = result.as_numpy(name)
    return value.decode()


def stream(server, model, output, **given):
    arrivals, texts = queue.Queue(), []
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: arrivals.put(error or result))
        client.async_stream_infer(model, inputs(tritonclient.grpc, given), enable_empty_final_response=True)
        while True:
            result = arrivals.get(timeout=60)
            assert not isinstance(result, Exception), result
            if result.as_numpy(output) is not None:
                texts.append(text(result, output))
            if result.get_response().parameters["triton_final_response"].bool_param:
                return texts


def completion(server, prompt, max_tokens=4):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens}
    reply = server.client.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert reply
    return reply


def test_an_ensemble_of_python_models_passes_on_parameters_and_errors(infer):
    assert text(infer("louder", {"mark": "?"}, IN="hi")) == "hi??"
    with pytest.raises(
        InferenceServerException, match="in ensemble 'louder', step 'shout': Not now"
    ) as caught:
        infer("louder", IN="hush")
    assert caught.value.status() in ("503", "StatusCode.UNAVAILABLE")


def test_a_forwarded_header_reaches_only_the_models_that_can_read_it(infer, server):
    assert text(infer("louder", headers={"mark": "?"}, IN="a")) == "a??"
    assert text(infer("upper", headers={"mark": "?"}, json_input='{"inputs": "a"}'), "json_output") == '"A"'
    body = {"text_input": "Once", "max_tokens": 4}
    reply = server.client.post("/v2/models/tiny/generate", json=body, headers={"mark": "?"})
    assert reply.json()["text_output"] == completion(server, "Once")


def test_a_decoupled_member_makes_the_ensemble_a_stream(server):
    config = server.client.get("/v2/models/each/config").json()
    assert config["model_transaction_policy"] == {"decoupled": True}
    assert list(config["ensemble_scheduling"]) == ["step"]
    assert stream(server, "each", "OUT", IN="a b c") == ["a!!", "b!!", "c!!"]
    body = {"inputs": [{"name": "IN", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}
    assert server.client.post("/v2/models/each/infer", json=body).status_code == 501


def test_an_ensemble_and_a_python_model_use_a_handler_and_a_checkpoint(server, infer):
    expected = completion(server, '"ONCE"')
    assert text(infer("story", {"max_tokens": 4}, IN="once")) == expected
    assert text(infer("caller", IN="once")) == expected


def test_a_checkpoint_answers_as_it_does_on_its_own_routes(server, infer):
    expected, limit = completion(server, "Once"), np.int32(4)
    result = infer("tiny", text_input="Once", max_tokens=limit, return_num_output_tokens=True)
    assert (text(result, "text_output"), result.as_numpy("num_output_tokens").tolist()) == (expected, [4])
    echoed = infer("tiny", text_input="Once", max_tokens=limit, exclude_input_in_output=False)
    assert text(echoed, "text_output") == "Once" + expected
    with pytest.raises(InferenceServerException, match="No adapter is named 'poet'"):
        infer("tiny", text_input="Once", lora_name="poet")


def test_a_checkpoint_stops_at_given_tokens(server):
    asked = {"inputs": "Once", "parameters": {"max_new_tokens": 1, "details": True}}
    [generated] = server.client.post("/models/tiny", json=asked).json()
    body = {"text_input": "Once", "stop_token_ids": [generated["details"]["tokens"][0]["id"]]}
    reply = server.client.post("/v2/models/tiny/generate", json=body | {"max_tokens": 4})
    assert reply.json()["text_output"] == "" != completion(server, "Once")


def test_an_overlong_prompt_is_the_clients_error(infer):
    with pytest.raises(InferenceServerException, match="context") as caught:
        infer("tiny", text_input="word " * 2000)
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_a_checkpoint_and_a_handler_stream(server):
    pieces = stream(server, "tiny", "text_output", text_input="Once", max_tokens=np.int32(4), stream=True)
    assert len(pieces) > 2
    assert "".join(pieces) == completion(server, "Once")
    body = {"json_input": json.dumps({"inputs": "ab", "spell": True})}
    events = server.client.post("/v2/models/upper/generate_stream", json=body).text.split("\n\n")[:-1]
    assert [json.loads(event.removeprefix("data: "))["json_output"] for event in events] == ['"a"', '"b"']


def test_generate_takes_a_picture_and_the_chat_template(server):
    Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "PNG")
    image = base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
        {"type": "text", "text": "What?"},
    ]
    chat = {"model": "tiny", "messages": [{"role": "user", "content": content}], "max_tokens": 4}
    expected = server.client.post("/v1/chat/completions", json=chat).json()
    options = {"max_tokens": 4, "apply_chat_template": True, "return_num_input_tokens": True}
    body = {"id": "7", "text_input": "What?", "image": image, "parameters": options}
    reply = server.client.post("/v2/models/tiny/generate", json=body).json()
    assert reply["text_output"] == expected["choices"][0]["message"]["content"]
    assert reply["num_input_tokens"] == expected["usage"]["prompt_tokens"]


def test_a_handlers_error_is_its_own(infer):
    with pytest.raises(InferenceServerException, match="not valid JSON") as caught:
        infer("upper", json_input="{")
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_generate_reaches_a_checkpoint_in_an_ensemble_and_a_handler(server):
    question = {"QUESTION": "Why is ice slippery?", "apply_chat_template": True, "max_tokens": 8}
    answer = server.client.post("/v2/models/ask/generate", json=question).json()["ANSWER"]
    chat = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Why is ice slippery?"}],
        "max_tokens": 8,
    }
    expected = server.client.post("/v1/chat/completions", json=chat).json()
    assert answer
    assert answer == expected["choices"][0]["message"]["content"]
    reply = server.client.post("/v2/models/upper/generate", json={"json_input": '{"inputs": "Hello"}'})
    assert reply.json()["json_output"] == '"HELLO"'
