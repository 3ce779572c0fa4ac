"""A tile that is half encoded: who goes on with it, and when it is freed."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from handrail.engine.visual import encode_tiles
from tests.support.checkpoints import tiny_llava_next, tiny_smolvlm
from tests.support.engines import Picture, make_engine, make_ops, make_prompt
from tests.sweep.pictures import check_paused_pictures


def open_engine(model, kind="native"):
    engine = make_engine(model, make_ops(kind))
    engine.network.encoder.may_pause = True
    return engine


def advance(engine, prompt, *, stops=True):
    with torch.inference_mode():
        encode_tiles(prompt.visuals, engine.network.encoder, None, 256, lambda: stops)


@pytest.mark.parametrize("kind", ["native", "torch"])
@pytest.mark.parametrize("model", [tiny_smolvlm, tiny_llava_next])
def test_fused_towers_pause_and_give_the_same_bits(model, kind):
    engine, pictures = open_engine(model(), kind), [Picture(5, (41, 70)), Picture(1)]
    check_paused_pictures(engine.network, lambda: [make_prompt(engine, [one]) for one in pictures])


def test_prompts_that_share_visuals_go_on_with_each_others_batches():
    engine, pictures = open_engine(tiny_smolvlm()), [Picture(2), Picture(3), Picture(1)]
    expected, prompt = make_prompt(engine, pictures), make_prompt(engine, pictures)
    advance(engine, expected, stops=False)
    first, second, third = prompt.visuals
    advance(engine, prompt)  # a batch of all three
    advance(engine, replace(prompt, visuals=(second,)))
    advance(engine, replace(prompt, visuals=(first, third)), stops=False)
    assert [one.tiles_left for one in prompt.visuals] == [0, 3, 1]
    advance(engine, replace(prompt, visuals=(third, second)), stops=False)
    for one, other in zip(expected.visuals, prompt.visuals, strict=True):
        assert other.paused is None
        assert torch.equal(one.embeddings, other.embeddings)


def test_a_paused_batch_is_freed_with_its_prompt_and_leaves_torchs_modes_alone():
    engine = open_engine(tiny_smolvlm())
    prompt = make_prompt(engine, [Picture(2)])
    advance(engine, prompt)
    assert prompt.visuals[0].paused is not None
    tile = weakref.ref(prompt.visuals[0].tiles[0])
    gc.disable()
    try:
        del prompt
        assert tile() is None
    finally:
        gc.enable()
    assert torch.is_grad_enabled()


def test_a_batch_that_fails_after_a_pause_is_begun_again(monkeypatch):
    def run_out(*_):
        raise MemoryError

    engine, picture = open_engine(tiny_smolvlm()), Picture(2)
    expected, prompt = make_prompt(engine, [picture]), make_prompt(engine, [picture])
    advance(engine, expected, stops=False)
    advance(engine, prompt)
    with monkeypatch.context() as patches:
        patches.setattr(engine.network.ops, "run_tasks", run_out)
        with pytest.raises(MemoryError):
            advance(engine, prompt)
    advance(engine, prompt, stops=False)
    assert torch.equal(prompt.visuals[0].embeddings, expected.visuals[0].embeddings)
