"""Under --accelerate, encoders and encoder-decoders answer as on transformers, on the engine or off it."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import peft
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from handrail.engine.encoders.stack import LayerStack
from handrail.patches.accelerate import break_even, encoders
from handrail.patches.accelerate.fallback import FallbackError
from handrail.targets.hub.download import download_repository
from tests.support.acceleration import Bench, Recorder, spy
from tests.support.pipelines import TEXT, TONE, VISION, bert, tokenizer

TEXTS = ["a b c . a b", "c", "b 1 2"]
BATCH = dict(tokenizer()(TEXTS, padding=True, return_tensors="pt"))
TOKENS, PADDED = int(BATCH["attention_mask"].sum()), BATCH["input_ids"].numel()


@pytest.fixture
def bench(monkeypatch):
    """No clock decides here: calls of 8 values or more go to the engine, and every call gets a new look."""
    monkeypatch.setattr(encoders, "find_break_even", lambda *_: 8)
    monkeypatch.setattr(encoders, "_PAUSE_FACTOR", 0)
    bench = Bench(monkeypatch)
    bench.watch(
        hf.BertModel,
        hf.CLIPModel,
        hf.Dinov2Model,
        hf.Qwen3Model,
        st.SentenceTransformer,
        WhisperGenerationMixin,
    )
    with torch.no_grad():
        yield bench


def encoder(kind=hf.BertModel):
    torch.manual_seed(0)
    return kind(hf.BertConfig(**TEXT)).eval()


def agree(bench, call, *places):
    bench.places.clear()
    torch.manual_seed(1)
    found = call()
    with bench.unpatched():
        torch.manual_seed(1)
        expected = call()
    assert bench.places == list(places or ["engine"])
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_padding_is_skipped_only_where_nothing_can_read_it(bench, tmp_path, monkeypatch):
    steps = spy(monkeypatch, LayerStack, "compute")

    def rows(call):
        agree(bench, call)
        return sum(one.length for one in steps[-1][0][1])

    bare, classifier = encoder(), encoder(hf.BertForSequenceClassification)
    embedder = st.SentenceTransformer(str(bert(tmp_path, hf.BertModel)), device="cpu")
    assert rows(lambda: bare(**BATCH)) == PADDED
    assert rows(lambda: bare(BATCH["input_ids"], BATCH["attention_mask"], return_dict=False)) == PADDED
    assert rows(lambda: classifier(**BATCH)) == TOKENS
    assert rows(lambda: embedder.encode(TEXTS)) == TOKENS
    assert (
        rows(lambda: [one["token_embeddings"] for one in embedder.encode(TEXTS, output_value=None)]) == PADDED
    )
    embedder[1].register_forward_hook(
        lambda _, __, features: {"sentence_embedding": features["token_embeddings"].mean(1)}
    )
    assert rows(lambda: embedder.encode(TEXTS)) == PADDED


def test_pipelines_rankers_and_towers_reach_the_engine(bench, tmp_path):
    folder = str(bert(tmp_path, hf.BertForSequenceClassification, num_labels=1))
    pipeline, ranker = hf.pipeline("text-classification", folder, device="cpu"), st.CrossEncoder(folder)
    agree(bench, lambda: pipeline(TEXTS[0])[0]["score"])
    agree(bench, lambda: ranker.predict([("a", text) for text in TEXTS]))
    clip = hf.CLIPModel(hf.CLIPConfig(text_config={**TEXT, "eos_token_id": 3}, vision_config=VISION)).eval()
    inputs = {"input_ids": BATCH["input_ids"], "pixel_values": torch.randn(2, 3, 16, 16)}
    agree(bench, lambda: clip(**inputs).logits_per_image, "engine", "engine")
    dino = hf.Dinov2Model(hf.Dinov2Config(**VISION)).eval()  # its layers are a model of their own
    agree(bench, lambda: dino(inputs["pixel_values"]))


def test_a_decoder_is_taken_unless_its_cache_is_wanted(bench):
    config = hf.Qwen3Config(**TEXT, num_key_value_heads=1, head_dim=16)
    model, ids = hf.Qwen3Model(config).eval(), BATCH["input_ids"]
    agree(bench, lambda: model(ids, use_cache=False))
    agree(bench, lambda: model(ids).past_key_values.layers[0].keys, "transformers")


def output(model):
    return model.encoder.layer[0].output


def adapt(model):
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()


CAUSES = {
    "has a forward hook": lambda model: output(model).register_forward_hook(lambda _, __, rows: -rows),
    "training mode": lambda model: model.train(),
    "gradients are on": lambda model: torch.set_grad_enabled(True),
    "'output_hidden_states'": lambda model: setattr(model.config, "output_hidden_states", True),
    "only in float32": lambda model: model.double(),
    "merge this one": adapt,
}


@pytest.mark.parametrize("reason", CAUSES)
def test_what_the_engine_cannot_follow_goes_to_transformers_with_the_reason(bench, caplog, reason):
    model = encoder()
    agree(bench, lambda: model(**BATCH))
    CAUSES[reason](model)
    agree(bench, lambda: model(**BATCH), "transformers")
    assert reason in caplog.text


def test_odd_calls_stay_on_transformers_and_copies_are_models_of_their_own(bench, caplog):
    model = encoder()
    agree(bench, lambda: model(BATCH["input_ids"][:1, :7]), "transformers")
    with pytest.raises(IndexError):
        model(BATCH["input_ids"] + 100)
    assert all(reason in caplog.text for reason in ("as small as", "IndexError"))
    twin = pickle.loads(pickle.dumps(model))
    output(twin).dense.weight.data.neg_()
    agree(bench, lambda: [one(**BATCH) for one in (model, twin)], "engine", "engine")
    kept = weakref.ref(output(twin).dense.weight), weakref.ref(twin)
    twin = None
    gc.collect()
    assert [one() for one in kept] == [None, None]


def test_edits_are_followed_until_packing_again_no_longer_pays(bench):
    model = encoder()
    agree(bench, lambda: model(**BATCH))
    model.get_input_embeddings().weight.data.neg_()  # the checksum leaves it out
    agree(bench, lambda: model(**BATCH))
    for place in ("engine", "engine", "transformers"):
        output(model).dense.weight.data[3] += 1
        agree(bench, lambda: model(**BATCH), "transformers")
        agree(bench, lambda: model(**BATCH), place)


def test_the_engine_gets_only_the_sizes_at_which_it_was_faster(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(break_even, "time", clock)

    def costing(fixed, each):
        return lambda sample: setattr(clock, "now", clock.now + fixed + each * sample["input_ids"].numel())

    samples = list(break_even.sample_inputs(encoder()))
    assert break_even.find_break_even(samples, costing(0, 2e-4), costing(4e-3, 1e-4)) == 64
    with pytest.raises(FallbackError, match="no faster"):
        break_even.find_break_even(samples, costing(0, 1e-4), costing(4e-3, 1e-4))


def test_whisper_transcribes_on_the_engine(bench):
    listen = hf.pipeline("automatic-speech-recognition", str(download_repository("openai/whisper-tiny")))
    options = {"return_timestamps": True, "generate_kwargs": {"max_new_tokens": 6, "num_beams": 1}}
    bench.agree(lambda: listen(TONE / 32768, **options))
    assert bench.places == ["engine"]


def test_an_encoder_decoder_searches_and_samples_as_on_transformers(bench):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)
    ).eval()
    texts = {name: BATCH[name] for name in ("input_ids", "attention_mask")}
    bench.generate(model, **texts, num_beams=3)
    bench.generate(model, do_sample=True, temperature=3.0)
    bench.generate(model, "transformers", streamer=Recorder())
    bench.generate(model, "transformers", max_new_tokens=1)
    flipped = texts | {"attention_mask": texts["attention_mask"].flip(1)}
    bench.generate(model, "transformers", **flipped, do_sample=True)
    whole = {**texts, "max_new_tokens": 3, "return_dict_in_generate": True}
    bench.agree(lambda: model.generate(**whole).sequences, "transformers")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data.mul_(-9)
    bench.generate(model, **texts)
    adapt(model)
    bench.generate(model, "transformers", **texts)
