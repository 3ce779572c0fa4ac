"""Which way a checkpoint is served: fused layers, transformers' modules, or its generate()."""

import weakref
from contextlib import closing

import pytest
from transformers.models.gpt2 import modeling_gpt2

from handrail.core.errors import HandrailError
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.worker.runtimes.generate import runtime as generator
from handrail.worker.runtimes.generate.fallback import runtime as fallback
from tests.support import checkpoints
from tests.support.fallbacks import ask, edit_json, reference, save_tiny, tokenizer

EXACT = EngineOptions(Weights.EXACT, "cpu")
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 2.0}


def load(folder, options=EXACT, **spec):
    return closing(generator.load_generator(EngineSpec(str(folder), options, **spec)))


def save(folder, model_type, **options):
    ids = {"vocab_size": len(tokenizer()), "eos_token_id": 1, "tie_word_embeddings": False}
    model = checkpoints.tiny_decoder(model_type, **ids, **options)
    for part in (model, tokenizer()):
        part.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("model_type", "options", "line", "words"),
    [
        ("llama", {}, "layers", "fused layers"),
        (
            "granite",
            {},
            "layers",
            "transformers' modules (lowered), as there are no fused layers for granite",
        ),
        ("llama", {"hidden_act": "relu"}, "layers", "fused layers do not implement this model's hidden_act"),
        ("llama", {"rope_parameters": DYNAMIC}, "layers", "rope_type ('dynamic')"),
        ("llama", {"sliding_window": 8}, "ops", "transformers, as the engine does not implement"),
    ],
)
def test_each_path_gives_transformers_text_and_says_why(tmp_path, model_type, options, line, words):
    model = save(tmp_path, model_type, **options)
    with load(tmp_path) as runtime:
        assert words in runtime.details[line]
        assert ask(runtime).text == reference(model)


def test_a_configs_beams_move_a_model_off_the_engine_and_its_stop_strings_do_not(tmp_path):
    greedy = reference(model := save(tmp_path, "granite"))
    edit_json(tmp_path / "generation_config.json", stop_strings=greedy[5:7])
    with load(tmp_path) as runtime:
        assert "layers" in runtime.details
        assert ask(runtime).text == greedy.partition(greedy[5:7])[0]
    edit_json(tmp_path / "generation_config.json", stop_strings=None, num_beams=3)
    with load(tmp_path) as runtime:
        assert runtime.details["ops"].endswith("num_beams (3)")
        assert ask(runtime).text == reference(model, num_beams=3) != greedy


def test_a_model_that_fails_the_proof_falls_back_and_leaves_nothing_behind(tmp_path, monkeypatch):
    mlp, held = modeling_gpt2.GPT2MLP.forward, []
    monkeypatch.setattr(modeling_gpt2.GPT2MLP, "forward", lambda self, x: mlp(self, x) + x.roll(1, 1) * 1e-9)
    choose_ops, load_fallback = generator.choose_ops, fallback.load_fallback

    def watch_ops(*args, **kwargs):
        held.append(weakref.ref(ops := choose_ops(*args, **kwargs)))
        return ops

    def check_freed(*args):
        assert [ops() for ops in held] == [None]
        return load_fallback(*args)

    monkeypatch.setattr(generator, "choose_ops", watch_ops)
    monkeypatch.setattr(fallback, "load_fallback", check_freed)
    model = save_tiny(tmp_path)
    with load(tmp_path) as runtime:
        assert runtime.details["ops"].endswith("cannot be batched: a layer mixes tokens outside attention")
        assert ask(runtime).text == reference(model)


def test_an_adapter_that_the_engine_cannot_apply_moves_the_model(tmp_path):
    model = save_tiny(tmp_path)
    options = {"target_modules": ["c_fc"], "fan_in_fan_out": True, "modules_to_save": ["wpe"]}
    adapted = checkpoints.save_adapter(model, tmp_path / "tuned", **options)
    adapted.transformer.wpe.modules_to_save["default"].weight.data.neg_()
    adapted.save_pretrained(tmp_path / "tuned")
    with load(tmp_path, adapters={"tuned": str(tmp_path / "tuned")}) as runtime:
        assert runtime.details["ops"].startswith("transformers, as the adapter 'tuned' cannot be used")
        assert ask(runtime, adapter="tuned").text == reference(adapted)


def test_a_config_with_no_context_has_the_tokenizers_on_both_paths(tmp_path, monkeypatch):
    save(tmp_path, "granite")
    monkeypatch.setattr("handrail.engine.models.context._NAMES", ())
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=77)
    with load(tmp_path) as engine, closing(fallback.load_fallback(EngineSpec(str(tmp_path)), "")) as other:
        assert "layers" in engine.details
        assert engine.details["context"] == other.details["context"] == "77 tokens"


def test_a_model_on_transformers_modules_drafts_and_is_drafted_for(tmp_path):
    model = save(tmp_path, "granite")
    with load(tmp_path, EngineOptions(Weights.EXACT, "cpu", draft=str(tmp_path))) as runtime:
        assert runtime.details["draft"] == "lookup and a model"
        assert ask(runtime).text == reference(model)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"n_layer": 3}, "has no weight 'transformer.h.2"),
        ({"model_type": "bert", "architectures": None}, "not generate text"),
        ({"model_type": "unheard_of"}, "does not know the model type"),
    ],
)
def test_what_neither_path_serves_is_refused_with_the_cause(tmp_path, config, cause):
    save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(HandrailError, match=cause):
        load(tmp_path)
