"""Pipelines on the engine with many calls open, against their libraries given one input at a time."""

import json
from contextlib import closing
from pathlib import Path
from threading import Event

import numpy
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import ClassifyRequest, EmbeddingRequest, HandlerRequest, RankRequest, Truncation
from handrail.core.specs import Weights
from handrail.worker.runtimes.pipeline import lengths, sentence_models
from handrail.worker.runtimes.pipeline.steps import StepLoop
from tests.support.acceleration import spy
from tests.support.pipelines import (
    IMAGE,
    SIZE,
    TEXT,
    VISION,
    answer,
    ask,
    begin,
    bert,
    close_to,
    direct,
    load,
    png,
    save,
    send,
    tokenizer,
)

TEXTS = ["a", "b c a 1", "c . 2 2 b a b", "1 2 " * 20]
LONG = "a b " * 20 + "c 1 " * 20  # the models read 62 of these tokens
ENDS = {"right": LONG[: 2 * 62], "left": LONG[-2 * 62 :]}
ALL_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def body(inputs, **parameters):
    return HandlerRequest(json.dumps({"inputs": inputs, "parameters": parameters}).encode())


def floats(data):
    return numpy.frombuffer(data, "<f4")


def near(expected):
    return pytest.approx(numpy.ravel(expected), abs=2e-5)


def together(runtime, requests):
    return [wait() for _, wait in [begin(runtime, request) for request in requests]]


def decoder(folder, model_class, words=None):
    config = hf.Qwen3Config(**TEXT, num_key_value_heads=1, head_dim=16, max_position_embeddings=64)
    words = words or tokenizer(padding_side="left", model_input_names=["input_ids", "attention_mask"])
    return str(save(folder, model_class, config, words))


def pooled_in_every_way(folder):
    first = modules.Transformer(str(bert(folder, hf.BertModel)))
    pooling = modules.Pooling(16, ALL_MODES, include_prompt=False)
    return [first, pooling, modules.Dense(16 * len(ALL_MODES), 12), modules.Normalize()]


def last_token(folder):
    return [modules.Transformer(decoder(folder, hf.Qwen3Model)), modules.Pooling(16, "lasttoken")]


def convolved(folder):
    first = modules.Transformer(str(bert(folder, hf.BertModel)))
    return [first, modules.CNN(16, 12, [1]), modules.Pooling(12)]


def from_all_layers(folder):
    first = modules.Transformer(str(bert(folder, hf.BertModel, output_hidden_states=True)))
    return [first, modules.WeightedLayerPooling(16, 1, 0), modules.Pooling(16)]


@pytest.mark.parametrize(
    ("build", "ops", "is_lean"),
    [
        (pooled_in_every_way, "native", True),
        (last_token, "native", True),
        (convolved, "native", False),
        (from_all_layers, "transformers, one request at a time", False),
    ],
)
def test_embeddings_are_the_librarys_whatever_else_is_in_the_step(tmp_path, build, ops, is_lean):
    model = st.SentenceTransformer(modules=build(tmp_path / "base"), prompts={"query": "c c "}, device="cpu")
    model.save(str(tmp_path / "model"), create_model_card=False)
    requests = [
        EmbeddingRequest(tuple(TEXTS)),
        EmbeddingRequest(tuple(TEXTS), prompt_name="query"),
        EmbeddingRequest((LONG, "a"), truncation=Truncation(from_left=True)),
        EmbeddingRequest((LONG,), truncation=Truncation(max_tokens=6)),
        EmbeddingRequest(("b c",), dimensions=5, normalize=True),
    ]
    expected = [
        [model.encode(text) for text in TEXTS],
        [model.encode(text, prompt_name="query") for text in TEXTS],
        [model.encode(ENDS["left"]), model.encode("a")],
        model.encode("a b a b"),
        model.encode("b c", truncate_dim=5, normalize_embeddings=True),
    ]
    with closing(load(tmp_path / "model")) as runtime:
        assert runtime.details["ops"].startswith(ops)
        assert runtime._loaded.never_waits is is_lean
        _, refused = begin(runtime, EmbeddingRequest(("a", LONG)))
        events = together(runtime, requests)
        assert [floats(event.vectors) for event in events] == list(map(near, expected))
        assert [(event.prompt_tokens, event.truncated) for event in events[2:4]] == [(67, 1), (6, 1)]
        with pytest.raises(HandrailError, match="82 tokens") as refusal:
            refused()
        assert refusal.value.code is ErrorCode.TOO_LONG
        with pytest.raises(HandrailError, match="leaves no text"):
            answer(runtime, EmbeddingRequest(("a",), truncation=Truncation(max_tokens=2)))
        cut = answer(runtime, body([LONG, "a", LONG]))
        assert (json.loads(cut.body)[0], cut.truncated) == (near(model.encode(LONG)), 2)


