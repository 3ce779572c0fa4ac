"""Each format's size, and its distance from transformers in float32, beside llama.cpp's formats."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import describe_processor
from benchmarks.peers.models import TEXT_MODELS, checkpoint
from benchmarks.peers.processes import LLAMA, Drivers
from benchmarks.peers.rows import OURS

TOKENS = 512
WEIGHTS = ("auto", "int8", "int4", "nf4")
GGUF_TYPES = ("Q8_0", "Q4_K_M", "IQ4_NL", "Q4_0")


def describe(name: str, size_bytes: int, exact: torch.Tensor, logits: torch.Tensor) -> str:
    expected, actual = exact.double().log_softmax(1), logits.double().log_softmax(1)
    divergence = (expected.exp() * (expected - actual)).sum(1).mean()
    agreement = (exact.argmax(1) == logits.argmax(1)).double().mean()
    return f"| {name} | {size_bytes / 1e6:.0f} | {divergence:.2g} | {agreement:.1%} |"


@torch.inference_mode()
def measure(model: str, peers: Path, stack: ExitStack) -> None:
    folder, drivers = checkpoint(model), Drivers(peers, stack)
    tokens = AutoTokenizer.from_pretrained(folder).encode(topics["execmodel"])[:TOKENS]
    whole, halved = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    exact, bfloat16 = (one(torch.tensor([tokens])).logits[0] for one in (whole, halved))
    print(f"\n| {model} | Matrices, MB | Mean KL | Same top token |\n| --- | --- | --- | --- |")
    print(describe("transformers, bfloat16", 2 * halved.num_parameters(), exact, bfloat16))
    sides = [(OURS, weights, {"model": folder, "weights": weights}) for weights in WEIGHTS]
    sides += [
        (LLAMA, kind, {"model": peers / f"llama.cpp/models/{model}-{kind}.gguf"}) for kind in GGUF_TYPES
    ]
    file = Path(stack.enter_context(TemporaryDirectory()), "logits.npy")
    for name, setting, options in sides:
        size_bytes = drivers.ask(name, "score", tokens=tokens, file=file, **options)["bytes"]
        print(
            describe(f"{name}, {setting}", size_bytes, exact, torch.from_numpy(numpy.load(file))), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.peers.accuracy", description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="as given to install_peers.sh")
    peers = parser.parse_args().peers.resolve()
    print(describe_processor())
    for model in TEXT_MODELS.values():
        with ExitStack() as stack:
            measure(model, peers, stack)


if __name__ == "__main__":
    main()
