"""The engine against transformers and PEFT, on small models with random weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.engine import Prompt, SequenceError
from handrail.engine.models import build_network
from handrail.engine.sampling import Sampler
from handrail.engine.scheduler import Scheduler, SchedulerCapacity
from handrail.engine.visual import Visual
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.checkpoints import (
    greedy_run,
    save_adapter,
    tiny_decoder,
    tiny_llama,
    tiny_llava,
    tiny_llava_next,
    tiny_smolvlm,
)
from tests.support.engines import (
    CRAMPED,
    NEW_TOKENS,
    Picture,
    assert_same_results,
    expected_result,
    load_engine,
    make_engine,
    make_ops,
    make_prompt,
    words,
)

pytestmark = pytest.mark.usefixtures("_seeded")


@pytest.fixture
def _seeded():
    torch.manual_seed(0)


def texts():
    return [[words(count)] for count in (30, 1, 20, 70, 64)]


def smolvlm_pictures():
    return [[words(29), Picture(1), words(12)], [Picture(2), words(9), Picture(1)], [words(30)], [Picture(9)]]


def llava_pictures():
    return [[words(20), Picture(1), words(3)], [Picture(1), Picture(1), words(9), Picture(1)], [words(30)]]


def llava_next_pictures():
    """A 2x2 grid padded above and below, one padded at the sides, a row and a column."""
    sizes = {(41, 70): 5, (90, 50): 5, (20, 95): 4, (50, 11): 3}
    return [[words(9), Picture(count, size), words(2)] for size, count in sizes.items()]


def scaled(model_type, rope_type, **options):
    rope = {"rope_type": rope_type, "rope_theta": 300.0, "factor": 4.0, **options}
    return partial(tiny_decoder, model_type, rope_parameters=rope), texts


HALF_WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
SIGLIP = {
    "vision": {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 7},
    "text": {"model_type": "qwen2"},
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "full",
}
ARCHITECTURES = {
    "llama": (tiny_llama, texts),
    "mistral": (partial(tiny_decoder, "mistral", sliding_window=21), texts),
    "qwen2": (partial(tiny_decoder, "qwen2", **HALF_WINDOWED), texts),
    "qwen3": (partial(tiny_decoder, "qwen3", tie_word_embeddings=True), texts),
    "smolvlm": (tiny_smolvlm, smolvlm_pictures),
    "idefics3": (partial(tiny_smolvlm, model_type="idefics3"), smolvlm_pictures),
    "llava": (tiny_llava, llava_pictures),
    "llava_next": (tiny_llava_next, llava_next_pictures),
}
OPTIONS = {
    "biases": (partial(tiny_llama, attention_bias=True, mlp_bias=True), texts),
    "qwen3 with biases and a window": (
        partial(tiny_decoder, "qwen3", attention_bias=True, **HALF_WINDOWED),
        texts,
    ),
    "linear rope": scaled("llama", "linear"),
    "llama3 rope": scaled(
        "llama", "llama3", original_max_position_embeddings=128, low_freq_factor=1.0, high_freq_factor=4.0
    ),
    "yarn rope": scaled("qwen3", "yarn", original_max_position_embeddings=128),
    "yarn rope with its own gain": scaled(
        "llama", "yarn", original_max_position_embeddings=128, mscale=3.0, mscale_all_dim=0.5, truncate=False
    ),
    "tuned yarn": scaled(
        "qwen2", "yarn", original_max_position_embeddings=128, beta_fast=4, attention_factor=1.3
    ),
    "llava with siglip": (partial(tiny_llava, **SIGLIP), llava_pictures),
    "llava with the class token": (
        partial(tiny_llava, vision_feature_select_strategy="full"),
        llava_pictures,
    ),
}


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize("kind", ["native", "torch"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_alone_batched_cached_and_preempted_with_and_without_adapters(name, kind, tmp_path, monkeypatch):
    model, layouts = (make() for make in ARCHITECTURES[name])
    oracles = {
        None: model,
        tmp_path / "a": save_adapter(model, tmp_path / "a", seed=1),
        tmp_path / "b": save_adapter(model, tmp_path / "b", seed=2, target_modules="all-linear"),
    }
    cases = [(parts, folder) for parts in layouts for folder in oracles]

    def start(capacity=None):
        engine = make_engine(model, make_ops(kind), capacity)
        adapters = {folder: folder and read_adapter(folder, engine.network) for folder in oracles}
        prompts = [make_prompt(engine, parts, adapters[folder]) for parts, folder in cases]
        for prompt in prompts:
            for visual in prompt.visuals:
                visual.digest += prompt.adapter.digest if prompt.adapter else b""
        return engine, prompts

    engine, prompts = start()
    expected = [
        expected_result(oracles[folder], parts, one)
        for (parts, folder), one in zip(cases, prompts, strict=True)
    ]
    assert len({tuple(tokens) for tokens, _ in expected[:3]}) == 3, "the adapters change nothing"
    assert_same_results([greedy_run(engine, [prompt], NEW_TOKENS)[0] for prompt in prompts], expected)
    assert_same_results(greedy_run(*start(), NEW_TOKENS), expected)

    spans = count_calls(monkeypatch, Scheduler, "_advance")
    assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), expected)
    assert sum(sequence.skipped for sequence in {call[1] for call in spans}) >= 32 * 6, "nothing was cached"

    spans.clear()
    assert_same_results(greedy_run(*start(CRAMPED), NEW_TOKENS), expected)
    needed = sum(len(prompt.tokens) + NEW_TOKENS - 1 for prompt in prompts)
    assert sum(length for _, _, length in spans) > needed, "nothing was computed twice"


@pytest.mark.parametrize("kind", ["native", "torch"])
@pytest.mark.parametrize("name", OPTIONS)
def test_config_options(name, kind):
    model, layouts = (make() for make in OPTIONS[name])
    engine = make_engine(model, make_ops(kind))
    prompts = [make_prompt(engine, parts) for parts in layouts]
    expected = [expected_result(model, *pair) for pair in zip(layouts, prompts, strict=True)]
    assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_checkpoint_saved_in_shards(name, tmp_path):
    model, (parts, *_) = (make() for make in ARCHITECTURES[name])
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    engine = load_engine(tmp_path)
    prompt = make_prompt(engine, parts)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])


@pytest.mark.parametrize("weights", [Weights.EXACT, Weights.INT8, Weights.INT4, Weights.NF4])
def test_native_logits_do_not_depend_on_the_batch_by_a_single_bit(weights, tmp_path):
    model, layouts, ops = tiny_smolvlm(), smolvlm_pictures(), make_ops("native", weights)
    save_adapter(model, tmp_path)

    def run(chosen, capacity=None):
        engine = make_engine(model, ops, capacity)
        adapters = [None, read_adapter(tmp_path, engine.network)]
        prompts = [make_prompt(engine, layouts[index], adapters[index % 2]) for index in chosen]
        return [logits for _, logits in greedy_run(engine, prompts, NEW_TOKENS)]

    for index, crowded in enumerate(run(range(len(layouts)), CRAMPED)):
        assert torch.equal(crowded, run([index])[0])


def test_a_prompt_is_scored_once_though_it_is_cached_and_preempted():
    model, tokens, rows = tiny_llama(), words(90), []
    engine = make_engine(model, make_ops("native"), replace(CRAMPED, step_tokens=3))
    greedy_run(engine, [Prompt(tokens)], 1)
    older, scored = (
        engine.add(Prompt(words(20)), Sampler()),
        engine.add(Prompt(tokens), Sampler(), rows.append),
    )
    while len(older.tokens) < 40:
        engine.step()
    assert rows
    assert scored.computed == 0
    engine.remove(older)
    while not engine.step():
        pass
    expected = model(torch.tensor([tokens])).logits[0, :-1].detach()
    torch.testing.assert_close(torch.cat(rows), expected, atol=2e-4, rtol=0)


def test_blocks_are_not_shared_between_salts_or_pictures():
    engine, text, pictures = (
        make_engine(tiny_smolvlm(), make_ops("native")),
        words(40),
        [Picture(1), Picture(1)],
    )

    def skipped(picture, salt=b""):
        sequence = engine.add(replace(make_prompt(engine, [text, picture, text]), salt=salt), Sampler())
        while not engine.step():
            pass
        engine.remove(sequence)
        return sequence.skipped

    first, second = pictures
    assert [skipped(first), skipped(first), skipped(second), skipped(first, b"other")] == [0, 64, 32, 0]


def test_a_step_that_fails_leaves_no_unfilled_block_in_the_cache(monkeypatch):
    model, parts = tiny_llama(), [words(70)]
    engine = make_engine(model, make_ops("native"))
    prompt = make_prompt(engine, parts)
    sequence = engine.add(prompt, Sampler())
    with monkeypatch.context() as patches:
        patches.setattr(engine.network.decoder, "embed", None)
        with pytest.raises(SequenceError):
            engine.step()
    engine.remove(sequence)
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])


@pytest.mark.parametrize(("failing", "tiles_left"), [("engine.models.vision", 5), ("engine.visual", 1)])
def test_a_picture_survives_running_out_of_memory_between_batches(failing, tiles_left, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    model, picture = tiny_llava_next(), Picture(5, (41, 70))
    engine = make_engine(model, make_ops("torch"), SchedulerCapacity(block_count=8, step_tokens=40))
    batches = count_calls(monkeypatch, type(engine.network.encoder), "__call__")
    prompt = make_prompt(engine, parts := [words(3), picture, words(2), picture])
    prompt = replace(prompt, visuals=prompt.visuals[:1] * 2)
    sequence = engine.add(prompt, Sampler())
    with monkeypatch.context() as patches:
        patches.setattr(f"handrail.{failing}.upload", run_out)
        with pytest.raises(SequenceError):
            [engine.step() for _ in range(3)]
    engine.remove(sequence)
    assert prompt.visuals[0].tiles_left == tiles_left
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])
    assert sorted(len(call[1]) for call in batches) == ([1, 2, 2, 2] if tiles_left == 5 else [1, 1, 2, 2])


def one_tile(width=32):
    return (Visual(b"", [torch.zeros(3, 32, width)], torch.arange(4)),)


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (Prompt([]), "empty"),
        (Prompt([5] * 512), "512 tokens"),
        (Prompt([5, 99]), "vocabulary"),
        (Prompt([98] * 4), "placeholders"),
        (Prompt([98] * 5, one_tile()), "placeholders"),
        (Prompt([98] * 4, one_tile(16)), "32 pixels"),
    ],
)
def test_a_prompt_that_would_fail_a_step_is_refused(prompt, complaint):
    with pytest.raises(HandrailError, match=complaint):
        make_engine(tiny_smolvlm(), make_ops("torch")).add(prompt, Sampler())


@pytest.mark.parametrize(
    ("change", "complaint", "code"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq", ErrorCode.UNSUPPORTED),
        ({"sliding_window": 8}, "sliding_window", ErrorCode.UNSUPPORTED),
        ({"attention_chunk_size": 8}, "attention_chunk_size", ErrorCode.UNSUPPORTED),
        ({"model_type": "t5"}, "t5", ErrorCode.UNSUPPORTED),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification", ErrorCode.UNSUPPORTED),
        ({"num_hidden_layers": 3}, "no weight 'model.layers.2", ErrorCode.INVALID),
        ({"intermediate_size": 81}, r"gate_proj.weight' has the shape \[80, 48\]", ErrorCode.INVALID),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(change, complaint, code):
    model = tiny_llama()
    with pytest.raises(HandrailError, match=complaint) as refusal:
        build_network(model.config.to_dict() | change, model.state_dict(), make_ops("torch"))
    assert refusal.value.code is code