def test_a_causal_reranker_reads_its_chat_template(tmp_path):
    words = tokenizer(model_input_names=["input_ids", "attention_mask"])
    words.chat_template = "{% for message in messages %}{{ message.content }} . {% endfor %}2 1"
    folder = decoder(tmp_path / "base", hf.Qwen3ForCausalLM, words)
    parts = [modules.Transformer(folder, transformer_task="text-generation"), LogitScore(6, 7)]
    (model := st.CrossEncoder(modules=parts, device="cpu")).save(
        str(tmp_path / "model"), create_model_card=False
    )
    expected = [model.predict(("a b", text), activation_fn=torch.nn.Identity()) for text in [*TEXTS, LONG]]
    with closing(load(tmp_path / "model")) as runtime:
        assert runtime.details["ops"].startswith("native")
        request = RankRequest("a b", (*TEXTS, LONG), Truncation(), raw_scores=True)
        for scores in together(runtime, [request] * 2):
            assert (floats(scores.values), scores.truncated) == (near(expected), 1)


@pytest.mark.parametrize("task", ["text-ranking", "text-classification"])
def test_ranking_and_classifying_are_answered_alike(tmp_path, task):
    folder = bert(tmp_path, hf.BertForSequenceClassification, num_labels=1)
    pairs = [{"text": "a b", "text_pair": text} for text in [*TEXTS, "b c a", "a"]]
    expected = [one["score"] for one in direct(folder, "text-classification", [*pairs, "c 1"])]
    requests = [
        RankRequest("a b", tuple(TEXTS)),
        RankRequest("a b", (TEXTS[1], "a"), max_text_tokens=3),
        ClassifyRequest((("c 1",), ("a b", "a"))),
    ]
    with closing(load(folder, task)) as runtime:
        assert runtime._loaded.never_waits is (task == "text-ranking")
        events = together(runtime, requests)
    assert [floats(one.values) for one in events] == list(
        map(near, (expected[:4], expected[4:6], expected[:4:-1]))
    )
    assert [(one.prompt_tokens, one.truncated) for one in events] == [(72, 0), (14, 1), (10, 0)]


@pytest.mark.parametrize(
    ("task", "model_class", "parameters"),
    [
        ("text-classification", hf.BertForSequenceClassification, {}),
        ("token-classification", hf.BertForTokenClassification, {}),
        ("feature-extraction", hf.BertModel, {}),
        ("fill-mask", hf.BertForMaskedLM, {}),
        ("zero-shot-classification", hf.BertForSequenceClassification, {"candidate_labels": ["a", "b"]}),
    ],
)
def test_any_pipeline_shares_steps_and_keeps_each_calls_cut(
    tmp_path, monkeypatch, task, model_class, parameters
):
    sharers, has_backlog, compute, submit = [], Event(), StepLoop._compute, StepLoop.submit

    def submit_and_look(loop, *arguments):
        future = submit(loop, *arguments)
        if len(loop._jobs) > 1:
            has_backlog.set()
        return future

    def compute_after_backlog(loop, function, step):
        """Or else a step this small might always end before the next call comes."""
        assert has_backlog.wait(30)
        sharers.append(len(step))
        compute(loop, function, step)

    monkeypatch.setattr(StepLoop, "submit", submit_and_look)
    monkeypatch.setattr(StepLoop, "_compute", compute_after_backlog)
    long = LONG.replace("b c", "[MASK] c")
    sides = [body([long] * 4, truncate=True, truncation_direction=side, **parameters) for side in ENDS]
    with closing(load(bert(tmp_path, model_class), task)) as runtime:
        alone = [answer(runtime, request) for request in sides]
        assert alone[0].body != alone[1].body
        assert [one.truncated for one in alone] == [4, 4]
        _, refused = begin(runtime, body(["a [MASK]", long], truncate=False, **parameters))
        assert together(runtime, sides * 4) == alone * 4
        with pytest.raises(HandrailError, match="reads at most 64"):
            refused()
    assert max(sharers) > 1


@pytest.mark.parametrize("task", ["text-ranking", "text-classification"])
def test_a_huge_text_is_cut_or_refused_without_counting_all_of_it(tmp_path, monkeypatch, task):
    """The tokenizer would hold up all other calls for seconds."""
    folder, huge = bert(tmp_path, hf.BertForSequenceClassification, num_labels=1), LONG * 5000
    model, words = hf.AutoModelForSequenceClassification.from_pretrained(folder), tokenizer()
    accounts = [spy(monkeypatch, module, "account") for module in (lengths, sentence_models)]
    with closing(load(folder, task)) as runtime, torch.no_grad():
        for side in ENDS:
            words.truncation_side = side
            scores = answer(runtime, RankRequest(LONG, (huge,), Truncation(side == "left"), raw_scores=True))
            tokens = words(LONG, LONG * 2, truncation=True, return_tensors="pt")
            assert floats(scores.values) == near(model(**tokens).logits)
            assert (scores.prompt_tokens, scores.truncated) == (64, 1)
        with pytest.raises(HandrailError, match="too many tokens, and the model reads at most 64"):
            answer(runtime, RankRequest("a", (huge,), None))
    assert max(count for calls in accounts for (_, _, _, counts, *_), _ in calls for count in counts) < 2**15


