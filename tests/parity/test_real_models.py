"""The engine against transformers, on published checkpoints."""

import io
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from PIL import Image

from handrail.core.requests import Media, Modality
from handrail.core.specs import Weights
from handrail.engine.ops import choose_ops
from handrail.media.decoders import Decoders
from handrail.targets.hub.download import download_repository
from tests.support.checkpoints import (
    greedy_reference,
    greedy_run,
    process_chat,
    process_video_chat,
    smolvlm2_folder,
)
from tests.support.clips import make_clip, make_picture
from tests.support.engines import (
    assert_same_prompt,
    engine_logits,
    load_engine,
    mean_divergence,
    prompt_maker,
)

QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about autumn.",
    "How do I reverse a list in Python?",
    "Give me three tips for a job interview.",
    "What happened in 1969?",
    "Translate 'good morning' into French, and explain it.",
    "Tell me a story about a lighthouse.",
    "What is 17 times 23? Show your work.",
]


@pytest.fixture(scope="module")
def smollm2(smollm2_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def smolvlm2():
    return transformers.AutoModelForImageTextToText.from_pretrained(smolvlm2_folder(), dtype=torch.float32)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(smolvlm2_folder())


@pytest.fixture(scope="module")
def exact_engine():
    return load_engine(smolvlm2_folder(), Weights.EXACT)


@pytest.fixture(scope="module")
def build_prompt(exact_engine):
    decoders = Decoders()
    yield prompt_maker(smolvlm2_folder(), exact_engine, decoders)
    decoders.close()


def test_smollm2_chats_as_in_transformers(smollm2, smollm2_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    inputs = process_chat(tokenizer, "Why is the sky blue?")
    engine = load_engine(smollm2_folder, Weights.EXACT)
    prompt = prompt_maker(smollm2_folder, engine, Decoders())("Why is the sky blue?")
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    [(tokens, logits)] = greedy_run(engine, [prompt], 32)
    expected_tokens, expected_logits = greedy_reference(smollm2, inputs, 32)
    assert tokens == expected_tokens
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)


@torch.inference_mode()
def test_the_default_is_nearer_to_float32_than_bfloat16_is_and_int8_is_close(smollm2, smollm2_folder):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2_folder).encode(topics["execmodel"])[:512]
    halved = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.bfloat16)
    exact, bfloat16 = (model(torch.tensor([tokens])).logits[0] for model in (smollm2, halved))
    theirs = mean_divergence(exact, bfloat16)
    default, int8 = (
        mean_divergence(exact, engine_logits(smollm2_folder, choose_ops(weights, "cpu"), tokens))
        for weights in (Weights.AUTO, Weights.INT8)
    )
    print(f"mean KL: auto {default:.2g}, int8 {int8:.2g}, transformers in bfloat16 {theirs:.2g}")
    assert default <= theirs / 10
    assert default < int8 <= 0.01


def test_the_default_gives_the_greedy_answers_of_transformers(smollm2, smollm2_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    expected = smollm2.generate(**inputs, max_new_tokens=48, do_sample=False, eos_token_id=-1)[:, -48:]
    engine = load_engine(smollm2_folder, Weights.AUTO)
    prompts = list(map(prompt_maker(smollm2_folder, engine, Decoders()), QUESTIONS))
    assert [tokens for tokens, _ in greedy_run(engine, prompts, 48)] == expected.tolist()


def test_smolvlm2_answers_about_a_video_as_in_transformers(smolvlm2, processor, exact_engine, build_prompt):
    clip = make_clip(20, fps=10, size=(320, 180))
    inputs = process_video_chat(processor, "Describe it.", clip)
    prompt = build_prompt("Describe it.", Media(Modality.VIDEO, clip))
    assert_same_prompt(prompt, inputs)
    [(tokens, logits)] = greedy_run(exact_engine, [prompt], 16)
    expected_tokens, expected_logits = greedy_reference(smolvlm2, inputs, 16)
    assert tokens == expected_tokens
    torch.testing.assert_close(logits, expected_logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("frames", "fps"), [(1, 25), (9, 1), (9, 25), (150, 2)])
def test_videos_are_sampled_and_worded_as_in_transformers(processor, build_prompt, frames, fps):
    clip = make_clip(frames, fps=fps, size=(48, 64))
    prompt = build_prompt("What?", Media(Modality.VIDEO, clip))
    assert_same_prompt(prompt, process_video_chat(processor, "What?", clip))


@pytest.mark.parametrize("sizes", [[(1, 1)], [(3, 200)], [(640, 200), (90, 120)]])
def test_images_are_tiled_and_worded_as_in_transformers(processor, build_prompt, sizes):
    files = [make_picture(size) for size in sizes]
    images = [{"type": "image", "image": Image.open(io.BytesIO(file))} for file in files]
    inputs = process_chat(processor, [*images, {"type": "text", "text": "What?"}])
    assert_same_prompt(build_prompt(*(Media(Modality.IMAGE, file) for file in files), "What?"), inputs)


@torch.inference_mode()
def test_int8_keeps_the_direction_of_picture_embeddings(exact_engine, build_prompt):
    tile = build_prompt(Media(Modality.IMAGE, make_picture((512, 512)))).visuals[0].tiles[-1]
    actual = load_engine(smolvlm2_folder(), Weights.INT8).network.encoder([tile])
    cosine = torch.cosine_similarity(actual, exact_engine.network.encoder([tile])).mean()
    print(f"mean cosine {cosine:.5f}")
    assert 0.998 <= cosine < 1


def test_an_idefics3_checkpoint_answers_about_a_picture_as_in_transformers():
    folder = download_repository("HuggingFaceTB/SmolVLM-256M-Instruct")
    file, engine, decoders = make_picture((300, 200)), load_engine(folder), Decoders()
    content = [{"type": "image", "image": Image.open(io.BytesIO(file))}, {"type": "text", "text": "What?"}]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = process_chat(processor, content, processor_kwargs={"do_image_splitting": False})
    prompt = prompt_maker(folder, engine, decoders)(Media(Modality.IMAGE, file, one_tile=True), "What?")
    decoders.close()
    assert_same_prompt(prompt, inputs)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    [(tokens, logits)], expected = greedy_run(engine, [prompt], 8), greedy_reference(model, inputs, 8)
    assert tokens == expected[0]
    torch.testing.assert_close(logits, expected[1], atol=2e-3, rtol=0)
