import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
        self.tokenizer.enable_truncation(256)
        self.tokenizer.enable_padding(pad_to_multiple_of=16)  # only requests of one length share a batch

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "TEXT").as_numpy()[:, 0]
        rows = self.tokenizer.encode_batch([text.decode() for text in texts])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([getattr(row, field) for row in rows], np.int64))
                for name, field in fields.items()
            ]
        )
