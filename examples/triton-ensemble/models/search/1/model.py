"""Gives the answer to the known question that is nearest to a vector."""

import json
from pathlib import Path

import numpy as np

import triton_python_backend_utils as pb_utils

LEAST_COSINE = 0.3
UNKNOWN = "Please ask our staff."


def embed(text):
    """Calls the other model, so that both sides of the comparison are embedded alike."""
    inputs = [pb_utils.Tensor("TEXT", np.array([[text.encode()]], object))]
    request = pb_utils.InferenceRequest(model_name="embed", inputs=inputs, requested_output_names=["VECTOR"])
    response = request.exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, "VECTOR").as_numpy()[0]


class TritonPythonModel:
    def initialize(self, args):
        self.faq = json.loads(Path(__file__).with_name("faq.json").read_text())
        self.answers = list(self.faq.values())
        self.known = None  # [questions, width]; a model cannot call another in initialize

    def execute(self, requests):
        if self.known is None:
            self.known = np.stack([embed(question) for question in self.faq])
        return [self.respond(request) for request in requests]

    def respond(self, request):
        cosines = pb_utils.get_input_tensor_by_name(request, "VECTOR").as_numpy() @ self.known.T
        answers = [[self.answers[row.argmax()] if row.max() >= LEAST_COSINE else UNKNOWN] for row in cosines]
        return pb_utils.InferenceResponse([pb_utils.Tensor("ANSWER", np.array(answers, object))])
