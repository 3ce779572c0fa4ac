"""Engines over live transformers models, and prompts for both."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from handrail.core.requests import GenerationRequest, Message
from handrail.core.specs import FetchPolicy, Weights
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models import build_network
from handrail.engine.models.decoder import score_alone
from handrail.engine.ops import choose_ops
from handrail.engine.ops.reference import TorchOps
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.vision_cache import VisionCache
from handrail.engine.visual import Visual
from handrail.worker.runtimes.generate.media_processor import MediaProcessor
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import Preparation
from handrail.worker.runtimes.generate.processors import load_processor
from handrail.worker.runtimes.generate.prompts import PromptBuilder
from handrail.worker.runtimes.generate.tile_maker import choose_maker
from handrail.worker.runtimes.generate.tokens import TextEncoder
from tests.support.checkpoints import greedy_reference

NEW_TOKENS = 16
CRAMPED = SchedulerCapacity(block_count=4, step_tokens=7)
PLACEHOLDER = 98


def make_ops(kind, weights=Weights.EXACT):
    return choose_ops(weights, "cpu") if kind == "native" else TorchOps(weights)


def make_engine(model, ops, capacity=None):
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    weights |= {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    return Engine(build_network(model.config.to_dict(), weights, ops), capacity)


def load_engine(folder, weights=Weights.EXACT):
    ops = choose_ops(weights, "cpu")
    return Engine(build_network(read_config(folder), StoredTensors(folder), ops))


def engine_logits(folder, ops, tokens):
    decoder = build_network(read_config(folder), StoredTensors(folder), ops).decoder
    return score_alone(decoder, tokens)


def mean_divergence(exact_logits, logits):
    expected, actual = exact_logits.double().log_softmax(1), logits.double().log_softmax(1)
    return float((expected.exp() * (expected - actual)).sum(1).mean())


def prompt_maker(folder, engine, decoders):
    """Returns a function from the parts of one user message to a prompt."""
    sees = engine.network.encoder is not None
    text = TextEncoder(load_processor(folder, sees=sees), engine.context_tokens, sees=sees)
    reader = PixelReader(FetchPolicy(), decoders, requests_with_pixels=4)
    tower = engine.network.encoder
    maker = tower and choose_maker(MediaProcessor(text.processor, reader), tower, text.context_tokens)
    builder = PromptBuilder(text, maker, reader, VisionCache(0))

    def build(*parts):
        with ExitStack() as held:
            return builder.build(Preparation(GenerationRequest((Message("user", parts),))), None, held)

    return build


def words(count):
    return torch.randint(3, PLACEHOLDER, (count,)).tolist()


@dataclass
class Picture:
    tile_count: int
    size: tuple[int, int] = (32, 32)  # height and width
    tiles: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.tiles = torch.randn(self.tile_count, 3, 32, 32)


def make_prompt(engine, parts, adapter=None):
    """`parts` are lists of tokens and Pictures."""
    tokens, visuals = [], []
    for part in parts:
        if isinstance(part, Picture):
            layout = engine.network.encoder.layout(part.tile_count, *part.size)
            visuals.append(Visual(part.tiles.numpy().tobytes()[:32], part.tiles, layout))
        tokens += [PLACEHOLDER] * len(visuals[-1].layout) if isinstance(part, Picture) else part
    return Prompt(tokens, tuple(visuals), adapter)


def transformers_inputs(model, parts, prompt):
    inputs = {"input_ids": torch.tensor([prompt.tokens])}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if pictures := [part for part in parts if isinstance(part, Picture)]:
        tiles = torch.cat([picture.tiles for picture in pictures])
        inputs["pixel_values"] = tiles if model.config.model_type.startswith("llava") else tiles[None]
        if model.config.model_type == "llava_next":
            inputs["image_sizes"] = torch.tensor([picture.size for picture in pictures])
    return inputs


def expected_result(model, parts, prompt):
    return greedy_reference(model, transformers_inputs(model, parts, prompt), NEW_TOKENS)


def assert_same_results(results, expected):
    for (tokens, logits), (expected_tokens, expected_logits) in zip(results, expected, strict=True):
        assert tokens == expected_tokens
        torch.testing.assert_close(logits, expected_logits, atol=2e-4, rtol=0)


def assert_same_prompt(prompt, inputs):
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    tiles = inputs["pixel_values"].flatten(end_dim=-4)
    unpadded = tiles[tiles.flatten(1).any(1)]
    assert torch.equal(torch.stack([tile for visual in prompt.visuals for tile in visual.tiles]), unpadded)
