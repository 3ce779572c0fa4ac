"""Triton models that do what each request's text says, so that one repository serves many tests."""

import json
import textwrap

TEXT_CONFIG = """
    input { name: "ACT" data_type: TYPE_STRING dims: 1 }
    output { name: "SEEN" data_type: TYPE_STRING dims: 1 }
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"

_PRELUDE = """
    import asyncio, json, os, sys, threading, time
    import numpy as np
    import triton_python_backend_utils as pb_utils

    FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    def say(value, **options):
        return pb_utils.InferenceResponse([pb_utils.Tensor("SEEN", np.array([json.dumps(value)]))], **options)

    def fault(message, code=pb_utils.TritonError.INTERNAL):
        return pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code))

    class Actor:
        def execute(self, requests):
            (self.request,) = requests
            action = pb_utils.get_input_tensor_by_name(self.request, "ACT").as_numpy()[0].decode()
            return eval(action, globals() | {"self": self, "request": self.request})
"""


def actor(name, code="TritonPythonModel = Actor", config=""):
    """The files of a model whose `execute` evaluates its input."""
    model = textwrap.dedent(_PRELUDE) + textwrap.dedent(code)
    return {f"{name}/config.pbtxt": TEXT_CONFIG + config, f"{name}/1/model.py": model}


def evaluate(server, name, expression):
    """The value of an expression inside a model that is not decoupled."""
    response = server.client.post(f"/v2/models/{name}/generate", json={"ACT": f"[say({expression})]"})
    assert response.status_code == 200, response.text
    return json.loads(response.json()["SEEN"])


def failure(server, name, expression):
    response = server.client.post(f"/v2/models/{name}/generate", json={"ACT": f"[say({expression})]"})
    assert response.status_code != 200, response.text
    return response.json()["error"]
