"""Handlers, pipelines and Triton models for the playground. Most answer with what they were sent."""

import transformers as hf

from tests.support.pipelines import SMALL, bert, save
from tests.support.servers import write_files

HANDLER = """
    import base64, hashlib, os, time

    class EndpointHandler:
        def __call__(self, data):
            inputs = data["inputs"]
            match inputs:
                case {"raise": message}:
                    raise ValueError(message)
                case {"stream": words}:
                    return self.stream(words, inputs.get("gate"))
                case {"key": name}:
                    return data[name]
                case {"wait": gate}:
                    while os.path.exists(gate):
                        time.sleep(0.01)
                case {"note": note, "file": [picture, other]}:
                    return {**data, "inputs": [note, picture.size, other.hex()]}
                case _ if data.get("parameters") == {"grey": True}:
                    return inputs.convert("L")
                case {"bytes": encoded}:
                    return base64.b64decode(encoded)
                case bytes():
                    return {**data, "inputs": hashlib.sha256(inputs).hexdigest()}
            return data

        def stream(self, words, gate):
            for word in words:
                if word == "fail":
                    raise KeyError("word")
                yield {"token": {"text": word}}
                while gate and os.path.exists(gate):
                    time.sleep(0.01)
"""
_ECHO = """
    import json
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            self.version = args["model_version"]

        def execute(self, requests):
            return [pb_utils.InferenceResponse(self.answer(request)) for request in requests]

        def answer(self, request):
            echoes = map(self.echo, request.inputs())
            return [*echoes, pb_utils.Tensor("VERSION", np.array([[int(self.version)]], np.int32))]

        def echo(self, tensor):
            if tensor.name() == "BRAIN":  # NumPy has no BF16
                return pb_utils.Tensor.from_dlpack("BRAIN_OUT", tensor.to_dlpack())
            return pb_utils.Tensor(f"{tensor.name()}_OUT", tensor.as_numpy())
"""
_WORDS = """
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                for word in request.inputs()[0].as_numpy()[0].split():
                    output = pb_utils.Tensor("text_output", np.array([word + b"|"], object))
                    sender.send(pb_utils.InferenceResponse([output]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
_TOTAL = """
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            (request,) = requests
            if request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.total = 0
            self.total += request.inputs()[0].as_numpy()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("TOTAL", self.total)])]
"""


def _echo_config(*tensors):
    lines = ["max_batch_size: 4", 'output { name: "VERSION" data_type: TYPE_INT32 dims: 1 }']
    for name, datatype, dims, optional in tensors:
        lines.append(
            f'input {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} optional: {optional} }}'
        )
        lines.append(f'output {{ name: "{name}_OUT" data_type: TYPE_{datatype} dims: {dims} }}')
    return "\n".join(lines)


_REPOSITORY = {
    "echo/config.pbtxt": _echo_config(
        ("IDS", "INT64", "[-1]", False), ("TEXT", "STRING", "[1]", False), ("SCALE", "FP32", "[2]", True)
    )
    + " version_policy { all {} }",
    "echo/1/model.py": _ECHO,
    "echo/2/model.py": _ECHO,
    "binary/config.pbtxt": _echo_config(
        ("HALF", "FP16", "[2]", False), ("BRAIN", "BF16", "[2]", False), ("FILE", "STRING", "[1]", False)
    ),
    "binary/1/model.py": _ECHO,
    "words/config.pbtxt": """
        input { name: "text_input" data_type: TYPE_STRING dims: 1 }
        output { name: "text_output" data_type: TYPE_STRING dims: 1 }
        model_transaction_policy { decoupled: true }
    """,
    "words/1/model.py": _WORDS,
    "total/config.pbtxt": """
        input { name: "STEP" data_type: TYPE_INT32 dims: 1 }
        output { name: "TOTAL" data_type: TYPE_INT32 dims: 1 }
        sequence_batching { max_sequence_idle_microseconds: 60000000 }
    """,
    "total/1/model.py": _TOTAL,
}


def write_handler(folder):
    return write_files(folder / "mirror", {"handler.py": HANDLER})


def write_repository(folder):
    return write_files(folder / "repository", _REPOSITORY)


def write_pipelines(folder):
    """Returns a settings file's tables for them."""
    bert(folder / "embedder", hf.BertModel)
    bert(folder / "ranker", hf.BertForSequenceClassification, num_labels=1)
    (letters := folder / "letters.json").write_text('{"<pad>": 0, "a": 1, "b": 2, "<unk>": 3, "|": 4}')
    config = hf.Wav2Vec2Config(**SMALL, vocab_size=5, conv_dim=[8] * 7, num_conv_pos_embeddings=4)
    parts = hf.Wav2Vec2CTCTokenizer(str(letters)), hf.Wav2Vec2FeatureExtractor()
    save(folder / "listener", hf.Wav2Vec2ForCTC, config, *parts)
    config = hf.VitsConfig(**SMALL, flow_size=8, upsample_initial_channel=16)
    save(folder / "speaker", hf.VitsModel, config, hf.VitsTokenizer(str(letters), phonemize=False))
    tasks = {
        "embedder": "sentence-embeddings",
        "ranker": "text-ranking",
        "listener": "automatic-speech-recognition",
        "speaker": "text-to-speech",
    }
    return "".join(f'[[models]]\ntarget = "./{name}"\ntask = "{task}"\n' for name, task in tasks.items())
