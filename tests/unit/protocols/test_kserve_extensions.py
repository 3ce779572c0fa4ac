import gzip
import json
import math
import struct
import tracemalloc
import zlib

import pytest

from handrail.core.errors import HandrailError
from handrail.core.events import TensorResult
from handrail.core.limits import MAX_CLASSES, RequestLimits
from handrail.core.statistics import Duration
from handrail.core.tensors import Tensor, unpack_strings
from handrail.protocols.kserve.classes import classify
from handrail.protocols.kserve.compression import choose_encoding, decompress
from tests.unit.protocols.invented import InventedModel, InventedRepository, client_of, post, signature, spec

NUMBERS = signature(spec("x", "INT8", -1))
REQUEST = json.dumps({"inputs": [{"name": "x", "datatype": "INT8", "shape": [2], "data": [1, 2]}]}).encode()


def classes_of(tensor, count, labels=(), max_batch_size=0):
    tensors = signature(spec("x", tensor.datatype, -1, labels=labels), max_batch_size=max_batch_size)
    (output,) = classify(TensorResult((tensor,)), {"x": count}, tensors).outputs
    return output.shape, [element.decode() for element in unpack_strings(output)]


def test_each_row_of_a_batch_is_ranked_and_labelled():
    scores = Tensor("x", "FP32", (2, 3), struct.pack("<6f", 0.25, 2, -1, math.nan, 1, 3))
    assert classes_of(scores, 2, ("cat", "dog"), max_batch_size=4) == (
        (2, 2),
        ["2.000000:1:dog", "0.250000:0:cat", "3.000000:2", "1.000000:1:dog"],
    )


def test_without_batching_the_whole_tensor_is_ranked_and_ties_keep_their_order():
    scores = Tensor("x", "INT8", (2, 2), bytes([3, 7, 7, 255]))
    assert classes_of(scores, 9) == ((4,), ["7:1", "7:2", "3:0", "-1:3"])
    assert classes_of(Tensor("x", "INT8", (0,), b""), 9) == ((0,), [])


@pytest.mark.parametrize("datatype", ["BYTES", "BOOL", "BF16"])
def test_only_numbers_can_be_classified(datatype):
    with pytest.raises(HandrailError, match=f"{datatype}, which cannot be classified"):
        classes_of(Tensor("x", datatype, (0,), b""), 1)


def test_a_row_of_several_slices_is_ranked_whole_and_its_classes_have_a_limit():
    scores = bytearray(MAX_CLASSES + 1)
    scores[5] = scores[100_000] = 7
    scores[-1] = 9
    tensor = Tensor("x", "UINT8", (len(scores),), scores)
    assert classes_of(tensor, 4) == ((4,), ["9:262144", "7:5", "7:100000", "0:0"])
    with pytest.raises(HandrailError, match=f"the limit is {MAX_CLASSES}"):
        classes_of(tensor, len(scores))


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        ("gzip, deflate, br", "gzip"),
        ("br, Deflate", "deflate"),
        ("gzip;q=0.5, deflate; q=0.8", "deflate"),
        ("gzip;q=0", None),
        ("gzip;q=0.5, identity", None),
        ("br;;,", None),
    ],
)
def test_the_clients_weights_choose_the_encoding(accepted, chosen):
    assert choose_encoding(accepted) == chosen


@pytest.mark.parametrize(
    ("encoding", "body", "status", "cause"),
    [
        ("gzip", REQUEST, 400, "not valid gzip data"),
        ("gzip", gzip.compress(REQUEST)[:-3], 400, "cut short"),
        ("deflate", zlib.compress(REQUEST) + b"more", 400, "4 bytes after"),
        ("br", REQUEST, 501, "does not support Content-Encoding: br"),
    ],
    ids=["plain", "short", "long", "unknown"],
)
def test_a_body_that_cannot_be_decompressed(encoding, body, status, cause):
    response = post(InventedModel(NUMBERS), "infer", {"content-encoding": encoding}, content=body)
    assert (response.status_code, cause in response.json()["error"]) == (status, True)


