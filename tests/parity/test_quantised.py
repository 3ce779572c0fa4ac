"""4-bit weights against bitsandbytes: those that we round while loading, and those that it saved."""

import json
from pydoc_data.topics import topics

import bitsandbytes
import pytest
import torch
import transformers
from bitsandbytes.backends.default.ops import _dequantize_4bit_compute
from bitsandbytes.backends.utils import _get_4bit_code

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import EngineOptions, Weights
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.engine import Engine
from handrail.engine.loader import load_network
from handrail.engine.models import build_network
from handrail.engine.models.decoder import score_alone
from handrail.engine.models.quantised import check_quantisation, read_matrix, unpack
from handrail.engine.ops import choose_ops
from handrail.engine.ops.matrices import FourBitMatrix, as_floats
from handrail.engine.ops.reference import TorchOps
from tests.support.checkpoints import greedy_run, tiny_llama, tiny_llava_next
from tests.support.engines import (
    NEW_TOKENS,
    Picture,
    assert_same_results,
    engine_logits,
    expected_result,
    make_prompt,
    mean_divergence,
    words,
)

# Rows of whole groups, so that the matrices stay in four bits. Blocks of 64 run across the rows of 96.
ALIGNED = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}


@pytest.fixture(scope="module", autouse=True)
def generic_bitsandbytes():
    """Its AVX-512 kernel takes the wrong scale for a block that runs across rows, so that is no oracle."""

    @torch.compiler.set_stance("force_eager")  # or each shape takes seconds to compile
    def restore(codes, scales, block_size, kind, shape, dtype):
        levels = _get_4bit_code(kind, codes.device)
        return _dequantize_4bit_compute(
            codes.view(torch.uint8).flatten(), scales, levels, block_size, shape, dtype
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.ops.bitsandbytes.dequantize_4bit, "default", restore)
        yield


def load_with_bitsandbytes(model_class, folder, **options):
    if options:
        options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options)}
    model = model_class.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    for module in model.modules():
        # On some CPUs it would switch to a kernel that rounds activations and scales to bfloat16.
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(scope="module")
def yardstick(smollm2_folder):
    """A text, its logits in float32, and how far bitsandbytes' NF4 strays from them."""
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2_folder).encode(topics["execmodel"])[:512]
    loader, inputs = transformers.AutoModelForCausalLM, torch.tensor([tokens])
    with torch.no_grad():
        exact = loader.from_pretrained(smollm2_folder, dtype=torch.float32)(inputs).logits[0]
        theirs = load_with_bitsandbytes(loader, smollm2_folder, bnb_4bit_quant_type="nf4")(inputs).logits[0]
    return tokens, exact, mean_divergence(exact, theirs)


@pytest.mark.parametrize(
    ("ops", "share"),
    [(choose_ops(Weights.INT4, "cpu"), 1.15), (TorchOps(Weights.NF4), 0.37)],
    ids=["int4", "nf4-as-on-a-gpu"],
)
@torch.inference_mode()
def test_plain_rounding_keeps_smollm2s_distribution_as_bitsandbytes_does(
    smollm2_folder, yardstick, ops, share
):
    tokens, exact, theirs = yardstick
    ours = mean_divergence(exact, engine_logits(smollm2_folder, ops, tokens))
    print(f"{ops.weights.value}, {ops.description}: mean KL {ours:.4f}; bitsandbytes NF4 {theirs:.4f}")
    assert 0.03 < ours <= share * theirs  # int8 would be below 0.01


@pytest.mark.parametrize(
    ("weights", "most", "most_bytes"), [(Weights.INT4, 0.125, 90e6), (Weights.NF4, 0.047, 104e6)]
)
@torch.inference_mode()
def test_calibrated_smollm2_beats_llama_cpps_formats(smollm2_folder, yardstick, weights, most, most_bytes):
    """Its IQ4_NL has 0.14 at 90 MB, and its Q4_K_M 0.053 at 104 MB."""
    tokens, exact, _ = yardstick
    ops, options = choose_ops(weights, "cpu"), EngineOptions(weight_cache_bytes=0)
    network = load_network(smollm2_folder, read_config(smollm2_folder), ops, options)
    ours = mean_divergence(exact, score_alone(network.decoder, tokens))
    size = sum(len(one.linear.arguments[3]) for one in set(network.inventory.projections.values()))
    print(f"{weights.value}: mean KL {ours:.4f} at {size / 1e6:.1f} MB")
    assert ours < most
    assert size < most_bytes


def save_quantised(model, model_class, folder, **options):
    """Returns the checkpoint's folder, and what transformers loads from it."""
    model.save_pretrained(folder / "floats")
    load_with_bitsandbytes(model_class, folder / "floats", **options).save_pretrained(folder / "quantised")
    return folder / "quantised", load_with_bitsandbytes(model_class, folder / "quantised")


