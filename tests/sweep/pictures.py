"""Compares an image-text model on the engine with transformers, from the request to the logits."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from handrail.core.limits import RequestLimits
from handrail.core.requests import GenerationRequest, Media, Message, Modality
from handrail.core.specs import FetchPolicy, Weights
from handrail.engine.blocks import blocks_for
from handrail.engine.engine import Engine
from handrail.engine.models import Network
from handrail.engine.models.checkpoint import unsupported
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.engine.vision_cache import VisionCache
from handrail.engine.visual import encode_tiles
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.adapters import read_adapter
from handrail.worker.runtimes.generate.media_processor import Clip, MediaProcessor
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.preparation import Preparation
from handrail.worker.runtimes.generate.prompts import PromptBuilder
from handrail.worker.runtimes.generate.tile_maker import choose_maker
from handrail.worker.runtimes.generate.tokens import TextEncoder
from tests.support.adapters import load_with_peft, train_adapter
from tests.support.checkpoints import greedy_run
from tests.sweep.text import NEW_TOKENS, ROUNDING, compare, follow

_NOISE = np.random.default_rng(1).integers(0, 256, (6, 120, 180, 3), np.uint8)
_DECODED = {
    b"wide": Image.fromarray(_NOISE[0, :90]),
    b"tall": Image.fromarray(_NOISE[1, :, :70]),
    b"clip": Clip(
        torch.from_numpy(_NOISE[2:, :60, :90]).permute(0, 3, 1, 2),
        VideoMetadata(40, 10.0, 90, 60, 4.0, frames_indices=[0, 13, 26, 39]),
    ),
}
WIDE, TALL = Media(Modality.IMAGE, b"wide"), Media(Modality.IMAGE, b"tall")
CLIP = Media(Modality.VIDEO, b"clip")


class _Predecoded(MediaProcessor):
    def decode(self, media, budget, is_cancelled):
        return _DECODED[media.data]


class Opened(NamedTuple):
    network: Network
    chats: "Chats"
    prompt: Callable  # takes the parts of a message, and an adapter


class Chats:
    """Makes the engine's prompt and transformers' inputs from the parts of one message."""

    def __init__(self, processor):
        self._processor = processor
        self._reader = PixelReader(FetchPolicy(), Decoders(RequestLimits()), requests_with_pixels=8)
        self._text = TextEncoder(processor, 10**5, sees=True)

    def open(self, network):
        """As the server does, which proves the tower."""
        if network.encoder is None:
            raise unsupported("way of reading pictures", "not as embeddings of placeholders")
        maker = choose_maker(_Predecoded(self._processor, self._reader), network.encoder, 10**5)
        builder = PromptBuilder(self._text, maker, self._reader, VisionCache(0))

        def prompt(parts, adapter=None):
            with ExitStack() as held:
                return builder.build(Preparation(GenerationRequest((Message("user", parts),))), adapter, held)

        return Opened(network, self, prompt)

    def inputs(self, *messages):
        """A batch, padded on the left."""
        texts, given = [self._write(parts) for parts in messages], {}
        images = [[_DECODED[one.data] for one in parts if one in (WIDE, TALL)] for parts in messages]
        if any(images):
            given["images"] = images
        if count := sum(parts.count(CLIP) for parts in messages):
            frames, metadata = _DECODED[CLIP.data]
            given |= {
                "videos": [[frames] * count],
                "video_metadata": [metadata] * count,
                "do_sample_frames": False,
            }
        if len(messages) > 1:
            given |= {"padding": True, "padding_side": "left"}
        return dict(self._processor(text=texts, return_tensors="pt", **given))

    def _write(self, parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality.value}
            for part in parts
        ]
        chat = [{"role": "user", "content": content}]
        return self._processor.apply_chat_template(chat, add_generation_prompt=True)

    def conversations(self):
        chats = [("look at this", WIDE, "what is it?"), ("hello",), (TALL, " and ", WIDE, "which?")]
        if hasattr(self._processor, "video_start_id"):  # GLM's own code fails on a video beside an image
            return [*chats, ("see ", CLIP, "well?")]
        return chats + ([("see ", CLIP, " and ", TALL, "well?")] if self._text.sees_video else [])


@torch.inference_mode()
def check_pictures(model, opened):
    """Raises AssertionError."""
    network, chats, prompt_of = opened
    conversations = chats.conversations()
    inputs = [chats.inputs(parts) for parts in conversations]
    blocks = blocks_for(max(one["input_ids"].shape[1] for one in inputs) + NEW_TOKENS)
    prompts, expected = list(map(prompt_of, conversations)), {}
    roomy = _roomy(network, prompts)
    runs = {"batched": roomy, "cached": roomy, "chunked": Engine(network, SchedulerCapacity(blocks + 1, 17))}
    for prompt, given in zip(prompts, inputs, strict=True):
        assert prompt.tokens == given["input_ids"][0].tolist(), "the prompt has other tokens"
    for way, engine in runs.items():
        for index, (tokens, logits) in enumerate(greedy_run(engine, prompts, NEW_TOKENS)):
            if (key := (index, *tokens)) not in expected:
                expected[key] = follow(model, inputs[index], tokens)
            compare(logits, expected[key], f"{way}, chat {index}")


@torch.inference_mode()
def check_paused_pictures(network, make_prompts):
    """The prompts take turns in the tower, an operation at a time, and get the same bits as alone."""

    def encode(*, may_pause):
        network.encoder.may_pause, prompts, calls = may_pause, make_prompts(), 0
        while waiting := [one for one in prompts if any(visual.tiles_left for visual in one.visuals)]:
            for prompt in waiting:
                encode_tiles(prompt.visuals, network.encoder, prompt.adapter, 256, lambda: True)
            calls += len(waiting)
        return torch.cat([visual.embeddings for prompt in prompts for visual in prompt.visuals]), calls

    (expected, batches), (actual, calls) = encode(may_pause=False), encode(may_pause=True)
    assert calls > 2 * batches, "its tower does not pause"
    assert torch.equal(actual, expected), "a pause changes its embeddings"


def check_tower_adapter(model, opened, folder, **options):
    """One that changes the tower and the decoder, in a step with the base on the same pictures."""
    network, chats, prompt_of = opened
    layers = network.inventory.projections.keys() - {network.decoder.output_layer}
    layers = sorted(one for one in layers if type(model.get_submodule(one)) is torch.nn.Linear)
    train_adapter(model, folder, target_modules=layers, **options)
    inputs = chats.inputs(parts := chats.conversations()[0])
    adapter = read_adapter(folder, network)
    others = chats.conversations()[2:]
    check_paused_pictures(network, lambda: [prompt_of(parts, adapter), *map(prompt_of, others)])
    prompts = [prompt_of(parts), prompt_of(parts, adapter)]
    results = greedy_run(_roomy(network, prompts), prompts, 2)
    oracles = {"beside an adapter": model, "adapted": load_with_peft(model, folder)}
    for (way, oracle), (tokens, logits) in zip(oracles.items(), results, strict=True):
        compare(logits, follow(oracle, inputs, tokens), way)


def check_rounded_pictures(exact, rounded):
    """The second has another format of weights, in which a tower keeps at least 8 bits."""
    found, weights = [], rounded.network.ops.weights
    for network, chats, prompt_of in (exact, rounded):
        prompt, scores = prompt_of(chats.conversations()[0]), []
        engine = _roomy(network, [prompt])
        engine.add(prompt, Sampler(), scores.append)
        while not engine.step():
            pass
        found.append((prompt.visuals[0].embeddings, torch.cat(scores)))
    bounds = {"embeddings": min(ROUNDING[weights], ROUNDING[Weights.INT8]), "logits": ROUNDING[weights]}
    for (what, bound), expected, actual in zip(bounds.items(), *found, strict=True):
        error = float(((actual - expected).std(1) / expected.std(1)).nanmedian())
        assert error < bound, f"{weights.value}: its {what} are off by {error:.2g} of their spread"


def _roomy(network, prompts):
    blocks = sum(blocks_for(len(prompt.tokens) + NEW_TOKENS) for prompt in prompts)
    return Engine(network, SchedulerCapacity(blocks, 4096))
