import json
import re

import pytest

from handrail.core.errors import HandrailError
from handrail.hosting.triton.repository import plan_triton_models
from tests.support.servers import write_files

CODE = "class TritonPythonModel: ..."
INPUT = 'input { name: "X" data_type: TYPE_FP32 dims: [-1, 4] }\n'


def plan(folder, config, versions=("1",)):
    files = {f"net/{version}/model.py": CODE for version in versions}
    return plan_triton_models(write_files(folder, files | {"net/config.pbtxt": config}), None)


def test_the_config_gets_tritons_defaults_and_numbers_stay_numbers(tmp_path):
    (planned,) = plan(tmp_path, INPUT + "instance_group { kind: KIND_MODEL }")
    config = json.loads(planned.info.config_json)
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("net", "python", 0)
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert (config["input"][0]["dims"], config["input"][0]["optional"]) == ([-1, 4], False)
    assert not {"dynamic_batching", "model_transaction_policy"} & config.keys()
    assert (planned.spec.instance_name, planned.spec.instance_kind) == ("net_0_0", "MODEL")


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
        ('input { name: "X" data_type: 99 dims: 1 }', "needs a data_type"),
        ('input { name: "X" data_type: TYPE_FP32 }', "needs dims"),
        (INPUT.replace("-1", "0"), "must be positive"),
        (INPUT.replace("}", "reshape { shape: [4, -1] } }"), "cannot be reshaped"),
        ("version_policy { specific { versions: 5 } }", "version 5, which has no folder"),
        ("version_policy { latest {} }", "selects no version"),
        ('default_model_filename: "net.py"', "1/net.py is missing"),
        ('backend: "onnxruntime"', 'support backend "onnxruntime"'),
        ('platform: "tensorrt_plan"', 'support platform "tensorrt_plan"'),
        ('platform: "ensemble" ensemble_scheduling {}', "ensemble_scheduling"),
        ("dynamic_batching {}", "support dynamic_batching"),
        ("sequence_batching {}", "support sequence_batching"),
        ("model_warmup {} response_cache { enable: true }", "support model_warmup, response_cache.enable"),
        ("model_transaction_policy { decoupled: True }", "support model_transaction_policy.decoupled"),
        ("instance_group [{}, {}]", "count above 1"),
        ("instance_group { kind: KIND_GPU }", "support instance_group.kind KIND_GPU"),
        ('parameters { key: "EXECUTION_ENV_PATH" value {} }', "EXECUTION_ENV_PATH"),
        (INPUT.replace("FP32", "BF16"), "support TYPE_BF16"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(tmp_path, config, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        plan(tmp_path, config)


def test_features_that_are_switched_off_are_accepted(tmp_path):
    assert plan(tmp_path, "model_transaction_policy { decoupled: false } response_cache { enable: false }")


def test_every_refused_model_of_a_repository_is_named(tmp_path):
    write_files(tmp_path, {"a/1/model.onnx": "", "b/config.pbtxt": INPUT, "notes/plan.txt": ""})
    with pytest.raises(HandrailError) as refusal:
        plan(tmp_path, INPUT)
    first, second, advice = refusal.value.message.splitlines()
    assert "needs a config.pbtxt" in first
    assert "no version folder" in second
    assert "give their folders" in advice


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
