"""Triton models that tell which code and which process answered, and ensembles of them."""

from tests.support.servers import write_files

TENSORS = """
input { name: "IN" data_type: TYPE_STRING dims: 1 }
output { name: "OUT" data_type: TYPE_STRING dims: 1 }
"""
# It adds its word to the text. While the file that a request's parameter `gate` names exists, it waits.
_CODE = """
import json, os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.word = {word}

    def execute(self, requests):
        if gate := json.loads(requests[0].parameters()).get("gate"):
            pathlib.Path(gate).write_text("reached")
            while os.path.exists(gate):
                time.sleep(0.01)
        text = f"{{requests[0].inputs()[0].as_numpy()[0].decode()}} {{self.word}}:{{os.getpid()}}"
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([text], object))])]
"""
_STEP = """step {{
    model_name: "{}" model_version: -1
    input_map {{ key: "IN" value: "{}" }} output_map {{ key: "OUT" value: "{}" }}
}}"""


def model_code(word):
    """`word` is an expression, which `initialize` evaluates."""
    return _CODE.format(word=word)


def write_model(folder, word="args['model_name']", config="", version=1):
    return write_files(folder, {"config.pbtxt": TENSORS + config, f"{version}/model.py": model_code(word)})


def write_ensemble(folder, *members):
    tensors = ["IN", *(f"after_{name}" for name in members[:-1]), "OUT"]
    steps = " ".join(map(_STEP.format, members, tensors, tensors[1:]))
    config = f'platform: "ensemble" {TENSORS} ensemble_scheduling {{ {steps} }}'
    return write_files(folder, {"config.pbtxt": config, "1/.keep": ""})


def request_body(**parameters):
    return {
        "inputs": [{"name": "IN", "datatype": "BYTES", "shape": [1], "data": [""]}],
        "parameters": parameters,
    }


def answerers(server, model, **parameters):
    """The word of each model that the request went through, with its process."""
    reply = server.client.post(f"/v2/models/{model}/infer", json=request_body(**parameters))
    assert reply.status_code == 200, reply.text
    parts = (part.rpartition(":") for part in reply.json()["outputs"][0]["data"][0].split())
    return {word: int(pid) for word, _, pid in parts}


def index(server, name):
    rows = server.client.post("/v2/repository/index").json()
    return [
        tuple(value for key, value in row.items() if key != "name") for row in rows if row["name"] == name
    ]


def readiness(server):
    return [server.client.get(path).status_code for path in ("/v2/health/ready", "/health")]
