"""An ONNX model under dynamic batching, against ONNX Runtime in process at the same batch size.

Each client sends one row at a time over HTTP, in binary tensors, and reads every token's state back. The
clients share the server's cores. The peer is a session with default options, given its batches ready-made.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.harness import Sample, compare, served

MODEL = "Xenova/all-MiniLM-L6-v2"
TARGET = 0.85
CLIENTS = 16
CONFIG = """platform: "onnxruntime_onnx"
max_batch_size: {batch}
dynamic_batching {{ max_queue_delay_microseconds: 5000 }}
instance_group {{ kind: KIND_CPU count: {instances} }}
"""
HEADER_LENGTH = "Inference-Header-Content-Length"
SETTLE_S = 0.5  # the peer's threads go on spinning after its last run

Array = NDArray[Any]


def make_inputs(rows: int, tokens: int) -> dict[str, Array]:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def run_in_process(session: Any, inputs: dict[str, Array], batch: int) -> tuple[float, list[Array]]:
    starts = range(0, len(inputs["input_ids"]), batch)
    feeds = [{name: rows[start : start + batch] for name, rows in inputs.items()} for start in starts]
    began = time.perf_counter()
    outputs = [session.run(None, feed)[0][:, -1].copy() for feed in feeds]
    return time.perf_counter() - began, [row for output in outputs for row in output]


def run_served(url: httpx.URL, inputs: dict[str, Array]) -> tuple[float, list[Array]]:
    """Both sides keep only the last token's state of each row, to be compared."""
    count, tokens = inputs["input_ids"].shape
    described = {"datatype": "INT64", "shape": [1, tokens], "parameters": {"binary_data_size": 8 * tokens}}
    tensors = [{"name": name, **described} for name in inputs]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    bodies = [head + b"".join(rows[index].tobytes() for rows in inputs.values()) for index in range(count)]
    outputs: dict[int, Array] = {}

    def client(number: int) -> None:
        with closing(HTTPConnection(url.host, url.port, timeout=60)) as connection:
            for index in range(number, count, CLIENTS):
                connection.request(
                    "POST", "/v2/models/minilm/infer", bodies[index], {HEADER_LENGTH: str(len(head))}
                )
                body = (reply := connection.getresponse()).read()
                assert reply.status == 200, body
                states = np.frombuffer(body, np.float32, offset=int(reply.headers[HEADER_LENGTH]))
                outputs[index] = states.reshape(tokens, -1)[-1].copy()

    with ThreadPoolExecutor(CLIENTS) as pool:
        began = time.perf_counter()
        list(pool.map(client, range(CLIENTS)))
        return time.perf_counter() - began, [outputs[index] for index in range(count)]


def count_runs(client: httpx.Client) -> int:
    return int(client.get("/v2/models/minilm/stats").json()["model_stats"][0]["execution_count"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--instances", type=int, default=1, help="of the served model; they divide the cores")
    parser.add_argument("--tokens", type=int, default=64, help="in each row")
    parser.add_argument("--requests", type=int, default=640, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    graph = hf_hub_download(MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    inputs = make_inputs(options.requests, options.tokens)
    print(
        f"{MODEL}, {options.tokens} tokens, batches of {options.batch}; onnxruntime {version('onnxruntime')}"
    )
    with tempfile.TemporaryDirectory() as folder:
        (files := Path(folder, "minilm/1")).mkdir(parents=True)
        shutil.copyfile(graph, files / "model.onnx")
        (files.parent / "config.pbtxt").write_text(CONFIG.format_map(vars(options)))
        with served(folder) as client:
            _, expected = run_in_process(session, inputs, options.batch)
            run_served(client.base_url, make_inputs(4 * CLIENTS, options.tokens))

            def peer() -> Sample:
                seconds, _ = run_in_process(session, inputs, options.batch)
                return Sample(seconds, f"{options.requests / seconds:.0f} rows/s")

            def ours() -> Sample:
                time.sleep(SETTLE_S)
                runs = count_runs(client)
                seconds, outputs = run_served(client.base_url, inputs)
                np.testing.assert_allclose(outputs, expected, atol=1e-4)
                rows = options.requests / (count_runs(client) - runs)
                return Sample(seconds, f"{options.requests / seconds:.0f} rows/s, {rows:.1f} in a batch")

            sys.exit(not compare(peer, ours, options.rounds, TARGET))


if __name__ == "__main__":
    main()
