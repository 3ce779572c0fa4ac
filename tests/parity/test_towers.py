"""Image-text models on their own towers: one of each kind, and what the proof refuses."""

from functools import cache

import pytest
import torch
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.qwen3_vl import modeling_qwen3_vl

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt, SequenceError
from handrail.engine.models import build_network
from handrail.engine.models.modules import tower, tower_layers
from handrail.engine.models.modules.tower import ModuleTower
from handrail.engine.models.projection import Projection
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import SchedulerCapacity
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.acceleration import Bench, spy
from tests.support.checkpoints import greedy_run, save_adapter
from tests.support.engines import make_ops
from tests.support.processors import tiny_seeing
from tests.sweep.pictures import (
    CLIP,
    TALL,
    WIDE,
    Chats,
    check_paused_pictures,
    check_pictures,
    check_rounded_pictures,
    check_tower_adapter,
)
from tests.sweep.text import compare, follow

CAPACITY = SchedulerCapacity(block_count=32, step_tokens=256)


@cache
def family(name):
    model, processor = tiny_seeing(name)
    return model, Chats(processor)


def load(name, weights=Weights.EXACT, kind="native"):
    model, chats = family(name)
    return chats.open(build_network(model.config.to_dict(), model.state_dict(), make_ops(kind, weights)))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these pictures are cut as large ones are."""
    monkeypatch.setattr(tower, "size_steps", lambda device: (4, 64))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen3_vl", "native"),  # positions on several axes, and features for later layers
        ("qwen3_5", "native"),  # recurrent layers
        ("gemma4", "native"),  # pictures that attend both ways, longer than a step and than the window
        ("gemma3", "torch"),
        ("internvl", "native"),  # a stack of tiles, and videos that pass as images
        ("llava_onevision", "native"),  # grids of any resolution, and a template that reorders the media
    ],
)
def test_batched_cached_chunked_and_paused_as_in_transformers(name, kind):
    network, chats, prompt_of = opened = load(name, kind=kind)
    check_pictures(family(name)[0], opened)
    check_paused_pictures(network, lambda: list(map(prompt_of, chats.conversations())))


def test_a_large_product_or_attention_is_computed_in_pieces_with_the_same_bits(monkeypatch):
    network, _, prompt_of = load("qwen3_vl", Weights.INT8)
    runs = spy(monkeypatch, tower_layers, "_attend_heads"), spy(monkeypatch, Projection, "__call__")
    counts = []
    for products in (1e9, 1e3):
        monkeypatch.setattr(tower_layers, "_PIECE_PRODUCTS", products)
        check_paused_pictures(network, lambda: [prompt_of((WIDE,))])
        counts.append([len(calls) for calls in runs])
    assert all(both > 2 * whole for whole, both in zip(*counts, strict=True))


def test_an_adapter_of_the_tower_with_its_own_norms_and_then_four_bits(tmp_path):
    exact = load("qwen3_vl")
    check_tower_adapter(family("qwen3_vl")[0], exact, tmp_path, modules_to_save=["norm1", "pos_embed"])
    check_rounded_pictures(exact, load("qwen3_vl", Weights.INT4))


def test_an_adapter_of_a_towers_own_kind_of_linear_layer_is_refused(monkeypatch, tmp_path):
    class Doubling(torch.nn.Linear):
        def forward(self, rows):
            return 2 * super().forward(rows)

    def build(own, config):
        original(own, config)
        own.linear_fc1.__class__ = Doubling

    original, chats = modeling_qwen3_vl.Qwen3VLVisionMLP.__init__, family("qwen3_vl")[1]
    monkeypatch.setattr(modeling_qwen3_vl.Qwen3VLVisionMLP, "__init__", build)
    model = tiny_seeing("qwen3_vl")[0]
    opened = chats.open(build_network(model.config.to_dict(), model.state_dict(), make_ops("native")))
    check_tower_adapter(model, opened, tmp_path / "others")
    save_adapter(model, tmp_path / "own", target_modules=["linear_fc1"])
    with pytest.raises(HandrailError, match="linear_fc1', which is no plain linear layer") as caught:
        read_adapter(tmp_path / "own", opened.network)
    assert caught.value.code is ErrorCode.UNSUPPORTED


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_a_placeholder_in_a_reply_takes_nothing_of_a_picture_in_the_same_step(name):
    class Forcing:
        def choose(self, logits, history):
            seen.append(logits.clone())
            return tokens[0]

    model, (network, chats, prompt_of) = family(name)[0], load(name)
    engine, seen, tokens = Engine(network, CAPACITY), [], [model.config.image_token_id] * 6
    engine.add(prompt_of(("hello",)), Forcing())
    engine.add(prompt_of((WIDE,)), Sampler())
    while len(seen) < len(tokens):
        engine.step()
    compare(torch.stack(seen), follow(model, chats.inputs(("hello",)), tokens), name)


def test_a_video_is_encoded_between_the_tokens_of_a_stream_and_a_fault_fails_it_alone(monkeypatch):
    network, _, prompt_of = load("qwen3_vl")
    engine, prompt = Engine(network, CAPACITY), prompt_of((CLIP,))
    ((expected, _),) = greedy_run(engine, [Prompt([5, 6])], 3)
    stream, video = engine.add(Prompt([5, 6]), Sampler()), engine.add(prompt, Sampler())
    assert (prompt.visuals[0].tiles_left, engine.step(), prompt.visuals[0].tiles_left) == (2, [stream], 1)
    monkeypatch.setattr(modeling_qwen3_vl.Qwen3VLVisionModel, "forward", lambda *_, **__: [][0])
    engine.step()
    with pytest.raises(SequenceError, match="vision tower cannot read") as caught:
        engine.step()
    assert caught.value.sequence is video
    engine.remove(video)
    engine.step()
    assert stream.tokens[2:] == expected


def test_a_tower_that_mixes_frames_gets_a_video_whole(monkeypatch):
    forward = modeling_qwen3_vl.Qwen3VLVisionMLP.forward
    monkeypatch.setattr(
        modeling_qwen3_vl.Qwen3VLVisionMLP, "forward", lambda own, rows: forward(own, rows) + rows.mean(0)
    )
    assert load("qwen3_vl").prompt((CLIP,)).visuals[0].tiles_left == 1


@pytest.mark.parametrize(
    ("find_blocks", "reason"),
    [
        (lambda types: types + types.roll(-1, 1) > 0, "later ones outside a picture"),
        (lambda types: types == 0, "also change how it reads text"),  # as PaliGemma marks its prefix
    ],
)
def test_text_that_attends_to_later_tokens_fails_the_proof(monkeypatch, find_blocks, reason):
    monkeypatch.setattr(
        modeling_gemma3,
        "get_block_sequence_ids_for_mask",
        lambda types, device=None: find_blocks(types).long() - 1,
    )
    with pytest.raises(HandrailError, match=reason) as caught:
        load("gemma3")
    assert caught.value.code is ErrorCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("name", "second"), [("qwen2_5_vl", ("see", CLIP, TALL)), ("gemma3", (TALL, "and", WIDE))]
)
def test_a_handlers_padded_batch_under_accelerate(monkeypatch, tmp_path, name, second):
    model, processor = tiny_seeing(name)
    bench, encoded = Bench(monkeypatch), spy(monkeypatch, ModuleTower, "encode")
    inputs = Chats(processor).inputs((WIDE, "what is this?"), ("hello",), second)
    model = save_adapter(model, tmp_path, target_modules=["v_proj", "down_proj"])
    bench.generate(model, **inputs)
    assert encoded
    encoded.clear()
    bench.generate(model, **inputs, do_sample=True, num_return_sequences=2)
    assert not encoded
    inputs["pixel_values"] *= -1
    bench.generate(model, **inputs)
    assert encoded
    bench.generate(model, **Chats(processor).inputs(("hello",)))
    types = next(value for key, value in inputs.items() if key.endswith("token_type_ids"))
    types[0, int(types[0].argmax())] = 0
    if name == "gemma3":  # Qwen's own code fails on this
        bench.generate(model, "transformers", **inputs)
