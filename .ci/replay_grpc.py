"""Compares a server on loopback with Triton's recorded gRPC answers and batch sizes.

usage: replay_grpc.py PORT CASES_FOLDER

The server must serve that folder's models. The wording of errors is not compared.
"""

import json
import re
import sys
from pathlib import Path

import grpc
from google.protobuf import json_format
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc

METHODS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
TIMEOUT_S = 30

# The requests behind each entry of batching.json: the model, and the shape of each request's input.
BATCHES = {
    "six_equal_shapes": ("probe_batch", [(1, 1)] * 6),
    "widths_1_1_2_2": ("probe_batch", [(1, 1), (1, 1), (1, 2), (1, 2)]),
    "rows_3_2_2": ("probe_batch", [(3, 1), (2, 1), (2, 1)]),
    "no_dynamic_batching_block": ("probe_nodyn", [(1, 1)] * 4),
}


def call(stub, request):
    """The status and the messages that the server answers with."""
    method = METHODS[request["method"]]
    kind = getattr(service_pb2, method.input_type.name)
    messages = [json_format.ParseDict(message, kind()) for message in request["messages"]]
    options = {"metadata": tuple(dict(request["metadata"] or ()).items()), "timeout": TIMEOUT_S}
    send, answers = getattr(stub, method.name), []
    try:
        if method.client_streaming:
            answers.extend(send(iter(messages), **options))
        else:
            answers.append(send(messages[0], **options))
    except grpc.RpcError as error:
        return error.code().name, [comparable(answer) for answer in answers]
    return "OK", [comparable(answer) for answer in answers]


def comparable(message):
    """Without what may differ: an error's wording, and the random letters that the echo model appends."""
    if getattr(message, "error_message", ""):
        message.error_message = "*"
    blobs = getattr(message, "raw_output_contents", [])
    for index, blob in enumerate(blobs):
        blobs[index] = re.sub(rb"-> \w{16}$", b"-> *", blob)
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def recorded(case):
    kind = getattr(service_pb2, METHODS[case["request"]["method"]].output_type.name)
    messages = (json_format.ParseDict(message, kind()) for message in case["response"]["messages"])
    return case["response"]["code"], [comparable(message) for message in messages]


def batch_sizes(stub, model, shapes):
    """How many requests `execute` was given along with each. One stream fixes the order of their arrival."""
    requests = (
        service_pb2.ModelInferRequest(
            model_name=model,
            inputs=[{"name": "X", "datatype": "INT32", "shape": (rows, width)}],
            raw_input_contents=[bytes(4 * rows * width)],
        )
        for rows, width in shapes
    )
    return [
        response.error_message
        or json.loads(InferResult(response.infer_response).as_numpy("INFO").item())["n_requests"]
        for response in stub.ModelStreamInfer(requests, timeout=TIMEOUT_S)
    ]


def outcomes(stub, folder):
    """The name of each case, what the server did, and what Triton did."""
    for line in (folder / "grpc.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        yield case["name"], call(stub, case["request"]), recorded(case)
    for name, sizes in json.loads((folder / "batching.json").read_text()).items():
        if isinstance(sizes, list):
            yield name, batch_sizes(stub, *BATCHES[name]), sizes


def main(port, folder):
    with grpc.insecure_channel(f"127.0.0.1:{int(port)}", [("grpc.enable_http_proxy", 0)]) as channel:
        results = list(outcomes(service_pb2_grpc.GRPCInferenceServiceStub(channel), Path(folder)))
    mismatches = [(name, got, wanted) for name, got, wanted in results if got != wanted]
    for name, got, wanted in mismatches:
        print(f"{name}:\n   got    {got}\n   wanted {wanted}")
    print(f"{len(results) - len(mismatches)} of {len(results)} gRPC and batching cases match")
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
