"""Holds one peer, in its own environment. Each line of input is a setting, and is answered with its seconds.

A pass goes from the texts to their vectors: tokens, batches sorted by length, the model, and the mean.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy

from benchmarks.encoders.texts import MAX_TOKENS, checkpoint, load_tokenizer

_Run = Callable[[dict[str, Any]], Any]  # padded tokens -> [texts, tokens, width]


@cache
def _onnx_runtime(file: Path, cores: int, streams: int) -> _Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores // streams
    session = onnxruntime.InferenceSession(file.with_suffix(".onnx"), options)
    return lambda inputs: session.run(None, inputs)[0]


@cache
def _openvino(file: Path, cores: int, streams: int) -> _Run:
    import openvino  # type: ignore[import-not-found]

    options = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": cores}
    model = openvino.Core().compile_model(file.with_suffix(".xml"), "CPU", options)
    idle: SimpleQueue[Any] = SimpleQueue()
    for _ in range(streams):
        idle.put(model.create_infer_request())

    def run(inputs: dict[str, Any]) -> Any:
        (request := idle.get()).start_async(list(inputs.values()))
        request.wait()
        states = request.get_output_tensor().data.copy()
        idle.put(request)
        return states

    return run


def _embed(run: _Run, tokenizer: Any, texts: list[str], batch: int, streams: int) -> Any:
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))

    def pool(start: int) -> Any:
        rows = [ids[index] for index in order[start : start + batch]]
        tokens = numpy.array([row + [0] * (len(rows[0]) - len(row)) for row in rows], numpy.int32)
        mask = (tokens > 0).astype(numpy.int32)
        states = run({"input_ids": tokens, "attention_mask": mask, "token_type_ids": numpy.zeros_like(mask)})
        weights = (mask / mask.sum(1, keepdims=True)).astype(numpy.float32)
        return (weights[:, None] @ states)[:, 0]

    with ThreadPoolExecutor(streams) as threads:
        return numpy.concatenate(list(threads.map(pool, range(0, len(ids), batch))))[numpy.argsort(order)]


def _load(peer: str, model: str, exports: Path, cores: int) -> Callable[[int, int], Callable[[Any], Any]]:
    """The function takes a batch size and a number of streams, and prepares a pass."""
    if peer == "sentence-transformers":
        from sentence_transformers import SentenceTransformer

        library = SentenceTransformer(str(checkpoint(model)), device="cpu")
        library.max_seq_length = MAX_TOKENS
        return lambda batch, _: partial(library.encode, batch_size=batch)
    tokenizer = load_tokenizer(model)
    start = partial(_openvino if peer == "OpenVINO" else _onnx_runtime, exports / model, cores)
    return lambda batch, streams: partial(_embed, start(streams), tokenizer, batch=batch, streams=streams)


def main(peer: str, model: str, exports: str, cores: str, scratch: str) -> None:
    prepare = _load(peer, model, Path(exports), int(cores))
    texts = json.loads(Path(scratch, "texts.json").read_text())
    for line in sys.stdin:
        embed = prepare(*json.loads(line))
        embed(texts[:4])
        began = time.perf_counter()
        vectors = embed(texts)
        seconds = time.perf_counter() - began
        numpy.save(Path(scratch, "vectors.npy"), vectors)
        print(seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
