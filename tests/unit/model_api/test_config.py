import json

import pytest

import triton_python_backend_utils as pb_utils

X = {"name": "X", "data_type": "TYPE_FP32", "dims": [2]}


def config_with(**fields):
    return pb_utils.ModelConfig(json.dumps({"max_batch_size": 0, "input": [], "output": []} | fields))


def test_edits_add_to_the_config():
    config = config_with(input=[{"name": "X", "data_type": "TYPE_INVALID", "dims": [], "optional": False}])
    config.add_input(X)
    config.add_input(X | {"name": "Z", "dims": (2,), "optional": True})
    config.add_output(X)
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    config.set_model_transaction_policy({"decoupled": True})
    config.as_dict()["name"] = "net"
    assert json.loads(str(config)) == {
        "name": "net",
        "max_batch_size": 4,
        "input": [X | {"optional": False}, X | {"name": "Z", "optional": True}],
        "output": [X],
        "dynamic_batching": {},
        "model_transaction_policy": {"decoupled": True},
    }


def test_an_edit_that_agrees_with_the_file_changes_nothing():
    fields = {"input": [X | {"format": "FORMAT_NCHW"}], "dynamic_batching": {"preferred_batch_size": [2]}}
    config = config_with(**fields)
    config.add_input(X)
    config.set_dynamic_batching()
    assert config.as_dict() == config_with(**fields).as_dict()


@pytest.mark.parametrize(
    ("fields", "method", "arguments", "cause"),
    [
        ({"input": [X]}, "add_input", [X | {"dims": [3]}], r"'X' has dims \[2\]"),
        ({"output": [X]}, "add_output", [X | {"data_type": "TYPE_INT8"}], "TYPE_FP32"),
        ({}, "add_input", [{"name": "X"}], "needs data_type, dims"),
        ({}, "add_output", [X | {"optional": True}], "not 'optional'"),
        ({"max_batch_size": 8}, "set_max_batch_size", [4], "max_batch_size 8"),
        ({"sequence_batching": {}}, "set_dynamic_batching", [], "sequence_batching"),
        ({}, "set_model_transaction_policy", [{"streams": True}], "not 'streams'"),
        (
            {"model_transaction_policy": {"decoupled": False}},
            "set_model_transaction_policy",
            [{"decoupled": True}],
            "decoupled False",
        ),
    ],
)
def test_a_conflict_is_refused_and_changes_nothing(fields, method, arguments, cause):
    config = config_with(**fields)
    with pytest.raises(ValueError, match=cause):
        getattr(config, method)(*arguments)
    assert config.as_dict() == config_with(**fields).as_dict()


def test_a_model_may_edit_the_dict_under_tritons_private_name():
    config = pb_utils.ModelConfig(model_config="{}")
    config.set_dynamic_batching()
    config._model_config["dynamic_batching"]["priority_levels"] = 3
    assert config.as_dict() == {"dynamic_batching": {"priority_levels": 3}}
