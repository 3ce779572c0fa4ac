"""ONNX and TorchScript models, from a folder to the replies of a batch, with no processes."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure
from handrail.core.requests import TensorRequest
from handrail.core.runtime import Call
from handrail.core.signature import SEQUENCE_SLOT
from handrail.core.tensors import Tensor, pack_strings
from handrail.schemas.model_config import parse_config
from handrail.targets.memory_estimates import estimate_memory
from handrail.targets.triton_models import Location
from handrail.triton.planning import plan_model, with_config
from handrail.worker.runtimes.exported.arrays import to_array, to_tensor
from handrail.worker.runtimes.exported.loading import load_exported_model
from tests.support.exported_models import tensor, write_onnx, write_torchscript
from tests.support.servers import write_files

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.[a-z_]*`")

BATCHED = "max_batch_size: 8\n"
X_AND_Y = tensor("input", "X") + tensor("output", "Y")
NEGATE = "(float[N, 2] X) => (float[N, 2] Y) { Y = Neg(X) }"
DATATYPES = {"f": "FP32", "i": "INT64", "U": "BYTES", "b": "BOOL"}


def plan(folder, sent=None):
    [planned] = plan_model(Location(folder).scan()[0], dict, sent)
    return planned


def complete(folder, **options):
    spec = replace((planned := plan(folder)).spec, only_completes_config=True, **options)
    return with_config(planned, parse_config(load_exported_model(spec).details["config"], spec.name))


class LoadedExport:
    def __init__(self, planned):
        self.signature, self.runtime = planned.info.signature, load_exported_model(planned.spec)

    def __call__(self, *requests, parameters=None):
        """Each request is a dictionary of lists. So is each result, unless it is a Failure."""
        replies, calls = {}, []
        for index, inputs in enumerate(requests):
            request = self.signature.admit(TensorRequest(tuple(map(_tensor, inputs, inputs.values()))))
            request = replace(request, parameters=parameters[index] if parameters else {})
            calls.append(Call(index, request, lambda reply: replies.update({reply.call_id: reply.content})))
        self.runtime.execute(calls)
        return [self._read(replies[index]) for index in range(len(requests))]

    def _read(self, result):
        if isinstance(result, Failure):
            return result
        return {one.name: to_array(one).tolist() for one in self.signature.present(result).outputs}


def _tensor(name, values):
    if isinstance(values, Tensor):
        return values
    datatype = DATATYPES[(array := np.array(values)).dtype.kind]
    return to_tensor(name, datatype, array.astype(np.float32) if datatype == "FP32" else array)


def onnx_model(folder, graph, config):
    return LoadedExport(plan(write_onnx(folder, graph, config)))


def script_model(folder, forward, config):
    return LoadedExport(plan(write_torchscript(folder, forward, config)))


def test_a_batch_is_one_run_and_a_bad_request_fails_alone(tmp_path):
    graph = """(int64[N] X) => (float[N] Y, int64[N] ROWS) <float[3] table = {5, 6, 7}, int64 zero = {0}> {
        Y = Gather(table, X)  size = Size(X)  zeros = Mul(X, zero)  ROWS = Add(zeros, size) }"""
    model = LoadedExport(complete(write_onnx(tmp_path, graph)))
    assert model({"X": [[2], [0]]}, {"X": [[1]]}) == [
        {"Y": [[7], [5]], "ROWS": [[3], [3]]},
        {"Y": [[6]], "ROWS": [[3]]},
    ]
    first, bad, last = model({"X": [[2]]}, {"X": [[99]]}, {"X": [[1]]})
    assert (first["Y"], last["Y"], bad.code) == ([[7]], [[6]], ErrorCode.INVALID)
    assert "idx=99" in bad.message


def test_an_output_that_has_no_row_for_each_row_is_never_cut(tmp_path):
    graph = """(float[batch, 2] X) => (float[boxes, 2] Y) <float zero = {0}, int64 first = {0}> {
        scores = Gather<axis = 1>(X, first)  kept = Greater(scores, zero)  found = Compress<axis = 0>(X, kept)
        Y = Concat<axis = 0>(found, found) }"""
    planned = complete(write_onnx(tmp_path, graph))
    assert "dynamic_batching" not in json.loads(planned.info.config_json)
    model, hit, miss = LoadedExport(planned), {"X": [[1.0, 2.0]]}, {"X": [[-1.0, 0.0]]}
    assert model(hit, hit) == [{"Y": [[1, 2], [1, 2]]}] * 2
    assert model(hit, miss) == [{"Y": [[1, 2], [1, 2]]}, {"Y": []}]  # joined, two boxes would fit two rows


def test_each_request_keeps_its_own_scalar(tmp_path):
    config = BATCHED + X_AND_Y + tensor("input", "T", dims="1", more="reshape { shape: [] }")
    model = onnx_model(tmp_path, "(float[N, 2] X, float T) => (float[N, 2] Y) { Y = Div(X, T) }", config)
    results = model({"X": [[8.0, 8.0]], "T": [[2.0]]}, {"X": [[8.0, 8.0]], "T": [[4.0]]})
    assert results == [{"Y": [[4, 4]]}, {"Y": [[2, 2]]}]


@pytest.mark.parametrize(
    ("file", "config", "cause"),
    [
        ("model.onnx", "", "1/model.onnx is only a Git LFS pointer"),
        ("net.onnx", 'backend: "onnxruntime"', 'set default_model_filename: "net.onnx"'),
        ("model.py", 'backend: "pytorch"' + X_AND_Y, "takes only TorchScript"),
    ],
)
def test_a_file_that_is_not_the_model_says_what_to_do(tmp_path, file, config, cause):
    write_files(tmp_path, {"config.pbtxt": config, f"1/{file}": "version https://git-lfs.github.com/spec/v1"})
    with pytest.raises(HandrailError, match=re.escape(cause)):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("graph", "config", "rows", "dims", "batches"),
    [
        (NEGATE.replace("N,", "batch_size,"), None, 4, [2], True),
        (NEGATE, "", 4, [2], False),
        (NEGATE, BATCHED, 8, [2], True),
        (NEGATE, "max_batch_size: 1", 1, [2], False),
        (NEGATE, "sequence_batching {}", 4, [2], False),
        (NEGATE.replace("N,", "Batch,"), tensor("input", "X"), 4, [2], True),
        (NEGATE, tensor("input", "X", dims="[-1, 2]"), 0, [-1, 2], False),
        (NEGATE, X_AND_Y + BATCHED, 8, [2], False),
        (NEGATE.replace("N, 2", "3, M"), None, 0, [3, -1], False),
        (NEGATE.replace("[N, 2]", ""), None, 0, [1], False),
    ],
)
def test_the_graph_completes_the_config(tmp_path, graph, config, rows, dims, batches):
    planned = complete(write_onnx(tmp_path, graph, config))
    found = json.loads(planned.info.config_json)
    assert (found["max_batch_size"], "dynamic_batching" in found) == (rows, batches)
    assert (found["input"][0]["dims"], found["output"][0]["dims"]) == (dims, dims)
    values = np.ones([1] * bool(rows) + [abs(size) for size in dims])
    assert LoadedExport(planned)({"X": values}) == [{"Y": (-values).tolist()}]


@pytest.mark.parametrize(
    ("graph", "config", "cause"),
    [
        (NEGATE, X_AND_Y.replace('"X"', '"x"'), "input 'x' is not in the model, whose inputs are: X"),
        (NEGATE, X_AND_Y.replace('"Y"', '"y"'), "output 'y' is not in the model, whose outputs are: Y"),
        (NEGATE, X_AND_Y.replace("FP32", "FP16"), "in the model it is TYPE_FP32"),
        (NEGATE, X_AND_Y.replace("[2]", "[3]"), "[-1, 2] in the model, but [-1, 3] in the config"),
        (NEGATE, X_AND_Y.replace("[2]", "[-1]"), "input 'X' has the shape"),
        (NEGATE, X_AND_Y.replace("[2]", "[-1, 2]"), "[-1, -1, 2] in the config, with the batch's size first"),
        (NEGATE.replace("N,", "1,"), X_AND_Y, "set max_batch_size to 0"),
        (NEGATE.replace("X)", "X, float[N] Z)", 1), X_AND_Y, "needs the input 'Z'"),
        (
            "(float[N, 2] X) => (seq(float[N, 2]) Y) { Y = SequenceConstruct(X) }",
            X_AND_Y,
            "seq(tensor(float))",
        ),
        (NEGATE, tensor("input", "X"), "declares no output; the model's are: Y"),
        (NEGATE.replace("Neg", "Nag"), X_AND_Y, "ONNX Runtime cannot load model.onnx"),
        (NEGATE, 'parameters { key: "execution_mode" value { string_value: "2" } }', "must be 0 or 1"),
        (
            NEGATE,
            "model_transaction_policy { decoupled: true }",
            "support model_transaction_policy.decoupled",
        ),
        (
            NEGATE,
            'platform: "pytorch_libtorch" backend: "onnxruntime"',
            'whose platform is "onnxruntime_onnx"',
        ),
        (NEGATE, 'batch_input { source_input: "X" }', "needs one source_input"),
        (NEGATE, 'sequence_batching { state { input_name: "S" } }', "a state needs"),
    ],
)
def test_a_config_that_does_not_fit_the_graph_says_why(tmp_path, graph, config, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        onnx_model(tmp_path, graph, BATCHED + config)


def test_options_reach_the_session(tmp_path):
    given = {"intra_op_thread_count": "2", "enable_mem_arena": "0", "execution_mode": "1"}
    given["inter_op_thread_count"] = "2"
    config = "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in given.items())
    model = onnx_model(
        tmp_path, NEGATE, f"{BATCHED}{X_AND_Y}{config} optimization {{ graph {{ level: -1 }} }}"
    )
    options = model.runtime._model._session.get_session_options()
    assert (options.intra_op_num_threads, options.enable_cpu_mem_arena) == (2, False)
    assert (options.execution_mode.name, options.graph_optimization_level.name) == (
        "ORT_PARALLEL",
        "ORT_ENABLE_BASIC",
    )
    assert (
        complete(write_onnx(tmp_path, NEGATE, ""), default_max_batch_size=9).info.signature.max_batch_size
        == 9
    )


def test_a_lower_precision_is_refused_only_where_it_would_apply(tmp_path):
    accelerator = 'name: "tensorrt" parameters { key: "precision_mode" value: "FP16" }'
    config = f"optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ {accelerator} }} }} }}"
    assert plan(write_onnx(tmp_path, NEGATE, config))
    with pytest.raises(HandrailError, match='precision_mode "FP16"'):
        plan(write_onnx(tmp_path, NEGATE, config + "instance_group { kind: KIND_GPU }"))


def test_a_sent_config_cannot_bring_a_library_of_its_own(tmp_path):
    write_onnx(tmp_path, NEGATE, 'model_operations { op_library_filename: "own.so" }')
    sent = '{"model_operations": {"op_library_filename": ["%s"]}}'
    assert plan(tmp_path, sent % "own.so")
    with pytest.raises(HandrailError, match="only as the model's own does"):
        plan(tmp_path, sent % "other.so")


@pytest.mark.parametrize(
    ("file", "config", "target"),
    [
        ("1/model.onnx/model.onnx", None, ""),
        ("1/net.onnx", 'default_model_filename: "net.onnx"', ""),
        ("net.onnx", None, "net.onnx"),
    ],
)
def test_a_graph_is_found_and_counted_with_its_external_data(tmp_path, file, config, target):
    table = ", ".join(map(str, range(5000)))
    graph = f"(int64[1] X) => (float[1] Y) <float[5000] table = {{{table}}}> {{ Y = Gather(table, X) }}"
    data = "net.onnx.data" if target else "weights"
    write_onnx(tmp_path, graph, config, file, save_as_external_data=True, location=data)
    planned = complete(tmp_path / target)
    assert LoadedExport(planned)({"X": [4321]}) == [{"Y": [4321]}]
    assert 2 * 20000 < estimate_memory(planned.spec, 2).likely_bytes % 2**20 < 2 * 21000


def test_strings_and_optional_initializers(tmp_path):
    graph = '(string[N] X, string[1] END = {"!"}) => (string[N] Y) { Y = StringConcat(X, END) }'
    config = tensor("input", "X", "STRING", "-1") + tensor("output", "Y", "STRING", "-1")
    model = onnx_model(tmp_path, graph, config + tensor("input", "END", "STRING", "1", "optional: true"))
    assert model({"X": ["né", "", "a\0b"]}) == [{"Y": ["né!", "!", "a\0b!"]}]
    assert model({"X": ["a"], "END": ["?"]}) == [{"Y": ["a?"]}]
    [failure] = model({"X": Tensor("X", "BYTES", (1,), pack_strings([b"\xff"]))})
    assert failure.message == "The strings of 'X' must be UTF-8 for this model."


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ELEMENT_COUNT", [2, 3]),
        ("ACCUMULATED_ELEMENT_COUNT", [2, 5]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", [0, 2, 5]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", [0, 0, 0]),
        ("ITEM_SHAPE", [[1], [1], [3]]),
        ("ITEM_SHAPE_FLATTEN", [1, 1, 3]),
    ],
)
def test_ragged_inputs_are_joined_flat_and_described(tmp_path, kind, expected):
    config = f"""{BATCHED} {tensor("input", "x", dims="-1", more="allow_ragged_batch: true")}
        {tensor("output", "Y", dims="-1")} {tensor("output", "SEEN", "STRING", "1")}
        batch_input {{ kind: BATCH_{kind} target_name: "index" data_type: TYPE_INT32 source_input: "x" }}
        batch_output {{ target_name: "Y" source_input: "x" }}"""
    annotation = "List[List[int]]" if kind == "ITEM_SHAPE" else "List[int]"
    listed = f"torch.jit.annotate({annotation}, index.long().tolist())"
    model = script_model(tmp_path, f"index, x): return x.cumsum(0), [str({listed})] * 3", config)
    first, second = model({"x": [[1.0], [2.0]]}, {"x": [[3.0, 4.0, 5.0]]})
    assert (first["Y"], second["Y"], second["SEEN"]) == ([[1], [3]], [[6, 10, 15]], [[str(expected)]])


def test_implicit_state_may_grow_and_never_outlives_its_sequence(tmp_path):
    graph = """(int64[N, 1] X, int64[N, M] PAST) => (int64[N, K] ALL) <int64[3] table = {0, 1, 2}> {
        known = Gather(table, X)  ALL = Concat<axis = 1>(PAST, known) }"""
    config = f"""{BATCHED} {tensor("input", "X", "INT64", "1")} {tensor("output", "ALL", "INT64", "-1")}
        sequence_batching {{ state {{ input_name: "PAST" output_name: "ALL" data_type: TYPE_INT64 dims: -1
            initial_state {{ data_type: TYPE_INT64 dims: 1 data_file: "first" }} }} }}"""
    (tmp_path / "initial_state").mkdir()
    (tmp_path / "initial_state/first").write_bytes((7).to_bytes(8, "little"))
    model = onnx_model(tmp_path, graph, config)

    def step(*steps):
        parameters = [{SEQUENCE_SLOT: slot, "sequence_start": starts} for slot, starts, _ in steps]
        results = model(*({"X": [[value]]} for _, _, value in steps), parameters=parameters)
        return [None if isinstance(one, Failure) else one["ALL"][0] for one in results]

    assert step((0, True, 1)) == [[7, 1]]
    assert step((0, False, 2), (1, True, 0)) == [[7, 1, 2], [7, 0]]
    assert step((0, True, 99), (1, False, 99)) == [None, None]
    assert step((0, False, 0), (1, False, 1)) == [[7, 0], [7, 0, 1]]
    with pytest.raises(HandrailError, match="inside the model's folder"):
        plan(write_onnx(tmp_path, graph, config.replace('"first"', '"../../first"')))


@pytest.mark.parametrize(
    ("forward", "inputs", "outputs"),
    [
        ("a, b): return a - b, a + b", ("a", "b"), ("DIFFERENCE", "SUM")),
        ("b, a): return a - b, a + b", ("a", "b"), ("DIFFERENCE", "SUM")),
        ("x, y): return y + x, y, y - x", ("A__1", "B__0"), ("DIFFERENCE__2", "SUM__0")),
        ("x, y, scale: float = 1.0): return [x - y, (x + y) * scale]", ("A__1", "B"), ("OUT__1", "SUM")),
        ("d: Dict[str, Tensor]): return d['A'] - d['B'], d['A'] + d['B']", ("A", "B"), ("D__0", "S__1")),
        ("a, b: Optional[Tensor]):\n assert b is not None\n return {'S': a + b, 'D': a - b}", "ab", "DS"),
    ],
)
def test_torchscript_tensors_go_by_tritons_naming_rules(tmp_path, forward, inputs, outputs):
    config = "".join(
        [*(tensor("input", name) for name in inputs), *(tensor("output", one) for one in outputs)]
    )
    [result] = script_model(tmp_path, forward, config)(
        dict(zip(inputs, ([5.0, 7.0], [1.0, 2.0]), strict=True))
    )
    assert result == dict(zip(outputs, ([4, 5], [6, 9]), strict=True))


@pytest.mark.parametrize(
    ("forward", "config", "cause"),
    [
        ("x): return x", tensor("input", "X"), "must declare its inputs and outputs"),
        ("x, y): return x", X_AND_Y, "the argument y, for which the config has no input"),
        ("x): return x", X_AND_Y.replace("X", "X__1"), "'X__1' would be argument 1 of forward(x)"),
        ("x, y): return x", X_AND_Y.replace("X", "X__0") + tensor("input", "Z__0"), "both the argument x"),
        ("x): return x", X_AND_Y.replace('"Y"', '"Y__1"'), "would be result 1"),
        ("x: int): return torch.ones(x)", X_AND_Y, "would be a Tensor, where forward takes a int"),
        ("x): return 1", X_AND_Y, "must be a Tensor, but is a int"),
        ("x: List[str]): return x", BATCHED + X_AND_Y.replace("FP32", "STRING"), "the shape [-1, 2]"),
    ],
)
def test_a_config_that_does_not_fit_forward_says_why(tmp_path, forward, config, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        script_model(tmp_path, forward, config)


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("x): return x.double()", "returned TYPE_FP64 for the output 'Y', whose data_type is TYPE_FP32"),
        ("x): return {'Z': x}", "nothing for the output 'Y'; its keys are: Z"),
    ],
)
def test_a_wrong_result_is_an_error(tmp_path, forward, cause):
    [failure] = script_model(tmp_path, forward, BATCHED + X_AND_Y)({"X": [[1.0, 2.0]]})
    assert cause in failure.message


class _TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2)

    def forward(self, x, shift):
        return {"Y": self.norm(x) + shift, "TOP": x.argmax(1)}


@pytest.mark.parametrize(
    ("is_traced", "is_training"),
    [(True, False), (False, False), (False, True)],
    ids=["trace", "script", "train"],
)
def test_an_ordinary_export_equals_its_module_or_warns_of_training(tmp_path, caplog, is_traced, is_training):
    module, x = _TwoHeads().train(is_training), torch.tensor([[1.0, 5.0], [4.0, 2.0], [0.0, 9.0]])
    script = torch.jit.trace(module, (x[:1], x[:1]), strict=False) if is_traced else torch.jit.script(module)
    config = BATCHED + tensor("input", "input__0") + tensor("input", "input__1") + tensor("output", "Y")
    config += tensor("output", "TOP", "INT64", "1", "reshape { shape: [] }")
    script.save(write_files(tmp_path, {"config.pbtxt": config, "1/model.pt": ""}) / "1/model.pt")
    results = LoadedExport(plan(tmp_path))(
        *({"input__0": one, "input__1": -one} for one in np.split(x.numpy(), [2]))
    )
    assert [one["TOP"] for one in results] == [[[1], [0]], [[1]]]
    assert results[0]["Y"] + results[1]["Y"] == module(x, -x)["Y"].tolist()
    assert ("saved in training mode" in caplog.text) == is_training


@pytest.mark.parametrize(("value", "is_inference"), [("true", True), ("False", False)])
def test_parameters_reach_torch(tmp_path, monkeypatch, value, is_inference):
    threads = []  # the real settings would outlast the test
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "set_num_interop_threads", threads.append)
    given = {"INFERENCE_MODE": value, "INTRA_OP_THREAD_COUNT": "3", "INTER_OP_THREAD_COUNT": "5"}
    config = "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}' for k, v in given.items())
    model = script_model(tmp_path, "x): return x", X_AND_Y + config)
    assert model({"X": [1.0, 2.0]}) == [{"Y": [1, 2]}]
    assert (threads, model.runtime._model._module.totals.is_inference()) == ([3, 5], is_inference)


def test_an_optional_input_that_is_left_out_is_none(tmp_path):
    config = BATCHED + X_AND_Y + tensor("input", "B", more="optional: true")
    model = script_model(tmp_path, "x, b: Optional[Tensor]): return x if b is None else x + b", config)
    assert model({"X": [[1.0, 2.0]]}, {"X": [[1.0, 2.0]], "B": [[5.0, 5.0]]}) == [
        {"Y": [[1, 2]]},
        {"Y": [[6, 7]]},
    ]


def test_a_module_that_holds_state_never_gives_out_other_rows(tmp_path):
    model = script_model(tmp_path, "x): return self.totals", BATCHED + X_AND_Y + "sequence_batching {}")
    assert "the shape [4, 1], which does not fit the 1 rows" in model({"X": [[1.0, 2.0]]})[0].message


def test_torchscript_takes_lists_of_strings_and_bf16(tmp_path):
    config = BATCHED + X_AND_Y.replace("FP32 dims: [2]", "STRING dims: 1")
    config += tensor("input", "H", "BF16", "1") + tensor("output", "G", "BF16", "1")
    model = script_model(tmp_path, "X: List[str], H): return [one + '!' for one in X], -H", config)
    one = Tensor("H", "BF16", (1, 1), b"\x80\x3f")
    results = model({"X": [["é"]], "H": one}, {"X": [["b"]], "H": one})
    assert results == [{"Y": [["é!"]], "G": [[0xBF80]]}, {"Y": [["b!"]], "G": [[0xBF80]]}]


@pytest.mark.parametrize("scheduler", ["dynamic_batching", "sequence_batching"])
def test_a_failed_batch_is_run_again_unless_the_module_may_hold_state(tmp_path, scheduler):
    forward = "x):\n x += 1\n assert bool(x.min() > 0), 'too low: ' + str(float(x.min()))\n return x"
    model = script_model(tmp_path, forward, f"{BATCHED}{X_AND_Y}{scheduler} {{}}")
    good, bad = model({"X": [[1.0, 2.0]]}, {"X": [[-43.0, 0.0]]})
    if scheduler == "dynamic_batching":
        assert good == {"Y": [[2, 3]]}
        assert re.fullmatch(r"PyTorch execute failure: .*too low: -42\.?0?", bad.message)
    else:
        assert "may hold state" in good.message
        assert "42" not in good.message


def test_a_missing_package_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "handrail.worker.runtimes.exported.onnx_model", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(HandrailError, match=r"'onnxruntime'.* extra: .*pip.* install .*\[onnx\]"):
        onnx_model(tmp_path, NEGATE, X_AND_Y)
