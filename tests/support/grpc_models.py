"""Triton models for the tests of gRPC, and ways to call them."""

import json
import queue
from contextlib import contextmanager

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from tests.support.servers import write_files

TYPES = ["BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"]
TYPES += ["FP16", "FP32", "FP64", "STRING"]

_MIRROR_CONFIG = "".join(
    f'input {{ name: "{name}" data_type: TYPE_{name} dims: -1 optional: true }}\n'
    f'output {{ name: "{name}_OUT" data_type: TYPE_{name} dims: -1 }}\n'
    for name in TYPES
)
_MIRROR = """
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            return [
                pb.InferenceResponse([pb.Tensor(t.name() + "_OUT", t.as_numpy()) for t in request.inputs()])
                for request in requests
            ]
"""

_SCRIPT_CONFIG = """
    input { name: "STEPS" data_type: TYPE_STRING dims: 1 }
    output { name: "SAID" data_type: TYPE_STRING dims: 1 }
"""
# Carries out the steps that a request lists. Files tell the test how far it is, and tell it when to go on.
_SCRIPT = """
    import json, os, threading, time
    from pathlib import Path

    import numpy as np
    import triton_python_backend_utils as pb

    FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    def said(value, **options):
        return pb.InferenceResponse([pb.Tensor("SAID", np.array([json.dumps(value)], object))], **options)

    class TritonPythonModel:
        def initialize(self, args):
            self.is_decoupled = pb.using_decoupled_model_transaction_policy(json.loads(args["model_config"]))
            self.memory = {}

        def execute(self, requests):
            if not self.is_decoupled:
                return [list(self.perform(request))[-1] for request in requests]
            for request in requests:
                threading.Thread(target=self.send, args=(request,), daemon=True).start()

        def send(self, request):
            sender = request.get_response_sender()
            for response in self.perform(request):
                if isinstance(response, tuple):
                    return sender.send(*response)
                sender.send(response)
            sender.send(flags=FINAL)

        def perform(self, request):
            for step, *words in json.loads(request.inputs()[0].as_numpy()[0]):
                if step == "say":
                    yield said(words[0])
                elif step == "say last":
                    yield said(words[0]), FINAL
                elif step == "tag":
                    yield said(None, parameters=words[0])
                elif step == "fail":
                    code = getattr(pb.TritonError, words[1])
                    yield pb.InferenceResponse(error=pb.TritonError(words[0], code))
                elif step == "parameters":
                    yield said(json.loads(request.parameters()))
                elif step == "process":
                    yield said({"pid": os.getpid(), "variables": sorted(os.environ)})
                elif step == "remember":
                    self.memory.setdefault(request.correlation_id(), []).append(words[0])
                    yield said(self.memory[request.correlation_id()])
                elif step == "touch":
                    Path(words[0]).touch()
                elif step == "await file":
                    while not Path(words[0]).exists():
                        time.sleep(0.005)
                elif step == "await cancel":
                    while not request.is_cancelled():
                        time.sleep(0.005)
"""

_MODELS = {
    "mirror": (_MIRROR_CONFIG, _MIRROR),
    "plain": (_SCRIPT_CONFIG, _SCRIPT),
    "decoupled": (_SCRIPT_CONFIG + "model_transaction_policy { decoupled: true }", _SCRIPT),
    "sequence": (_SCRIPT_CONFIG + "sequence_batching { max_sequence_idle_microseconds: 60000000 }", _SCRIPT),
}


def write_models(folder, *names):
    for name in names:
        config, code = _MODELS[name]
        write_files(folder / name, {"config.pbtxt": config, "1/model.py": code})
    return folder


def tensor(name, array):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def steps(*listed):
    """The inputs of a request to any model but the mirror."""
    return [tensor("STEPS", np.array([json.dumps(listed, default=str)], object))]


def said(result):
    return json.loads(result.as_numpy("SAID")[0])


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


class Stream:
    def __init__(self, client, headers):
        self.client = client
        self.arrivals = queue.Queue()
        client.start_stream(lambda result, error: self.arrivals.put(error or result), headers=headers)

    def send(self, model, *listed, **options):
        self.client.async_stream_infer(model, steps(*listed), **options)

    def receive(self):
        """A result or an error."""
        return self.arrivals.get(timeout=60)

    def rest(self):
        """Half-close the stream, and return whatever comes before it ends."""
        self.client.stop_stream()
        return [self.arrivals.get() for _ in range(self.arrivals.qsize())]


@contextmanager
def open_stream(server, headers=None):
    with triton.InferenceServerClient(server.grpc_address) as client:
        try:
            yield Stream(client, headers)
        finally:
            client.stop_stream(cancel_requests=True)
