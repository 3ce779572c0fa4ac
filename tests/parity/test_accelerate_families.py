"""Under --accelerate, families that run through transformers' modules are followed as closely as Llama."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import moe

from tests.support.acceleration import PROMPT, Bench, left_padded
from tests.support.architectures import tiny_model
from tests.support.checkpoints import save_adapter


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def make(family, **options):
    return tiny_model(family, eos_token_id=None, pad_token_id=0, tie_word_embeddings=False, **options)


def describe(model):
    """All that the engine could have changed."""
    modules = [(type(one), set(vars(one)), len(one._forward_hooks)) for one in model.modules()]
    tensors = [one.tolist() for one in (*model.parameters(), *model.buffers())]
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("granite", "q_proj"),
        ("gpt2", "c_attn"),
        ("gemma3_text", "down_proj"),
        ("qwen3_moe", "v_proj"),
        ("qwen3_5_text", "in_proj_qkv"),
    ],
)
def test_a_family_runs_on_the_engine_with_adapters_and_is_left_as_it_was(
    monkeypatch, tmp_path, family, layer
):
    bench = Bench(monkeypatch, overlaps=True)
    adapted = save_adapter(make(family), tmp_path, target_modules=[layer], fan_in_fan_out=family == "gpt2")
    before = describe(adapted)
    rows = left_padded([5, 6, 7], [5, 6, 7], list(range(9, 30)))
    tuned, plain, _ = bench.generate(adapted, **rows, adapter_names=["default", "__base__", "default"])
    assert tuned != plain
    bench.generate(adapted, do_sample=True)
    assert describe(adapted) == before


@pytest.mark.parametrize(
    ("family", "buffer"), [("gemma3_text", "embed_tokens.embed_scale"), ("granite", "rotary_emb.inv_freq")]
)
def test_a_buffer_that_no_file_holds_is_the_live_models(bench, family, buffer):
    model = make(family)
    before = bench.generate(model)
    model.model.get_buffer(buffer).mul_(-3)
    assert bench.generate(model) != before


def test_the_soft_cap_of_gemma_2_counts_under_its_published_cache_option(bench):
    capped, free = (make("gemma2", attn_logit_softcapping=cap) for cap in (0.1, None))
    capped.generation_config.cache_implementation = "hybrid"
    assert bench.generate(capped) != bench.generate(free)


def give_a_layer_its_own_config(model):
    (attention := model.model.layers[0].self_attn).config = copy.deepcopy(model.config)
    attention.config.sliding_window = 3


def replace_the_experts(model, monkeypatch):
    monkeypatch.setitem(
        moe.ExpertsInterface._global_mapping, "batched_mm", lambda module, rows, *_, **__: rows
    )
    model.set_experts_implementation("batched_mm")


CHANGES = {
    "forced to be 'sdpa'": (
        "gpt_oss",
        lambda model, _: setattr(model.config, "_attn_implementation", "sdpa"),
    ),
    "embedding_multiplier of": (
        "granite",
        lambda model, _: setattr(model.model, "embedding_multiplier", 9.0),
    ),
    "the config of": ("mixtral", lambda model, _: give_a_layer_its_own_config(model)),
    "top_k of": ("mixtral", lambda model, _: setattr(model.model.layers[0].mlp.gate, "top_k", 1)),
    "'batched_mm' has been replaced": ("mixtral", replace_the_experts),
    "the act of": ("gpt2", lambda model, _: setattr(model.transformer.h[0].mlp.act, "act", torch.tanh)),
    "is a torch.nn.modules.linear.Linear": (
        "gpt2",
        lambda model, _: setattr(
            model.transformer.h[0].attn, "c_proj", nn.Linear(*[model.config.n_embd] * 2)
        ),
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_model_that_is_not_what_its_config_says_falls_back(bench, monkeypatch, caplog, reason):
    family, change = CHANGES[reason]
    model = make(family, **({"activation_function": "gelu"} if family == "gpt2" else {}))
    bench.generate(model)
    change(model, monkeypatch)
    bench.generate(model, "transformers")
    assert reason in caplog.text


def test_an_adapter_on_a_layer_that_the_engine_does_not_exchange_falls_back(bench, caplog):
    config = peft.LoraConfig(target_modules=["dt_proj"], init_lora_weights=False)
    bench.generate(peft.get_peft_model(make("jamba"), config).eval(), "transformers")
    assert "cannot adapt" in caplog.text


def test_a_reply_that_may_pass_the_context_falls_back(bench):
    model = make("gpt2", n_positions=20)
    bench.generate(model, max_new_tokens=20 - PROMPT.shape[1])
    with pytest.raises(IndexError):
        model.generate(PROMPT, max_new_tokens=20)
    assert bench.places[-1] == "transformers"


def test_a_batch_that_may_cross_longropes_limit_falls_back(bench):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 20}
    model = make("granite", rope_parameters={"rope_type": "longrope", "factor": 2.0, **factors})
    bench.generate(model)
    bench.generate(model, **left_padded(long := list(range(5, 30))))
    bench.generate(model, "transformers", **left_padded(long, [5, 6]))
    bench.generate(model, "transformers", max_new_tokens=20)


def test_a_padded_batch_falls_back_if_the_model_counts_the_padding(bench):
    model = make("pegasus")
    bench.generate(model)
    bench.generate(model, "transformers", **left_padded([5, 6, 7], list(range(9, 30))))


def test_a_model_in_four_bits_runs_on_the_engine(bench, tmp_path):
    make("gpt2", n_embd=64).save_pretrained(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    bench.generate(transformers.GPT2LMHeadModel.from_pretrained(tmp_path, quantization_config=nf4))


def test_the_engines_own_modules_are_not_taken_for_a_handlers(bench):
    bench.generate(model := make("olmo"))
    bench.accelerator.prepare()
    assert bench.accelerator.details["accelerate"].count(type(model).__name__) == 1