@pytest.mark.parametrize(("headers", "pack"), [({}, bytes), ({"content-encoding": "gzip"}, gzip.compress)])
def test_the_body_limit_holds_to_the_byte(headers, pack):
    with client_of(
        InventedRepository(InventedModel(NUMBERS)), limits=RequestLimits(max_body_bytes=1000)
    ) as client:
        fits, overflows = (
            client.post("/v2/models/net/infer", headers=headers, content=pack(REQUEST.ljust(size)))
            for size in (1000, 1001)
        )
    assert (fits.status_code, overflows.status_code) == (200, 413)
    assert "limit of 1000 bytes" in overflows.json()["error"]


def test_decompression_stops_at_the_limit():
    body = zlib.compress(bytes(32 * 2**20), 1)
    tracemalloc.start()
    try:
        with pytest.raises(HandrailError, match="decompressed body is larger than the limit of 1 MiB"):
            decompress(body, "deflate", 2**20)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("action", "body"), [("infer", {"inputs": []}), ("generate", {})])
def test_matching_headers_become_parameters_and_overrule_the_body(action, body):
    model = InventedModel(NUMBERS)
    with client_of(InventedRepository(model), header_pattern="USER$|prior") as client:
        headers = {"X-User": "ada", "X-Other": "no", "Priority": "u=1"}
        body = body | {"parameters": {"x-user": "eve", "n": 1}}
        assert client.post(f"/v2/models/net/{action}", headers=headers, json=body).is_success
    assert model.requests[0].parameters == {"x-user": "ada", "n": 1}


def test_a_header_pattern_must_be_a_regular_expression():
    with (
        pytest.raises(HandrailError, match="not a regular expression"),
        client_of(InventedRepository(), header_pattern="("),
    ):
        pass


@pytest.mark.parametrize(
    ("action", "parameters", "status", "cause"),
    [
        ("load", {"config": "{}", "file:1/model.py": "eA=="}, 501, "uploading"),
        ("load", {"config": {}}, 400, "must be a string"),
        ("load", {"force": True}, 400, "no parameter 'force'"),
        ("unload", {"unload_dependents": "yes"}, 400, "must be a bool"),
    ],
)
def test_a_refused_change_changes_nothing(action, parameters, status, cause):
    repository = InventedRepository()
    with client_of(repository) as client:
        response = client.post(f"/v2/repository/models/net/{action}", json={"parameters": parameters})
    assert (response.status_code, cause in response.json()["error"]) == (status, True)
    assert repository.changes == []


def test_a_change_needs_no_body():
    repository = InventedRepository()
    with client_of(repository) as client:
        client.post("/v2/repository/models/a/load")
        client.post("/v2/repository/models/b/unload")
        client.post("/v2/repository/models/c/unload", json={"parameters": {"unload_dependents": True}})
    assert repository.changes == [("load", "a", None), ("unload", "b", False), ("unload", "c", True)]


def test_statistics_are_given_for_a_version_a_model_or_all():
    models = [InventedModel(NUMBERS, name=name, version=n) for name, n in [("a", 1), ("a", 2), ("b", 1)]]
    models[1].statistics.batches = {4: Duration(1, 70), 2: Duration(3, 90)}
    with client_of(InventedRepository(*models)) as client:
        everything, both, (second,) = (
            client.get(f"/v2/models/{path}stats").json()["model_stats"]
            for path in ("", "a/", "a/versions/2/")
        )
        assert client.get("/v2/models/a/versions/3/stats").status_code == 400
    assert (len(everything), [entry["version"] for entry in both]) == (3, ["1", "2"])
    assert second["execution_count"] == 4
    assert second["batch_stats"][0] == {
        "batch_size": 2,
        "compute_input": {"count": 3, "ns": 0},
        "compute_infer": {"count": 3, "ns": 90},
        "compute_output": {"count": 3, "ns": 0},
    }
