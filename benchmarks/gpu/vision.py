"""A video's frames through a tower of SmolVLM2-2.2B's shape, from pixels in the host's memory."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, SmolVLMConfig

from benchmarks.gpu.engine import build_engine
from benchmarks.gpu.models import build_peer, median_seconds, text_config
from benchmarks.gpu.workload import TOY, Prepared, Settings
from handrail.core.specs import Weights
from handrail.engine.engine import Prompt
from handrail.engine.models.pictures import TileEncoder
from handrail.engine.sampling import Sampler
from handrail.engine.visual import Visual

_FRAMES = 64
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "image_size")
_TOWER, _TOY_TOWER = (27, 1152, 4304, 16, 384), (1, 32, 64, 2, 42)


def tower(settings: Settings) -> Prepared:
    """The engine's time is that of a whole prompt, but its decoder is next to nothing."""
    is_toy, device = settings.size == TOY, settings.size.device
    vision = dict(zip(_SIZES, _TOY_TOWER if is_toy else _TOWER, strict=True), patch_size=14)
    sizes = {"hidden_size": 64 if is_toy else 2048, "max_position_embeddings": 8192}
    text = text_config(TOY).to_dict() | sizes
    config = SmolVLMConfig.from_dict(
        {
            "vision_config": vision,
            "text_config": text,
            "scale_factor": 3,
            "image_token_id": 1,
            "pad_token_id": 0,
        }
    )
    peer = build_peer(config, device, AutoModelForImageTextToText)
    engine = build_engine(replace(settings, cache_bytes=2**28), peer, Weights.AUTO)
    encoder = engine.network.encoder
    assert isinstance(encoder, TileEncoder)
    side = encoder.tile_pixels
    frames, layout = torch.randn(_FRAMES, 3, side, side), encoder.layout(_FRAMES, side, side)

    def ours() -> Tensor:
        engine.clear_prefix_cache()
        visual = Visual(b"", frames, layout)
        sequence = engine.add(Prompt([encoder.placeholder] * len(layout), (visual,)), Sampler())
        while not engine.step():
            pass
        engine.remove(sequence)
        assert visual.embeddings is not None
        return visual.embeddings

    @torch.inference_mode()
    def theirs() -> Tensor:
        hidden = peer.model.vision_model(frames.to(device).to(peer.dtype)).last_hidden_state
        return torch.flatten(peer.model.connector(hidden), 0, 1)

    cosine = torch.cosine_similarity(ours().float(), theirs().float()).mean().item()
    yield lambda: {
        "handrail_ms": 1000 * median_seconds(ours, rounds=3),
        "transformers_ms": 1000 * median_seconds(theirs, rounds=3),
        "cosine": cosine,
    }
