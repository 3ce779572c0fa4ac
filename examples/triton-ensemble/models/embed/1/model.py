"""Turns a text into a vector that counts its runs of three letters, so that a typo changes little."""

import re
import zlib

import numpy as np

import triton_python_backend_utils as pb_utils

WIDTH = 1024


def embed(text):
    letters = " ".join(["", *re.findall(r"\w+", text.lower()), ""])
    vector = np.zeros(WIDTH, np.float32)
    for start in range(len(letters) - 2):
        vector[zlib.crc32(letters[start : start + 3].encode()) % WIDTH] += 1
    return vector / (np.linalg.norm(vector) or 1)


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()  # [rows, 1]
            vectors = np.stack([embed(text.decode(errors="replace")) for text in texts[:, 0]])
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("VECTOR", vectors)]))
        return responses
