"""Embeddings for 16 HTTP clients, against peers in process that are given all the texts at once.

The clients and the server share the cores that a peer has to itself. Each peer first tries several batch
sizes and numbers of streams, and keeps its fastest. Rounds then alternate, and the medians are compared.
Cosines are to sentence-transformers in float32.
"""

import argparse
import asyncio
import base64
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy

from benchmarks.encoders.texts import MAX_TOKENS, MODELS, checkpoint, load_tokenizer, make_texts
from benchmarks.harness import describe_machine, served
from benchmarks.peers.processes import NOT_INSTALLED, Child, running
from handrail.system.cores import usable_cores

CLIENTS = 16
LIST_TEXTS = 8
_TEXTS = {"minilm": 512, "bert": 128}
_REFERENCE = "sentence-transformers"
# For each format: its peers, how many times faster than the best of them it must be, and the least cosine.
_ROWS = {"auto": ([_REFERENCE], 1.2, 0.99999), "int8": (["ONNX Runtime", "OpenVINO"], 1.0, 0.999)}


@dataclass(slots=True, eq=False)
class Contender:
    name: str
    embed: Callable[[], tuple[float, Any]]  # a pass's seconds and vectors
    seconds: list[float] = field(default_factory=list)
    vectors: Any = None


async def _post_all(host: str, port: int, texts: list[str], size: int) -> tuple[float, Any]:
    """On plain sockets, as an HTTP library would take more of the shared cores than the server's front."""
    starts, vectors = iter(range(0, len(texts), size)), {}

    async def client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for start in starts:
            request = {"model": "encoder", "input": texts[start : start + size], "encoding_format": "base64"}
            body = json.dumps(request | {"truncate_prompt_tokens": MAX_TOKENS}).encode()
            head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {host}:{port}\r\nContent-Length: {len(body)}\r\n"
            writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
            (length,) = re.findall(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            if "data" not in (reply := json.loads(await reader.readexactly(int(length)))):
                sys.exit(f"The server refused a request: {reply}")
            for item in reply["data"]:
                vectors[start + item["index"]] = numpy.frombuffer(base64.b64decode(item["embedding"]), "<f4")
        writer.close()

    connections = [await asyncio.open_connection(host, port) for _ in range(CLIENTS)]
    began = time.perf_counter()
    await asyncio.gather(*(client(*connection) for connection in connections))
    return time.perf_counter() - began, numpy.array([vectors[index] for index in range(len(texts))])


def _start_server(stack: ExitStack, model: str, weights: str, texts: list[str]) -> list[Contender]:
    flags = "--task", "sentence-embeddings", "--weights", weights
    url = stack.enter_context(served(f"encoder={checkpoint(model)}", *flags)).base_url

    def embed(size: int) -> tuple[float, Any]:
        return asyncio.run(_post_all(url.host, url.port or 80, texts, size))

    embed(LIST_TEXTS)
    sizes = {"single texts": 1, f"lists of {LIST_TEXTS}": LIST_TEXTS}
    return [Contender(f"Handrail {weights}, {name}", partial(embed, size)) for name, size in sizes.items()]


def _ask(child: Child, scratch: Path, setting: tuple[int, int]) -> tuple[float, Any]:
    assert child.process.stdout is not None
    print(json.dumps(setting), file=child.process.stdin, flush=True)
    if not (line := child.process.stdout.readline()):
        raise child.failure()
    return float(line), numpy.load(scratch / "vectors.npy")


def _start_peer(stack: ExitStack, peer: str, model: str, peers: Path, scratch: Path) -> Contender:
    home, cores = peers / "openvino", usable_cores()
    if peer != _REFERENCE and not (home / "models/encoders").is_dir():
        sys.exit(f"{peer} is {NOT_INSTALLED}.")
    python = sys.executable if peer == _REFERENCE else home / "bin/python"
    command = [
        python,
        "-m",
        "benchmarks.encoders.driver",
        peer,
        model,
        home / "models/encoders",
        cores,
        scratch,
    ]
    child = stack.enter_context(running(command, {"OMP_NUM_THREADS": str(cores)}, is_piped=True))
    ask = partial(_ask, child, scratch)
    passes = 2 if peer == "OpenVINO" else 1  # it compiles a kernel for each shape that it has not seen
    time_s = cache(lambda setting: min(ask(setting)[0] for _ in range(passes)))
    batches, streams = ((8, 16, 32), 1) if peer == _REFERENCE else ((1, 4, 16, 32), cores)
    best = min(((batch, streams) for batch in batches), key=time_s)
    best = min(best, (best[0], 1), key=time_s)
    kind = "float32" if peer == _REFERENCE else "int8"
    return Contender(f"{peer} {kind}, batches of {best[0]}, {best[1]} at once", partial(ask, best))


def _cosines(vectors: Any, reference: Any) -> Any:
    first, second = vectors.astype(float), reference.astype(float)
    return (first * second).sum(1) / numpy.linalg.norm(first, axis=1) / numpy.linalg.norm(second, axis=1)


def _measure(model: str, peers: Path, rounds: int) -> bool:
    texts = make_texts(_TEXTS[model])
    lengths = list(map(len, load_tokenizer(model).encode_batch(texts)))
    spread = f"{min(lengths)} to {max(lengths)} tokens, {sum(lengths) / len(texts):.0f} on average"
    print(f"\n{MODELS[model]}: {len(texts)} texts of {spread}", flush=True)
    holds, reference = True, None
    for weights, (names, target, least_cosine) in _ROWS.items():
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (scratch / "texts.json").write_text(json.dumps(texts))
            theirs = [_start_peer(stack, name, model, peers, scratch) for name in names]
            ours = _start_server(stack, model, weights, texts)
            for number in range(rounds):
                for side in (theirs + ours)[:: -1 if number % 2 else 1]:
                    seconds, side.vectors = side.embed()
                    side.seconds.append(seconds)
        reference = theirs[0].vectors if reference is None else reference
        best_s = min(median(side.seconds) for side in theirs)
        for side in theirs + ours:
            rates, cosines = len(texts) / numpy.array(side.seconds), _cosines(side.vectors, reference)
            ratio = best_s / median(side.seconds)
            falls_short = side in ours and (ratio < target or cosines.min() < least_cosine)
            holds &= not falls_short
            print(
                f"  {side.name:56} {numpy.median(rates):6.1f} texts/s ({rates.min():.0f}-{rates.max():.0f})  "
                f"{ratio:.2f}x  cosine {cosines.mean():.6f}, least {cosines.min():.6f}"
                + (f"  MISSES {target}x at {least_cosine}" if falls_short else ""),
                flush=True,
            )
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that benchmarks/install_peers.sh filled")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    results = [_measure(model, options.peers.resolve(), options.rounds) for model in options.model or MODELS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
