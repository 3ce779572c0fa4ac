"""A model that stays on generate() holds its matrices as the engine does, whatever uses them."""

import pytest
import torch
import transformers

from handrail.core.specs import EngineOptions, Weights
from handrail.engine.ops import choose_ops
from handrail.engine.ops.reference import TorchOps
from handrail.worker.runtimes.generate.fallback import loading
from handrail.worker.runtimes.generate.fallback.adapters import adapt_model
from handrail.worker.runtimes.generate.fallback.architecture import read_architecture
from handrail.worker.runtimes.generate.fallback.packed_weight import PackedWeight
from tests.support.adapters import KINDS, load_with_peft, train_adapter
from tests.support.architectures import tiny_model
from tests.support.checkpoints import tiny_llama
from tests.support.engines import engine_logits
from tests.support.fallbacks import ask, reference, save_tiny

TOKENS = torch.tensor([[5, 7, 9, 97, 12, 40]])


def load_model(folder, weights=Weights.EXACT):
    return loading.load_model(folder, read_architecture(folder), EngineOptions(weights, "cpu"))[0]


def in_floats(model):
    matrices = {name: one for name, one in model.named_parameters() if one.dim() > 1 and "lora" not in name}
    return {name for name, one in matrices.items() if not (isinstance(one, PackedWeight) and one.forms)}


@torch.no_grad()
def assert_same_logits(model, oracle):
    torch.testing.assert_close(model(TOKENS).logits, oracle(TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("weights", [Weights.INT8, Weights.INT4, Weights.NF4])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_format_gives_the_logits_that_it_gives_on_the_engine(tmp_path, monkeypatch, kind, weights):
    """In plain torch, which rounds no activations."""
    monkeypatch.setattr(loading, "choose_ops", lambda weights, *_, **__: TorchOps(weights))
    (exact := tiny_model(kind)).save_pretrained(tmp_path)
    logits = load_model(tmp_path, weights)(TOKENS).logits[0]
    expected = engine_logits(tmp_path, TorchOps(weights), TOKENS[0].tolist())
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
    assert (logits - exact(TOKENS).logits[0]).abs().max() > 1e-3


def test_an_encoder_decoder_searches_with_beams_in_every_format(tmp_path, load):
    expected = reference(save_tiny(tmp_path, "bart", num_beams=3))
    for weights in Weights:
        runtime = load(tmp_path, options=EngineOptions(weights, "cpu"))
        assert runtime.details["weights"] == choose_ops(weights, "cpu").weights.value
        assert (text := ask(runtime).text)
        if weights is Weights.EXACT:
            assert text == expected


@pytest.mark.parametrize(
    ("kind", "floats"),
    [
        ("falcon", set()),  # it multiplies by the transpose itself
        ("rwkv", {"output", "value"}),  # it rescales these in place
        ("mamba", {"dt_proj"}),
    ],
)
def test_code_that_uses_a_matrix_in_its_own_way_gets_floats_at_the_start(tmp_path, kind, floats):
    (oracle := tiny_model(kind)).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert_same_logits(model, oracle)
    linear = {name for name, one in model.named_modules() if isinstance(one, torch.nn.Linear)}
    assert {name.split(".")[-2] for name in in_floats(model) if name[:-7] in linear} == floats


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_tied_layers_get_pefts_logits_under_each_kind_of_adapter_and_the_base_stays_packed(tmp_path):
    (plain := tiny_llama(tie_word_embeddings=True, attention_bias=True)).save_pretrained(tmp_path)
    base = load_model(tmp_path)
    for name, options in KINDS.items():
        folder = train_adapter(plain, tmp_path / name, **options)
        assert_same_logits(
            adapt_model(base, folder, 0), load_with_peft(plain, folder, options.get("grows", 0))
        )
    assert_same_logits(base, plain)
    (adapted := adapt_model(base, train_adapter(plain, tmp_path / "a"), 0))(TOKENS)
    assert in_floats(base) == in_floats(adapted) == set()


def test_an_adapter_may_change_packed_experts(tmp_path):
    (plain := tiny_model("qwen3_moe")).save_pretrained(tmp_path)
    folder = train_adapter(plain, tmp_path / "a", target_modules=[], target_parameters=["experts.down_proj"])
    base = load_model(tmp_path)
    assert_same_logits(adapt_model(base, folder, 0), load_with_peft(plain, folder))
    assert_same_logits(base, plain)
    assert not any("experts" in name for name in in_floats(base))


def test_a_checkpoint_in_four_bits_keeps_its_values_and_dora_reads_them(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "head_dim": 32}
    tiny_llama(**sizes).save_pretrained(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    coded = transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=nf4, device_map="cpu")
    coded.save_pretrained(tmp_path / "nf4")
    base, plain = load_model(tmp_path / "nf4"), coded.dequantize(torch.float32).float()
    folder = train_adapter(plain, tmp_path / "adapter", **KINDS["DoRA"])
    assert_same_logits(adapt_model(base, folder, 0), load_with_peft(plain, folder))
    assert_same_logits(base, plain)
    assert in_floats(base) == set()


def test_a_quantisation_that_the_engine_does_not_read_is_left_to_transformers(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    int8 = transformers.BitsAndBytesConfig(load_in_8bit=True)
    coded = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, quantization_config=int8, device_map="cpu"
    )
    coded.save_pretrained(tmp_path / "int8")
    train_adapter(tiny_llama(), tmp_path / "int8")  # which is no part of the base
    assert_same_logits(load_model(tmp_path / "int8", Weights.AUTO), coded)
