"""What goes into and comes out of handlers and Triton models, through `handrail.load`."""

import base64
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import handrail
from handrail.protocols.python.values import read_file
from tests.support.servers import write_files
from tests.support.triton_repositories import write_ensemble, write_model

HANDLER = """
class EndpointHandler:
    def __init__(self, path):
        pass

    def __call__(self, data):
        if data["inputs"] == "raise":
            raise ValueError("no good")
        if "items" in data:
            return (1 / item for item in data["items"])
        return data["inputs"]
"""
TYPES = {"INT8": "int8", "UINT64": "uint64", "FP16": "float16", "BOOL": "bool", "STRING": "object"}
ECHO_CONFIG = "".join(
    f'input {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] optional: true }}'
    f'output {{ name: "{name}" data_type: TYPE_{name} dims: [-1, -1] }}'
    for name in (*TYPES, "BF16")
)
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""
NUMBERS = (
    'input { name: "N" data_type: TYPE_INT32 dims: 1 } output { name: "N" data_type: TYPE_INT32 dims: 1 }'
)
COUNT = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            for n in range(request.inputs()[0].as_numpy()[0]):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("N", np.array([n], np.int32))]))
            if fault := json.loads(request.parameters()).get("fault"):
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(fault)))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
BATCH_SIZE = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        size = pb_utils.Tensor("N", np.array([[len(requests)]], np.int32))
        return [pb_utils.InferenceResponse([size]) for request in requests]