def test_entities_keep_their_offsets_in_a_huge_text_that_is_cut_on_the_left(tmp_path):
    folder, text = bert(tmp_path, hf.BertForTokenClassification), LONG * 500
    entities = ask(folder, text, truncate=True, truncation_direction="left")
    assert [one["start"] for one in entities] == [*range(len(text) - 2 * 62, len(text), 2)]


def test_entities_in_windows_are_the_pipelines(tmp_path, monkeypatch):
    monkeypatch.setattr(lengths, "_SLICE_CHARACTERS", 100)
    folder, texts = bert(tmp_path, hf.BertForTokenClassification), [LONG * 2, "a b", "c " * 63]
    options = {"stride": 9, "aggregation_strategy": "simple"}
    with closing(load(folder)) as runtime:
        answer(runtime, body(LONG, truncate=True, truncation_direction="left"))
        expected = direct(folder, "token-classification", texts, **options)
        assert send(runtime, body(texts, **options)) == list(map(close_to, expected))
        for stride, cause in ((61, "need 2049 windows; the limit is 2048"), (62, "less than 62")):
            with pytest.raises(HandrailError, match=cause):
                answer(runtime, body("a " * (62 + 2048), stride=stride))


@pytest.mark.parametrize("asks", [True, False], ids=["questions", "entities"])
def test_other_calls_run_while_a_long_text_is_tokenised_for_its_windows(tmp_path, monkeypatch, asks):
    has_begun, released, encode = Event(), Event(), hf.BertTokenizer.__call__

    def hold(own, *texts, **options):
        if len(str(texts)) > 100:
            has_begun.set()
            assert released.wait(30)
        return encode(own, *texts, **options)

    def request(text):
        return body({"question": "a", "context": text}, doc_stride=9) if asks else body(text, stride=9)

    monkeypatch.setattr(lengths, "_SLICE_CHARACTERS", 100)
    monkeypatch.setattr(hf.BertTokenizer, "__call__", hold)
    kind = hf.BertForQuestionAnswering if asks else hf.BertForTokenClassification
    with closing(load(bert(tmp_path, kind))) as runtime:
        _, wait = begin(runtime, request(LONG))
        assert has_begun.wait(30)
        assert send(runtime, request("b c"))
        released.set()
        assert json.loads(wait().body)


def test_weights_are_honoured_or_refused(tmp_path):
    folder = bert(tmp_path / "bert", hf.BertModel)
    vectors = {}
    for weights in Weights:
        with closing(load(folder, "sentence-embeddings", weights=weights)) as runtime:
            assert runtime.details["weights"] in (weights.value, "exact" if weights is Weights.AUTO else "")
            vectors[weights] = floats(answer(runtime, EmbeddingRequest(("a b c",))).vectors)
    errors = {weights: numpy.abs(one - vectors[Weights.EXACT]).max() for weights, one in vectors.items()}
    assert errors[Weights.AUTO] < errors[Weights.INT8] < min(errors[Weights.INT4], errors[Weights.NF4]) < 1
    folder = save(tmp_path / "fnet", hf.FNetModel, hf.FNetConfig(**TEXT), tokenizer())
    with pytest.raises(HandrailError, match=r"runs on transformers, as .*--weights int8 does not apply"):
        load(folder, "feature-extraction", weights=Weights.INT8)


@pytest.mark.parametrize("side", ["right", "left"])
def test_both_halves_of_siglip_are_packed_and_keep_no_view_of_the_file(tmp_path, side):
    config = hf.SiglipConfig(text_config={**TEXT, "bos_token_id": 2, "eos_token_id": 3}, vision_config=VISION)
    words = tokenizer(padding_side=side, model_input_names=["input_ids", "attention_mask"])
    folder = save(tmp_path, hf.SiglipModel, config, hf.ViTImageProcessor(size=SIZE), words)
    requests = [body([png()] * 2, candidate_labels=labels) for labels in (["a", "b c"], ["c 1 2"])]
    with closing(load(folder)) as runtime:
        assert runtime.details["ops"].startswith("native")
        assert str(folder) not in Path("/proc/self/maps").read_text()
        assert together(runtime, requests * 3) == [answer(runtime, request) for request in requests] * 3
        with pytest.raises(HandrailError, match="reads at most 64"):
            answer(runtime, body(png(), candidate_labels=[LONG]))
        found = send(runtime, body(png(), candidate_labels=["a", "b c"]))
    expected = direct(folder, "zero-shot-image-classification", IMAGE, candidate_labels=["a", "b c"])
    assert found == close_to(expected)