def assert_engines_agree(folder, model, conversations):
    config = read_config(folder)
    for ops in (
        choose_ops(Weights.AUTO, "cpu", stored_quantised=check_quantisation(config)),
        TorchOps(Weights.EXACT),
    ):
        engine = Engine(build_network(config, StoredTensors(folder), ops))
        prompts = [make_prompt(engine, parts) for parts in conversations]
        expected = [expected_result(model, *pair) for pair in zip(conversations, prompts, strict=True)]
        assert_same_results(greedy_run(engine, prompts, NEW_TOKENS), expected)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (ALIGNED, {"bnb_4bit_quant_type": "nf4"}),
        (ALIGNED, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}),
        (ALIGNED, {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["k_proj"]}),
        ({}, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
    ],
)
def test_a_saved_decoder_answers_as_in_transformers(tmp_path, sizes, options):
    torch.manual_seed(0)
    folder, model = save_quantised(
        tiny_llama(**sizes), transformers.AutoModelForCausalLM, tmp_path, **options
    )
    matrix = read_matrix(unpack({}, StoredTensors(folder)), "model.layers.0.mlp.down_proj.weight")
    assert isinstance(matrix, FourBitMatrix) == (sizes == ALIGNED)
    assert_engines_agree(folder, model, [[words(40)], [words(3)]])


def test_llava_next_in_double_quantised_nf4_answers_as_in_transformers(tmp_path):
    torch.manual_seed(0)
    folder, model = save_quantised(
        tiny_llava_next(text=ALIGNED),
        transformers.AutoModelForImageTextToText,
        tmp_path,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["model.vision_tower", "lm_head"],
    )
    quantised = [name for name in StoredTensors(folder) if name.endswith("nested_absmax")]
    assert any("language_model" in name for name in quantised)
    assert any("multi_modal_projector" in name for name in quantised)
    assert not any("vision_tower" in name for name in quantised)
    assert_engines_agree(folder, model, [[words(4), Picture(3, (30, 60)), words(5)], [words(9)]])


def quantise_with_bitsandbytes(shape, **options):
    torch.manual_seed(0)
    codes, state = bitsandbytes.functional.quantize_4bit(torch.randn(shape), **options)
    tensors = {f"layer.weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    return {"layer.weight": codes, **tensors}, bitsandbytes.functional.dequantize_4bit(codes, state)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize(
    ("shape", "block_size", "storage"),
    [
        ((300, 128), 32, torch.uint8),
        ((300, 128), 64, torch.bfloat16),
        ((33, 96), 256, torch.uint8),
        ((3, 4096), 4096, torch.float32),
        ((30, 48), 64, torch.uint8),
        ((7, 33), 64, torch.uint8),
    ],
)
def test_a_matrix_has_the_values_that_bitsandbytes_restores(kind, twice, shape, block_size, storage):
    tensors, expected = quantise_with_bitsandbytes(
        shape, quant_type=kind, compress_statistics=twice, blocksize=block_size, quant_storage=storage
    )
    matrix = read_matrix(unpack({}, tensors), "layer.weight")
    assert isinstance(matrix, FourBitMatrix) == (shape[1] % 32 == 0)
    torch.testing.assert_close(as_floats(matrix), expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize(
    "suffix", ["", ".absmax", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4"]
)
def test_a_weight_with_a_part_cut_short_is_refused_by_name(suffix):
    tensors, _ = quantise_with_bitsandbytes((8, 64), quant_type="nf4", compress_statistics=True)
    tensors[f"layer.weight{suffix}"] = tensors[f"layer.weight{suffix}"][:-1]
    with pytest.raises(HandrailError, match=r"'layer\.weight' is damaged"):
        read_matrix(unpack({}, tensors), "layer.weight")


def test_a_missing_part_is_named_and_a_plain_weight_is_itself():
    tensors, plain = quantise_with_bitsandbytes((8, 64), quant_type="nf4")
    del tensors["layer.weight.absmax"]
    with pytest.raises(HandrailError, match=r"'layer\.weight' lacks its '\.absmax'"):
        read_matrix(unpack({}, tensors), "layer.weight")
    assert read_matrix({"layer.weight": plain}, "layer.weight") is plain
    with pytest.raises(KeyError):
        read_matrix(unpack({}, tensors), "other.weight")


def test_only_four_bit_configs_of_bitsandbytes_are_accepted():
    live = transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()
    for settings in (live, json.loads(json.dumps(live)), {"load_in_4bit": True}):
        assert check_quantisation({"quantization_config": settings})
    assert not check_quantisation({})
    for settings, name in [
        (transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict(), "LLM.int8"),
        ({**live, "bnb_4bit_quant_type": "af4"}, "af4"),
        ({"quant_method": "bitsandbytes"}, "neither"),
        ({"bits": 4}, "unnamed"),
    ]:
        with pytest.raises(HandrailError, match=name) as refusal:
            check_quantisation({"quantization_config": settings})
        assert refusal.value.code is ErrorCode.UNSUPPORTED
