"""What is wrong with an ensemble is said when it loads."""

import re

import pytest

from handrail.core.errors import HandrailError
from tests.unit.triton.invented import Models, step


def copy(source, target, model="copy", **fields):
    return step(model, {"x": source}, {"y": target}, **fields)


def tensor(name, dims, data_type="TYPE_INT32"):
    return [{"name": name, "data_type": data_type, "dims": dims}]


@pytest.fixture
def models():
    models = Models()
    models.add("copy", dict)
    models.add("join", dict, inputs="xw")
    models.add("floats", dict, inputs=tensor("x", [1], "TYPE_FP32"))
    models.add("wide", dict, outputs=tensor("y", [3]))
    models.add("batched", dict, max_batch_size=2)
    models.add("whole", dict, inputs=tensor("x", [-1, 1]), outputs=tensor("y", [-1, -1]))
    return models


@pytest.mark.parametrize(
    ("steps", "fields", "cause"),
    [
        ([], {}, "at least one step"),
        ([copy("a", "z", "")], {}, "has no model_name"),
        ([copy("a", "z", "gone")], {}, "needs the model 'gone', which is not loaded"),
        (
            [copy("a", "z", model_version=0)],
            {},
            "version 0 of the model 'copy', which is not loaded; model_v",
        ),
        ([copy("a", "z", model_namespace="n")], {}, "model_namespace, which is not supported"),
        ([copy("q", "z")], {}, "'copy' reads 'q', which is neither"),
        ([copy("a", "b")], {}, "no step produces the ensemble's output 'z'"),
        ([copy("a", "z"), copy("a", "z", "wide")], {}, "'z' is produced 2 times, by: copy, wide"),
        ([copy("a", "z"), copy("z", "a")], {}, "produces 'a', which is already an input"),
        ([copy("a", "z"), copy("a", "b", "wide")], {}, "'wide' leads to no output"),
        ([copy("a", "z")], {"inputs": "ab"}, "no step reads the ensemble's input 'b'"),
        ([step("join", {"x": "a", "w": "b"}, {"y": "z"}), copy("z", "b")], {}, "cycle: join -> copy -> join"),
        ([copy("a", "z", "chain")], {}, "contains itself: chain -> chain"),
        (
            [step("copy", {"a": "a"}, {"y": "z"})],
            {},
            "key 'a' in its input_map, but that model's inputs are: x",
        ),
        ([step("copy", {"x": "a"}, {"z": "z"})], {}, "key 'z' in its output_map"),
        ([copy("a", "z", "join")], {}, "required input 'w'"),
        (
            [copy("a", "z", "batched")],
            {"max_batch_size": 3},
            "max_batch_size 3, but the model 'batched' takes",
        ),
        (
            [copy("a", "z", "floats")],
            {},
            "'a' is INT32 [1] as the ensemble's input, but FP32 [1] as the input 'x' of 'floats'",
        ),
        (
            [copy("a", "z", "wide")],
            {},
            "INT32 [3] as the output 'y' of 'wide', but INT32 [1] as the ensemble's",
        ),
        ([copy("a", "z", "whole")], {}, "but INT32 [-1, 1] as the input 'x' of 'whole'"),
    ],
)
def test_a_faulty_ensemble_is_refused_with_the_cause(models, steps, fields, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        models.ensemble(steps, **fields)


def test_a_reload_cannot_close_a_ring_of_ensembles(models):
    models.ensemble([copy("a", "z")], name="inner")
    models.ensemble([step("inner", {"a": "a"}, {"z": "z"})], name="outer")
    with pytest.raises(HandrailError, match="contains itself: inner -> outer -> inner"):
        models.ensemble([step("outer", {"a": "a"}, {"z": "z"})], name="inner")


def test_a_model_without_batches_may_take_a_whole_batch(models):
    ensemble = models.ensemble([copy("a", "b", "batched"), copy("b", "z", "whole")], max_batch_size=2)
    assert not ensemble.info.is_decoupled
