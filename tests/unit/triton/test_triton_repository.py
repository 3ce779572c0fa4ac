import json
import re

import pytest

from handrail.core.errors import HandrailError
from handrail.schemas.model_config import read_config
from handrail.targets.triton_models import Location
from handrail.triton.devices import Devices
from handrail.triton.hooks import may_define_hook
from handrail.triton.planning import plan_model
from tests.support.servers import write_files

CODE = "class TritonPythonModel: ..."
INPUT = 'input { name: "X" data_type: TYPE_FP32 dims: [-1, 4] }\n'
NO_GPU = Devices({"CUDA_VISIBLE_DEVICES": ""}).place
LABELLED = 'output { name: "Y" data_type: TYPE_FP32 dims: 2 label_filename: "%s" }'


def plan_triton_models(path, given_name):
    return [one for source in Location(path, given_name).scan() for one in plan_model(source, NO_GPU)]


def plan(folder, config, versions=("1",)):
    files = {f"net/{version}/model.py": CODE for version in versions}
    return plan_triton_models(write_files(folder, files | {"net/config.pbtxt": config}), None)


def config_for(folder, config):
    return json.loads(plan(folder, config)[0].info.config_json)


def test_the_config_gets_tritons_defaults_and_numbers_stay_numbers(tmp_path):
    (planned,) = plan(tmp_path, INPUT + "instance_group { kind: KIND_MODEL }")
    config = json.loads(planned.info.config_json)
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("net", "python", 0)
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert (config["input"][0]["dims"], config["input"][0]["optional"]) == ([-1, 4], False)
    assert not {"dynamic_batching", "model_transaction_policy"} & config.keys()
    assert [(group["name"], group["kind"], group["count"]) for group in config["instance_group"]] == [
        ("net_0", "KIND_MODEL", 1)
    ]


def test_the_schedulers_get_their_defaults(tmp_path):
    batching = config_for(tmp_path, "max_batch_size: 8 dynamic_batching {}")["dynamic_batching"]
    assert (batching["preferred_batch_size"], batching["max_queue_delay_microseconds"]) == ([8], 0)
    assert config_for(tmp_path, "dynamic_batching {}")["dynamic_batching"]["preferred_batch_size"] == []
    sequences = config_for(tmp_path, "max_batch_size: 2 sequence_batching { oldest {} }")["sequence_batching"]
    assert sequences["max_sequence_idle_microseconds"] == 1_000_000
    assert sequences["oldest"]["preferred_batch_size"] == [2]


def test_an_ensemble_has_no_backend_and_needs_no_files(tmp_path):
    (planned,) = plan(tmp_path, 'platform: "ensemble" ensemble_scheduling {}', versions=())
    config = json.loads(planned.info.config_json)
    assert (planned.info.is_ensemble, planned.info.version) == (True, 1)
    assert (config["backend"], config["default_model_filename"], config["instance_group"]) == ("", "", [])
    assert config["model_transaction_policy"] == {"decoupled": False}
    assert "optimization" not in config


def test_labels_are_read_from_the_models_folder(tmp_path):
    write_files(tmp_path, {"net/labels.txt": "\ufeffcat\r\nžába\r\n"})
    (planned,) = plan(tmp_path, LABELLED % "labels.txt")
    assert planned.info.signature.outputs["Y"].labels == ("cat", "žába")


def test_a_model_needs_no_config(tmp_path):
    (planned,) = plan_triton_models(write_files(tmp_path, {"net/3/model.py": CODE}), None)
    assert (planned.info.name, planned.info.version, planned.info.signature.inputs) == ("net", 3, {})


def test_an_empty_config_will_do_for_a_model_that_completes_it(tmp_path):
    files = {"config.pbtxt": "", "1/model.py": f"{CODE}\ndef auto_complete_config(): ..."}
    assert plan_triton_models(write_files(tmp_path, files), None)


@pytest.mark.parametrize(
    ("source", "is_possible"),
    [
        (CODE, False),
        ("class TritonPythonModel(object): ...\nprint('loaded')", False),
        ("class TritonPythonModel:\n  def auto_complete_config(config): ...", True),
        ("class TritonPythonModel(Base): ...", True),
        ("class TritonPythonModel(metaclass=Meta): ...", True),
        (f"@wrapped\n{CODE}", True),
        (f"{CODE}\nextend(TritonPythonModel)", True),
        (f"{CODE}\nfrom other import *", True),
        ("from other import TritonPythonModel", True),
        (f"type Alias[T] = = T\n{CODE}", True),
    ],
)
def test_a_hook_is_ruled_out_only_where_the_source_shows_it(tmp_path, source, is_possible):
    assert may_define_hook(write_files(tmp_path, {"model.py": source}) / "model.py") is is_possible


