"""Handrail's engine, stepped as its worker steps it."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import numpy
import torch

from benchmarks.peers.drivers.jobs import Streams, normalise, random_frame, serve, time_tower
from handrail import __version__
from handrail.core.specs import NO_DRAFTS, EngineOptions, Weights
from handrail.engine.adapters import assemble_adapter
from handrail.engine.checkpoint_files import read_config
from handrail.engine.engine import Engine, Prompt
from handrail.engine.loader import load_drafting, load_network
from handrail.engine.models import Network
from handrail.engine.models.decoder import score_alone
from handrail.engine.models.pictures import TileEncoder
from handrail.engine.models.projection import Adapter
from handrail.engine.ops import choose_ops
from handrail.engine.sampling import Sampler

RANK = 16


@cache
def load(model: str, weights: str) -> Network:
    options = EngineOptions(Weights(weights))
    return load_network(Path(model), read_config(Path(model)), choose_ops(options.weights, "cpu"), options)


@cache
def start_engine(model: str, weights: str, draft: str) -> Engine:
    drafting = load_drafting(EngineOptions(draft=draft), read_config(Path(model)), "cpu")
    return Engine(load(model, weights), drafting=drafting)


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
    model: str,
    weights: str,
    prompts: list[list[int]],
    new_tokens: int,
    adapter_count: int = 0,
    draft: str = NO_DRAFTS,
    end_token: int | None = None,
) -> dict[str, Any]:
    """It guesses nothing unless asked: after a random prompt, a model repeats itself."""
    engine = start_engine(model, weights, draft)
    engine.clear_prefix_cache()  # as the peers keep no prompts
    adapters = load_adapters(engine, adapter_count)
    adapted = [Prompt(tokens, adapter=adapter) for tokens, adapter in zip(prompts, cycle(adapters))]
    *_, streams = step_through(engine, adapted, new_tokens, end_token=end_token)
    return streams.answer() | {"note": engine.network.ops.description}


def step_through(
    engine: Engine,
    prompts: list[Prompt],
    new_tokens: int,
    make_sampler: Callable[[], Sampler] = Sampler,
    end_token: int | None = None,
) -> Iterator[Streams]:
    """Yields after every step."""
    streams = Streams(len(prompts))
    running = {engine.add(prompt, make_sampler()): index for index, prompt in enumerate(prompts)}
    while running:
        advanced = engine.step()
        streams.record({running[sequence]: sequence.tokens[-1] for sequence in advanced})
        for sequence in advanced:
            if sequence.skipped:
                raise RuntimeError("Part of a prompt was found in the cache.")
            if len(streams.tokens[running[sequence]]) == new_tokens or sequence.tokens[-1] == end_token:
                engine.remove(sequence)
                del running[sequence]
        yield streams


@torch.inference_mode()
def score(model: str, weights: str, tokens: list[int], file: str) -> dict[str, Any]:
    """Saves the logits of every token. The bytes are those of the matrices that a step reads."""
    network = load(model, weights)
    numpy.save(file, score_alone(network.decoder, tokens).numpy())
    linears = {projection.linear for projection in network.inventory.projections.values()}
    return {"bytes": sum(len(cast(Any, linear).arguments[3]) for linear in linears)}


@torch.inference_mode()
def see(model: str, weights: str, seed: int, side: int) -> dict[str, Any]:
    encoder = load(model, weights).encoder
    assert isinstance(encoder, TileEncoder)
    tile = torch.from_numpy(normalise(random_frame(seed, side)))
    return time_tower(lambda: encoder([tile]))


if __name__ == "__main__":
    serve(__version__, generate, score, see)
