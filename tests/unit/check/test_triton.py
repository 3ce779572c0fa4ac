"""`handrail check` on Triton repositories. A comment marks every line that must have a finding."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest
import tritonclient.http as triton

from handrail.check.machine import Conditions, Machine
from handrail.check.targets import check_target
from handrail.schemas.model_config import is_decoupled, read_config
from tests.support.exported_models import write_onnx, write_torchscript
from tests.support.marks import assert_as_marked
from tests.support.servers import run_handrail, serve, write_files

HERE = Conditions(Machine(2**30))
TENSORS = (
    'input { name: "X" data_type: TYPE_FP32 dims: 1 }\noutput { name: "Y" data_type: TYPE_FP32 dims: 1 }\n'
)
BATCHING = "max_batch_size: 4\ndynamic_batching {}"
DECOUPLED = "model_transaction_policy { decoupled: true }"
HELPERS = """
def read(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy()
def text(name, value):
    return pb.Tensor(name, np.array([value], dtype=object))
"""


def model(body="pass", top=""):
    head = f"import json\nimport numpy as np\nimport triton_python_backend_utils as pb\n{HELPERS}{top}\n"
    body = textwrap.indent(body, " " * 8)
    return f"{head}class TritonPythonModel:\n    def execute(self, requests):\n{body}\n"


def files(name, config="", code=None):
    return {f"{name}/config.pbtxt": TENSORS + config, f"{name}/1/model.py": code or model()}


def ensemble(step, key="X"):
    maps = f'input_map {{ key: "{key}" value: "X" }} output_map {{ key: "Y" value: "Y" }} }} }}'
    return f'{TENSORS}platform: "ensemble"\nensemble_scheduling {{ step {{ model_version: -1\n{step}\n{maps}'


@pytest.fixture
def check(tmp_path):
    def check(files, conditions=HERE):
        report = check_target(str(write_files(tmp_path, files)), conditions)
        assert_as_marked(files, tmp_path, report.findings)
        return report

    return check


@pytest.mark.parametrize(
    "config",
    [
        "max_batch_sise: 4  # error target",
        '# backend: "tensorrt"\nbackend: "tensorrt"  # error target',
        'input { name: "Z" dims: 1 }  # error target',
        "response_cache { enable: true }  # error target",
        "instance_group {\n  kind: KIND_GPU  # error target\n}",
        "max_batch_size: 2\ndynamic_batching {\n  preferred_batch_size: 8  # error target\n}",
        'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "absent.tar.gz" } }  # error target',
        'model_warmup { name: "cold" batch_size: 1 }  # error target',
        "instance_group { count: 3 }\n" + BATCHING,
    ],
)
def test_a_configs_fault_is_placed_on_its_line(check, config):
    check(files("m", config))


def test_compat_lets_a_gpu_group_run_here(check):
    check(files("m", "instance_group { kind: KIND_GPU }"), replace(HERE, compat=True))


def test_exported_models_are_held_against_their_files(check, tmp_path):
    graph = "(float[1] X) => (float[1] Y) { Y = Neg(X) }"
    write_onnx(tmp_path / "bare", graph)
    write_onnx(tmp_path / "wrong", graph)
    write_torchscript(tmp_path / "script", "x): return x", TENSORS)
    report = check(
        {
            "wrong/config.pbtxt": TENSORS
            + 'input { name: "Z" data_type: TYPE_FP32 dims: 1 }  # error target',
            "weights/config.pbtxt": TENSORS + 'default_model_filename: "model.pt"  # error target',
            "weights/1/model.pt": "",
            "fits/config.pbtxt": ensemble('model_name: "bare"'),
            "misfit/config.pbtxt": ensemble('model_name: "bare"  # error target', key="W"),
        }
    )
    assert [fact.replace(" will be served as version 1 of", ":") for fact in report.facts] == [
        "bare: an ONNX model.",
        "fits: an ensemble.",
        "script: a TorchScript model.",
    ]
    for finding, cause in zip(report.findings, ("'W'", "not TorchScript", "'Z' is not in"), strict=True):
        assert cause in finding.problem


def test_one_bad_model_hides_nothing_of_the_others(check):
    faulty = model("pb.Tensr  # error triton-api")
    report = check(
        {"a/config.pbtxt": 'backend: "tensorrt"  # error target', "a/1/model.plan": ""}
        | files("b", "nonsense {  # error target", faulty)
        | files("c", code=faulty)
    )
    assert report.facts == ("c will be served as version 1 of a Triton model.",)
    assert "put the ONNX file that the engine was built from" in report.findings[0].problem
    assert "--exit-on-error=false" in report.findings[0].remedy


@pytest.mark.parametrize(
    ("config", "body"),
    [
        ("", "pb.get_input_tensor_by_name(requests[0], 'x').as_numpy()  # error tensor-name"),
        ("", "read(requests[0], 'X')\nread(requests[0], 'Z', 1)  # warning tensor-name"),
        ("", "for name in ('X', 'Z'):\n    read(requests[0], name)  # warning tensor-name"),
        ("", "pb.get_input_tensor_by_name(requests[0], self.name)"),
        ("", "return [pb.InferenceResponse([text('Y', 1), text('Z', 1)])]  # warning tensor-name"),
        (
            'input { name: "Z" data_type: TYPE_FP32 dims: 1 optional: true }',
            "pb.get_input_tensor_by_name(requests[0], 'Z').as_numpy()  # warning tensor-name",
        ),
        (
            'sequence_batching { control_input { name: "GO" control { int32_false_true: [0, 1] } } }',
            "pb.get_input_tensor_by_name(requests[0], 'GO')",
        ),
        (BATCHING, "read(requests[0], 'X')  # error batching"),
        (BATCHING, "first = requests[0]\nfor request in requests: pass"),
        ("max_batch_size: 4", "read(requests[0], 'X')"),
        (DECOUPLED, "responses = []\nreturn responses  # error decoupled"),
        (DECOUPLED, "if not self.is_decoupled:\n    return []"),
        (DECOUPLED, "return None"),
        ("", "logger = pb.Logger\nlogger.log_info('a')\nlogger.log_warning('a')  # error triton-api"),
        ("", "from triton_python_backend_utils import Tensor, Tensors  # error triton-api"),
        ("", "if hasattr(pb, 'future'):\n    pb.future()\npb.np.zeros(1), pb.TritonError.NOT_FOUND"),
        ("", "requests[0].set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)"),
        ("", "pb.load_model('m', files={'a': b''})  # error triton-api"),
        ("", "raise pb.TritonError('a')  # warning triton-api"),
        ("", "pb.InferenceRequest(model_name='n', inputs=[])  # warning missing-model"),
        (
            "",
            "inputs, outputs = [text('THEIRS', 1)], []\n"
            "reply = pb.InferenceRequest(model_name='m', inputs=inputs).exec()\n"
            "outputs.append(text('OURS', reply))  # warning tensor-name\npb.InferenceResponse(outputs)",
        ),
    ],
)
def test_code_is_held_against_its_config(check, config, body):
    check(files("m", config, model(body)))


def test_a_hook_may_declare_tensors_and_an_environment_may_hold_packages(check):
    hooked = model("read(requests[0], 'Z')") + "    def auto_complete_config(config): pass\n"
    environment = (
        'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/1" } }'
    )
    report = check(
        files("a", code=hooked)
        | {"b/1/model.py": hooked, "e/config.pbtxt": ensemble('model_name: "b"')}
        | files("c", environment, model(top="import only_there"))
    )
    assert not report.drafts


@pytest.mark.parametrize(
    "config",
    [
        ensemble('model_name: "m"'),
        ensemble('model_name: "absent"  # error missing-model'),
        ensemble('model_name: "m"  # error target', key="WRONG"),
    ],
)
def test_an_ensemble_is_held_against_its_members(check, config):
    check(files("m") | {"e/config.pbtxt": config})


def test_the_flags_of_acceleration(tmp_path):
    body = "self.last = requests\nself.model.generate()"
    write_files(tmp_path, files("m", code=model(body, "import transformers")))

    def found(**flags):
        findings = check_target(str(tmp_path), replace(HERE, **flags)).findings
        return [(one.severity.value, one.kind.value) for one in findings]

    assert found() == [("warning", "shared-state"), ("note", "accelerate")]
    assert found(accelerate=True) == [("warning", "shared-state")]
    assert found(accelerate=True, overlap=True) == [("error", "shared-state")]
    assert run_handrail("check", tmp_path, "--accelerate", "--overlap").returncode == 1
    assert "--overlap needs --accelerate" in run_handrail("check", tmp_path, "--overlap").stderr


def test_overlap_leaves_alone_a_model_that_runs_sequences(tmp_path):
    code = model("self.last = requests\nself.model.generate()", "import transformers")
    write_files(tmp_path, files("m", "sequence_batching {}", code))
    report = check_target(str(tmp_path), replace(HERE, accelerate=True, overlap=True))
    assert [one.severity.value for one in report.findings] == ["warning"]


def test_overlap_leaves_alone_a_model_that_does_not_generate(tmp_path):
    write_files(tmp_path, files("m", code=model("self.count = 1")))
    report = check_target(str(tmp_path), replace(HERE, accelerate=True, overlap=True))
    assert [one.kind.value for one in report.findings] == ["accelerate"]


@pytest.fixture
def draft(tmp_path):
    def draft(body):
        report = check_target(str(write_files(tmp_path, {"model.py": model(body)})), HERE)
        assert report.will_fail  # `serve` takes no such folder
        (draft,) = report.drafts
        draft.file.write_text(draft.text)
        return read_config(draft.file, "m"), draft.text

    return draft


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("read(r, 'A')[0].decode()", ("STRING", [1], False)),
        ("[row[0].decode() for row in read(r, 'A')]", ("STRING", [-1, 1], False)),
        ("t = read(r, 'A')\nt.astype(np.uint8)\nt = read(r, 'B')\nt[0].decode()", ("UINT8", [-1], False)),
        ("n = int(read(r, 'A', [5])[0])", ("INT32", [1], True)),
        ("rows, columns = read(r, 'A').shape", ("FP32", [-1, -1], False)),
        ("t = pb.get_input_tensor_by_name(r, 'A')\nif t is not None: pass", ("FP32", [-1], True)),
        ("t = pb.get_input_tensor_by_name(r, 'A')\nif t is None: raise OSError", ("FP32", [-1], False)),
        ("read(r, 'input_ids')", ("INT64", [-1], False)),
    ],
)
def test_a_drafted_input(draft, body, expected):
    entry = draft(body)[0]["input"][0]
    assert (entry["data_type"].removeprefix("TYPE_"), entry["dims"], entry["optional"]) == expected


@pytest.mark.parametrize(
    ("body", "expected", "guesses"),
    [
        ("text('A', 1)", ("STRING", [1]), 0),
        ("pb.Tensor('A', np.array([json.dumps(1)]))", ("STRING", [1]), 0),
        ("y = np.zeros((2, 3), np.int32)\npb.Tensor('A', y.astype('float16'))", ("FP16", [2, 3]), 0),
        ("pb.Tensor('A', np.array(y, dtype=bool).reshape(-1, 4))", ("BOOL", [-1, 4]), 1),
        ("pb.Tensor('A', y)", ("FP32", [-1]), 2),
    ],
)
def test_a_drafted_output(draft, body, expected, guesses):
    config, text = draft(body)
    (entry,) = config["output"]
    assert (entry["data_type"].removeprefix("TYPE_"), entry["dims"]) == expected
    assert text.count("# a guess") == guesses
    assert not is_decoupled(config)


def test_a_draft_of_a_stream_with_odd_and_unknown_names(draft):
    config, text = draft("r.get_response_sender().send([text('é\"\\n', 1), text(name, 1)])")
    assert is_decoupled(config)
    assert [entry["name"] for entry in config["output"]] == ['é"\n']
    assert "# Add each output" in text


def test_a_bare_model_is_served_with_the_draft_that_is_printed(tmp_path):
    body = """\
        responses = []
        for request in requests:
            word, times = read(request, 'word')[0].decode(), int(read(request, 'times', [2])[0])
            size = pb.Tensor('size', np.array([len(word)], dtype=np.int32))
            responses.append(pb.InferenceResponse([text('words', word * times), size]))
        return responses"""
    file = write_files(tmp_path, {"repeat.py": model(textwrap.dedent(body))}) / "repeat.py"
    result = run_handrail("check", file)
    assert result.returncode == 1
    assert list(tmp_path.iterdir()) == [file]
    (tmp_path / "config.pbtxt").write_text(result.stdout.split("\n\n")[1])
    assert not check_target(str(file), HERE).findings
    with serve(file) as server, triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        word = triton.InferInput("word", [1], "BYTES").set_data_from_numpy(np.array([b"ab"], dtype=object))
        times = triton.InferInput("times", [1], "INT32").set_data_from_numpy(np.array([3], np.int32))
        assert client.infer("repeat", [word]).as_numpy("words").tolist() == [b"abab"]
        answer = client.infer("repeat", [word, times])
        assert (answer.as_numpy("words").tolist(), answer.as_numpy("size").tolist()) == ([b"ababab"], [2])