"""
BATCHING = "max_batch_size: 4 dynamic_batching { max_queue_delay_microseconds: 60000000 }"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    files = {
        "site.toml": 'model-repository = "models"\n[[models]]\ntarget = "./handler"',
        "handler/handler.py": HANDLER,
        "models/echo/config.pbtxt": ECHO_CONFIG,
        "models/echo/1/model.py": ECHO,
        "models/count/config.pbtxt": NUMBERS + "model_transaction_policy { decoupled: true }",
        "models/count/1/model.py": COUNT,
        "models/batch/config.pbtxt": NUMBERS + BATCHING,
        "models/batch/1/model.py": BATCH_SIZE,
    }
    with handrail.load(write_files(tmp_path_factory.mktemp("site"), files) / "site.toml") as site:
        yield site


def test_a_handler_takes_and_gives_json_values(site):
    assert site("héllo", model="handler") == "héllo"
    assert site([1, None], model="handler") == [1, None]
    inputs = {"array": np.arange(2), "file": b"\xff"}
    assert site({"inputs": inputs}, model="handler") == {
        "array": [0, 1],
        "file": base64.b64encode(b"\xff").decode(),
    }
    assert list(site.stream("once", model="handler")) == ["once"]


def test_a_batch_keeps_its_requests_open_together_and_reads_no_further_ahead(site):
    rows = itertools.count()
    endless = site.batch(({"N": [[row]]} for row in rows), model="batch", concurrency=4)
    results = list(itertools.islice(endless, 8))
    assert {result["answer"]["N"].item() for result in results} == {4}  # the model waits for a batch of four
    assert sorted(result["source"] for result in results) == list(range(8))
    assert next(rows) <= 8 + 4
    endless.close()
    results = {result.pop("source"): result for result in site.batch(["a", "raise", {1j}], model="handler")}
    assert (results[0], results[1]) == ({"answer": "a"}, {"error": "no good"})
    assert "cannot be written as JSON" in results[2]["error"]


def test_a_handler_takes_and_gives_files(site, tmp_path):
    data = bytes(range(256)) * 40_000
    assert site(data, model="handler") == data
    assert site(b"a,b", model="handler", content_type="text/csv") == "a,b"
    assert site(write_files(tmp_path, {"note.txt": "text"}) / "note.txt", model="handler") == "text"
    answer = Image.open(io.BytesIO(site(Image.new("CMYK", (3, 2), (0, 255, 255, 0)), model="handler")))
    assert (answer.format, answer.size, answer.getpixel((0, 0))) == ("PNG", (3, 2), (255, 0, 0))


def test_a_handlers_items_come_one_by_one_or_as_a_list(site):
    for items, expected in (([], []), ([2], [0.5]), ([1, 4], [1, 0.25])):
        assert site({"inputs": "", "items": items}, model="handler") == expected
    stream = site.stream({"inputs": "", "items": [1, 2, 0]}, model="handler")
    assert (next(stream), next(stream)) == (1, 0.5)
    with pytest.raises(handrail.Error, match="division by zero"):
        next(stream)


def test_arrays_come_back_as_they_went(site):
    arrays = {name: np.array([[1, 0], [1, 1]], dtype).T for name, dtype in TYPES.items()}
    arrays["STRING"] = np.array([[b"\xff\0", b""]], object)
    arrays["UINT64"] = arrays["UINT64"].astype(">u8")
    answer = site(arrays, model="echo")
    assert {name: str(array.dtype) for name, array in answer.items()} == TYPES
    assert all(np.array_equal(answer[name], arrays[name]) and answer[name].flags.writeable for name in TYPES)
    assert list(site(arrays, model="echo", outputs=["BOOL"], version=1)) == ["BOOL"]


def test_lists_take_the_declared_type(site):
    lists = {
        "INT8": [[-128]],
        "UINT64": [[]],
        "FP16": [[1, 0.5]],
        "BOOL": [[True]],
        "STRING": [["é", b"a\0"]],
    }
    answer = site({**lists, "BF16": [[1 + 2**-8, 1 + 3 * 2**-8, -np.inf]]}, model="echo")
    expected = {**lists, "STRING": [["é".encode(), b"a\0"]], "BF16": [[1, 1 + 2**-6, -np.inf]]}
    assert {name: array.tolist() for name, array in answer.items()} == expected


def test_no_bit_of_a_number_is_lost(site):
    inputs = {"UINT64": [[2**64 - 1, 1]], "BF16": np.array([[1.5, -2]], ">f4")}
    answer = site(inputs, model="echo")
    assert (answer["UINT64"].tolist(), answer["BF16"].tolist()) == ([[2**64 - 1, 1]], [[1.5, -2]])


def test_a_photograph_keeps_its_orientation():
    photograph, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (3, 2)).save(photograph, "JPEG", exif=exif)
    sent = Image.open(io.BytesIO(read_file(Image.open(photograph))))
    assert (sent.size, ImageOps.exif_transpose(sent).size) == ((3, 2), (2, 3))


def test_a_decoupled_model_streams(site):
    assert [one["N"][0] for one in site({"N": [3]}, model="count")] == [0, 1, 2]
    assert site({"N": [0]}, model="count") == []
    stream = site.stream({"N": [1]}, model="count", parameters={"fault": "out of fingers"})
    assert next(stream)["N"] == 0
    with pytest.raises(handrail.Error, match="out of fingers"):
        next(stream)


def test_threads_share_a_batch(site):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: site({"N": [[n]]}, model="batch")["N"].item(), range(4))) == [4] * 4


def test_an_ensemble_is_chosen_over_its_members(tmp_path):
    write_model(tmp_path / "member")
    write_ensemble(tmp_path / "whole", "member")
    with handrail.load(tmp_path) as models:
        assert models({"IN": ["a"]})["OUT"][0].startswith(b"a member:")
        assert "whole (triton" in repr(models)


def test_a_load_of_nothing_is_refused(tmp_path):
    write_model(tmp_path / "unasked")
    with pytest.raises(handrail.Error, match=r"no model to load.*load_model"):
        handrail.load(tmp_path, model_control_mode="explicit")


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        (None, "a", {}, r"Several models are loaded \(handler, batch, count, echo\); choose one with model="),
        ("absent", "a", {}, "No model is named 'absent'; there are: handler, batch"),
        ("handler", "raise", {}, "no good"),
        ("handler", {"text": "a"}, {}, "with the key 'inputs'"),
        ("handler", {"inputs": {1}}, {}, "cannot be written as JSON: it holds a value of type set"),
        ("handler", "\ud800", {}, "cannot be written as JSON"),
        ("handler", "a", {"top_k": 1}, "no option 'top_k'; send it as in .*parameters"),
        ("handler", "a", {"content_type": "text/csv"}, "content_type is a string that labels bytes"),
        ("count", np.zeros(1), {}, "takes a dict of arrays by name: N"),
        ("count", {"M": [1]}, {}, "unexpected inference input 'M'"),
        ("count", {"N": np.array([1])}, {}, "is 'INT64', but model 'count' expects 'INT32'"),
        ("count", {"N": [1.5]}, {}, "is 'FP64', but model 'count' expects 'INT32'"),
        ("count", {"N": [2**31]}, {}, "'N' holds a number that does not fit INT32"),
        ("count", {"N": [2**64]}, {}, "does not fit INT32"),
        ("count", {"N": [None]}, {}, "holds Python objects; the model takes INT32"),
        ("echo", {"UINT64": [[-1, 2**63]]}, {}, "does not fit UINT64"),
        ("echo", {"FP16": [[70_000]]}, {}, "does not fit FP16"),
        ("echo", {"BF16": [[1e39]]}, {}, "does not fit BF16"),
        ("count", {"N": [1j]}, {}, "has dtype complex128"),
        ("count", {"N": [[1], [1, 2]]}, {}, "'N' is not an array"),
        ("echo", {"STRING": [[1]]}, {}, "holds int where a string is due"),
        ("count", {"N": [1]}, {"version": 2}, "version 2 is not found"),
        ("count", {"N": [1]}, {"output": ["N"]}, "no option 'output'; did you mean 'outputs'"),
        ("count", {"N": [1]}, {"parameters": {"a": []}}, "The parameter 'a' must be"),
    ],
)
def test_a_wrong_call_is_refused_with_its_cause(site, name, inputs, options, message):
    with pytest.raises(handrail.Error, match=message):
        site(inputs, model=name, **options)
