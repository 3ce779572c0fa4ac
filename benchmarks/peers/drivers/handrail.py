"""Handrail's engine, stepped as its worker steps it."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.drivers.jobs import Streams, normalise, random_frame, serve, time_tower
from handrail import __version__
from handrail.core.specs import Weights
from handrail.engine.adapters import assemble_adapter
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import Network, build_network
from handrail.engine.models.projection import Adapter
from handrail.engine.ops import choose_ops
from handrail.engine.sampling import Sampler
from handrail.runtimes.generate.checkpoint import StoredTensors, read_config

RANK = 16


@cache
def load(model: str, weights: str) -> tuple[Engine, str]:
    ops = choose_ops(Weights(weights), "cpu")
    network = build_network(read_config(Path(model)), StoredTensors(Path(model)), ops)
    return Engine(network, ops), ops.description


def random_adapter(network: Network) -> Adapter:
    """On every linear layer of the decoder's blocks, and so slight that the model still makes sense."""
    matrices = {
        name: (torch.randn(RANK, layer.inputs) / 100, torch.randn(len(layer.outputs[name]), RANK) / 100)
        for name, layer in network.inventory.projections.items()
        if ".layers." in name
    }
    return assemble_adapter(matrices, network)


@cache
def load_adapters(engine: Engine, count: int) -> list[Adapter | None]:
    torch.manual_seed(0)
    return [random_adapter(engine.network) for _ in range(count)] or [None]


def generate(
    model: str, weights: str, prompts: list[list[int]], new_tokens: int, adapter_count: int = 0
) -> dict[str, Any]:
    engine, kernels = load(model, weights)
    adapters = load_adapters(engine, adapter_count)
    streams = Streams(len(prompts))
    running = {
        engine.add(Prompt(tokens, adapter=adapters[index % len(adapters)]), Sampler()): index
        for index, tokens in enumerate(prompts)
    }
    while running:
        advanced = engine.step()
        streams.record({running[sequence]: sequence.tokens[-1] for sequence in advanced})
        for sequence in advanced:
            if sequence.skipped:
                raise RuntimeError("Part of a prompt was found in the cache.")
            if len(streams.tokens[running[sequence]]) == new_tokens:
                engine.remove(sequence)
                del running[sequence]
    return streams.answer() | {"note": kernels}


@torch.inference_mode()
def see(model: str, weights: str, seed: int, side: int) -> dict[str, Any]:
    encoder = load(model, weights)[0].network.encoder
    assert encoder is not None
    tile = torch.from_numpy(normalise(random_frame(seed, side)))
    return time_tower(lambda: encoder(tile))


if __name__ == "__main__":
    serve(__version__, generate, see)
