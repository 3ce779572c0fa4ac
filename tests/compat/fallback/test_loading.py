"""Adapters, weights and remote code on transformers, and the checkpoints that are refused."""

from contextlib import closing

import pytest
import transformers

from handrail.core import events
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import (
    LoadAdapter,
    UnloadAdapter,
)
from handrail.core.specs import EngineOptions, EngineSpec, Weights
from handrail.worker.runtimes.generate.runtime import load_generator
from tests.support import checkpoints
from tests.support.fallbacks import ask, edit_json, reference, save_tiny, send, tokenizer


def test_each_adapter_gives_pefts_text_and_leaves_the_base_alone(tmp_path, load):
    model = save_tiny(tmp_path)
    options = {
        "a.1": {"target_modules": ["c_attn"], "lora_alpha": 30},
        "b": {"target_modules": ["c_fc"], "lora_alpha": 30, "use_dora": True, "modules_to_save": ["ln_f"]},
    }
    expected = {None: reference(model)}
    for name, own in options.items():
        adapted = checkpoints.save_adapter(model, tmp_path / name, fan_in_fan_out=True, **own)
        expected[name] = reference(adapted)
    assert len(set(expected.values())) == 3
    runtime = load(tmp_path, adapters={"a.1": str(tmp_path / "a.1")})
    assert send(runtime, LoadAdapter("b", str(tmp_path / "b"))) == [events.Done()]
    for name in ("b", None, "a.1", "b"):
        assert ask(runtime, adapter=name).text == expected[name]
    (unknown,) = ask(runtime, adapter="c")
    assert (unknown.code, unknown.message.endswith("has: a.1, b.")) == (ErrorCode.NOT_FOUND, True)
    for name, kept in (("b", "a.1"), ("a.1", None)):
        assert send(runtime, UnloadAdapter(name)) == [events.Done()]
        assert ask(runtime, adapter=name).failure.code is ErrorCode.NOT_FOUND
        assert ask(runtime, adapter=kept).text == expected[kept]
    assert ask(load(tmp_path, default_adapter=str(tmp_path / "b"))).text == expected["b"]


def test_an_unfit_adapter_is_refused_and_changes_nothing(tmp_path, load):
    model, runtime, folder = save_tiny(tmp_path), load(tmp_path), tmp_path / "adapter"
    for change, cause in [
        ({"r": 5}, "another rank"),
        ({"r": 10**6}, "its rank"),
        ({"rank_pattern": ["c_attn"]}, "patterns"),
        ({"target_modules": ["c_fc"]}, "made for another"),
        ({"target_modules": ["q_proj"]}, "q_proj"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ]:
        checkpoints.save_adapter(model, folder, target_modules=["c_attn"], fan_in_fan_out=True)
        edit_json(folder / "adapter_config.json", **change)
        assert cause in send(runtime, LoadAdapter("bad", str(folder))).failure.message
        assert ask(runtime).text == reference(model)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {"weights": Weights.INT8}, "cannot become int8"),
        ({}, {"cache_bytes": 2**30}, "--cache-memory"),
        ({}, {"draft": "/small"}, "--draft does not apply"),
        ({}, {"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"n_layer": 3}, {}, "has no weight 'transformer.h.2"),
        ({"n_positions": 50}, {}, "'transformer.wpe.weight' has the shape"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "--trust-remote-code"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, {}, "not generate text.*handler.py"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "not generate text"),
        ({"model_type": "bert", "architectures": None}, {}, "not generate text"),
        ({"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}, {}, "not generate"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_cause(tmp_path, load, config, options, cause):
    save_tiny(tmp_path)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(HandrailError, match=cause):
        load(tmp_path, options=EngineOptions(**options))


def test_neither_a_config_nor_transformers_brings_in_a_kernel(tmp_path, load, monkeypatch):
    model = save_tiny(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("it may fetch"))
    edit_json(tmp_path / "config.json", attn_implementation="no_such_kernel")
    assert ask(load(tmp_path)).text == reference(model)


REMOTE_CODE = """
import transformers

class Config(transformers.GPT2Config):
    model_type = "own"

class Model(transformers.GPT2LMHeadModel):
    config_class = Config

class Tokenizer(transformers.T5Tokenizer):
    pass
"""


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (
            "config.json",
            {
                "model_type": "own",
                "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
            },
        ),
        (
            "tokenizer_config.json",
            {"tokenizer_class": "Tokenizer", "auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}},
        ),
    ],
)
def test_remote_code_runs_only_when_it_is_trusted(tmp_path, load, monkeypatch, file, changes):
    folder, mark = tmp_path / file.removesuffix(".json"), tmp_path / "ran"
    expected = reference(save_tiny(folder))
    (folder / "own.py").write_text(f"{REMOTE_CODE}\nopen({str(mark)!r}, 'w').close()")
    edit_json(folder / file, **changes)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.delenv("HF_TRUST_REMOTE_CODE", raising=False)
    with pytest.raises(HandrailError, match=r"^This checkpoint needs remote code.*--trust-remote-code.$"):
        load(folder)
    assert not mark.exists()
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    assert ask(load(folder)).text == expected
    assert mark.exists()


def test_the_engine_never_stands_in_for_a_familys_remote_variant(tmp_path, monkeypatch):
    checkpoints.tiny_llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\nclass OwnForCausalLM(transformers.LlamaForCausalLM): ..."
    )
    auto_map = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(tmp_path / "config.json", architectures=["OwnForCausalLM"], auto_map=auto_map)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "0")
    with pytest.raises(HandrailError, match="--trust-remote-code"):
        load_generator(EngineSpec(str(tmp_path)))
    monkeypatch.setenv("HF_TRUST_REMOTE_CODE", "1")
    # transformers remembers a remote class for its config, which would reach the tests that follow.
    monkeypatch.setattr(transformers.AutoModelForCausalLM._model_mapping, "_extra_content", {})
    with closing(load_generator(EngineSpec(str(tmp_path)))) as runtime:
        assert runtime.details["ops"] == "transformers, as its model is remote code"