@pytest.mark.parametrize(
    "data",
    [
        b"# note\ninput: [<name: 'X', data_type: TYPE_FP32; dims: -1 dims: 4>]",
        INPUT.encode("utf-8-sig"),
        INPUT.encode("utf-16"),
        f"# note\r\n{INPUT}".encode(),
        f"# note\r{INPUT}".encode(),
    ],
)
def test_other_spellings_of_a_config_mean_the_same(tmp_path, data):
    expected = plan(tmp_path, INPUT)
    (tmp_path / "net/config.pbtxt").write_bytes(data)
    assert plan_triton_models(tmp_path, None) == expected


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("latest { num_versions: 2 }", [2, 10]),
        ("all {}", [1, 2, 10]),
        ("specific { versions: [10, 1] }", [1, 10]),
    ],
)
def test_versions_compare_as_numbers(tmp_path, policy, served):
    plans = plan(tmp_path, f"version_policy {{ {policy} }}", versions=("1", "2", "10", "011", "old"))
    assert [planned.info.version for planned in plans] == served


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("\n\nmax_batch: 4", "config.pbtxt, line 3, column 1"),
        ("# nothing yet", "config.pbtxt is empty"),
        ('name: "other"', "names it 'other'"),
        ("max_batch_size: -1", "must not be negative"),
        (INPUT * 2, "declared twice"),
        ("output { data_type: TYPE_FP32 dims: 1 }", "an output has no name"),
        ('input { name: "X" dims: 1 }', "needs a data_type"),
        ('input { name: "X" data_type: 99 dims: 1 }', "data_type is 99, which is no DataType"),
        ("model_warmup { inputs { key: 'X' value { data_type: 99 } } }", "data_type is 99"),
        ("dynamic_batching { default_queue_policy { timeout_action: 7 } }", "timeout_action is 7"),
        ("instance_group { kind: 9 }", "kind is 9"),
        ('input { name: "X" data_type: TYPE_FP32 }', "needs dims"),
        (INPUT.replace("-1", "0"), "must be positive"),
        (INPUT.replace("}", "reshape { shape: [4, -1] } }"), "cannot be reshaped"),
        ("version_policy { specific { versions: 5 } }", "version 5, which has no folder"),
        ("version_policy { latest {} }", "selects no version"),
        ('default_model_filename: "net.py"', "1/net.py is missing"),
        ('backend: "onnxruntime"', "1/model.onnx is missing"),
        ('platform: "tensorrt_plan"', 'support platform "tensorrt_plan"'),
        ('backend: "vllm"', 'support backend "vllm"'),
        ('default_model_filename: "../../x.py"', "must name a file inside the model's folder"),
        (LABELLED % "absent.txt", "cannot read the label_filename 'absent.txt'"),
        (LABELLED % "../secret.txt", "must name a file inside the model's folder"),
        ('platform: "ensemble"', "needs ensemble_scheduling"),
        ('backend: "python" ensemble_scheduling {}', "and no backend"),
        ("ensemble_scheduling {} instance_group {}", "cannot have instance_group"),
        ("batch_input {} response_cache { enable: true }", "support batch_input, response_cache.enable"),
        ("sequence_batching { state {} }", "support sequence_batching.state"),
        ("instance_group { passive: true }", "support instance_group.passive"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "cannot list gpus"),
        ("model_repository_agents { agents {} }", "support model_repository_agents.agents"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(tmp_path, config, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        plan(tmp_path, config)


def test_features_that_are_switched_off_are_accepted(tmp_path):
    assert plan(tmp_path, "model_transaction_policy { decoupled: false } response_cache { enable: false }")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"net/1/model.plan": "", "notes/plan.txt": ""}, 'support backend "tensorrt"; put the ONNX file'),
        ({"net/config.pbtxt": INPUT}, "no version folder"),
    ],
)
def test_a_model_whose_files_cannot_be_served_is_named(tmp_path, files, cause):
    with pytest.raises(HandrailError, match=f"/net' cannot be served: .*{cause}"):
        plan_triton_models(write_files(tmp_path, files), None)


@pytest.mark.parametrize("target", ["", "model.py"])
def test_code_may_lie_beside_its_config(tmp_path, target):
    write_files(tmp_path, {"config.pbtxt": 'name: "flat"', "model.py": CODE})
    (planned,) = plan_triton_models(tmp_path / target, None)
    assert (planned.info.name, planned.spec.file) == ("flat", str(tmp_path / "model.py"))


def test_a_given_name_replaces_the_configs_but_fits_only_one_model(tmp_path):
    plan(tmp_path, 'name: "net"')
    (planned,) = plan_triton_models(tmp_path, "mine")
    assert planned.info.name == json.loads(planned.info.config_json)["name"] == "mine"
    write_files(tmp_path, {"second/config.pbtxt": ""})
    with pytest.raises(HandrailError, match="holds 2 models"):
        plan_triton_models(tmp_path, "mine")


def test_a_handler_with_a_triton_export_inside_is_not_a_repository(tmp_path):
    write_files(tmp_path, {"handler.py": "", "model.py": ""})
    assert plan(tmp_path, INPUT) == []


@pytest.mark.parametrize(
    ("text", "nearest"),
    [
        ("max_bach_size: 4", "max_batch_size"),
        ("sequence_batching { oldest { max_candidates: 1 } }", "max_candidate_sequences"),
    ],
)
def test_a_misspelt_field_is_refused_with_the_nearest_name(tmp_path, text, nearest):
    (tmp_path / "config.pbtxt").write_text(text)
    with pytest.raises(HandrailError, match=f'line 1.*did you mean "{nearest}"'):
        read_config(tmp_path / "config.pbtxt", "m")
