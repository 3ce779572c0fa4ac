"""FP8, compressed-tensors, AWQ, GPTQ and MXFP4, against what their makers' code computes."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.engine import Engine
from handrail.engine.models import build_module_network, build_network
from handrail.engine.models.quantised import check_quantisation, read_experts, read_matrix, unpack
from handrail.engine.models.stored_names import module_tensors
from handrail.engine.ops import choose_ops
from handrail.engine.ops.matrices import FourBitMatrix, as_floats, stack_matrices
from handrail.engine.ops.packing import CpuTraits, pack
from handrail.targets.weight_sizes import held_bytes, measure_folder
from tests.support.checkpoints import greedy_run, tiny_decoder
from tests.support.engines import NEW_TOKENS, assert_same_results, expected_result, make_prompt, words
from tests.support.quantised_layers import INPUTS, OUTPUTS, PROBE, recorded_layers

LAYERS = recorded_layers()
IN_FOUR_BITS = {"gptq-2", "gptq-3", "gptq-4", "gptq-4-rows", "ct-int4", "ct-mxfp4"}
# All but the last matrix of attention and of the MLP have the shape of the recorded layer.
SIZES = {"hidden_size": INPUTS, "intermediate_size": OUTPUTS, "num_attention_heads": 2, "head_dim": 16}


def config_of(layout, **changes):
    return {"quantization_config": LAYERS[layout].settings | changes}


def read_layer(layout, tensors=None, **changes):
    stored = {f"layer.{part}": one for part, one in (tensors or LAYERS[layout].tensors).items()}
    return read_matrix(unpack(config_of(layout, **changes), stored), "layer.weight")


def assert_is_recorded(matrix, layout):
    torch.testing.assert_close(PROBE @ as_floats(matrix).T, LAYERS[layout].product, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("layout", LAYERS)
def test_a_layer_has_its_makers_values_and_the_size_that_its_config_foretells(layout):
    assert_is_recorded(matrix := read_layer(layout), layout)
    is_kept = isinstance(matrix, FourBitMatrix)
    assert is_kept == check_quantisation(config_of(layout)) == (layout in IN_FOUR_BITS)


def test_other_spellings_of_the_same_layers():
    first = LAYERS["gptq-4-zeros"].tensors
    second = first | {"qzeros": first["qzeros"] + 0x11111111}
    assert_is_recorded(read_layer("gptq-4-zeros", second, checkpoint_format="gptq_v2"), "gptq-4-zeros")
    no_groups = {part: one for part, one in first.items() if part != "g_idx"}
    assert_is_recorded(read_layer("gptq-4-zeros", no_groups), "gptq-4-zeros")
    assert_is_recorded(
        read_layer("gptq-4", LAYERS["gptq-8"].tensors, dynamic={"layer": {"bits": 8}}), "gptq-8"
    )
    for layout, method in [("ct-fp8-tensor", "fp8"), ("ct-fp8-rows", "fbgemm_fp8")]:
        static = LAYERS[layout].tensors | {"input_scale": torch.ones(1)}
        assert_is_recorded(read_layer(layout, static, quant_method=method), layout)
    ragged = read_layer("fp8-blocks", LAYERS["ct-fp8-blocks"].tensors, weight_block_size=[24, 48])
    assert_is_recorded(ragged, "ct-fp8-blocks")


@pytest.mark.parametrize("layout", ["awq", "gptq-4-reordered", "fp8-blocks", "ct-int4-zeros", "ct-nvfp4"])
def test_a_part_of_another_size_is_refused_by_name(layout):
    whole = LAYERS[layout].tensors
    for part, tensor in whole.items():
        with pytest.raises(HandrailError, match=r"'layer\.weight' is damaged"):
            read_layer(layout, whole | {part: torch.cat([tensor, tensor[:1], tensor[:1], tensor[:1]])})


def compressed(**weights):
    return {"config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("layout", "changes", "tensors", "reason"),
    [
        ("awq", {"version": "GEMV"}, {}, "layout gemv"),
        ("awq", {}, {"act.scales": torch.ones(4)}, "layer.act.scales"),
        ("gptq-4", {"checkpoint_format": "marlin"}, {}, "layout marlin"),
        ("gptq-4", {"adapter": {"name": "lora"}}, {}, "adapter"),
        ("fp8-blocks", {"quant_method": "hqq"}, {}, "hqq"),
        ("fp8-blocks", {"weight_block_size": 128}, {}, "unknown form"),
        ("fp8-blocks", {}, {"weight_scale_2": torch.ones(1)}, "layer.weight_scale_2"),
        ("fp8-blocks", {"quant_method": "awq"}, {}, "no scales for 'layer.weight'"),
        ("ct-int4", {"format": "dense"}, {}, "format dense"),
        ("ct-int4", compressed(num_bits=3), {}, "3 bits"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, {}, "transforms"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
    ],
)
def test_what_would_be_misread_is_refused_with_the_reason(layout, changes, tensors, reason):
    with pytest.raises(HandrailError, match=reason) as refusal:
        read_layer(layout, LAYERS[layout].tensors | tensors, **changes)
    assert refusal.value.code is ErrorCode.UNSUPPORTED


def save_quantised(folder, model_type, layout, **options):
    """Each matrix of the recorded shape becomes a multiple of that layer. Returns the model in floats."""
    tiny_decoder(model_type, **SIZES, **options).save_pretrained(folder)
    floats, stored = load_file(file := folder / "model.safetensors"), {}
    for place, (name, tensor) in enumerate(floats.items()):
        if tensor.shape != (OUTPUTS, INPUTS):
            stored[name] = tensor
            continue
        parts = copy.deepcopy(LAYERS[layout].tensors)
        next(one for part, one in parts.items() if "scale" in part).mul_(0.25 + place % 7 / 16)
        floats[name] = as_floats(read_layer(layout, parts)).contiguous()
        stored |= {name.removesuffix("weight") + part: one for part, one in parts.items()}
    save_file(floats, file)
    model = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder))
    save_file(stored, file)
    (folder / "config.json").write_text(json.dumps(read_config(folder) | config_of(layout)))
    return model


@pytest.mark.parametrize(
    ("model_type", "layout"),
    [("llama", "gptq-4"), ("llama", "fp8-blocks"), ("granite", "awq"), ("granite", "ct-int4")],
)
def test_a_checkpoint_answers_as_its_floats_do_in_the_memory_that_was_estimated(tmp_path, model_type, layout):
    model, config = save_quantised(tmp_path, model_type, layout), read_config(tmp_path)
    build = build_network if model_type == "llama" else build_module_network
    engine = Engine(network := build(config, StoredTensors(tmp_path), choose_ops(Weights.EXACT, "cpu")))
    prompt = make_prompt(engine, parts := [words(20)])
    assert_same_results(greedy_run(engine, [prompt], NEW_TOKENS), [expected_result(model, parts, prompt)])
    layers = [read_matrix(network.tensors, name) for name in network.tensors if name.endswith("proj.weight")]
    assert sum(isinstance(one, FourBitMatrix) for one in layers) == 10 * (layout in IN_FOUR_BITS)
    size = measure_folder(tmp_path)
    assert size.parameters == model.num_parameters()
    tables = 2 * model.lm_head.weight.nbytes
    # In pairs, as one of these fills only half of the kernels' smallest matrix.
    held = tables + sum(
        pack(stack_matrices([one, one]), Weights.EXACT, CpuTraits()).data.nbytes / 2 for one in layers
    )
    assert held_bytes(size, "engine", Weights.EXACT, on_gpu=False)[0] == pytest.approx(held, rel=0.02)
    assert held_bytes(size, "engine", Weights.INT8, on_gpu=False)[0] > size.parameters


@pytest.mark.parametrize(("model_type", "layout"), [("mixtral", "gptq-4"), ("qwen3_moe", "fp8-blocks")])
def test_separate_experts_are_joined_and_keep_their_codes(tmp_path, model_type, layout):
    model = save_quantised(tmp_path, model_type, layout, num_local_experts=3, moe_intermediate_size=OUTPUTS)
    tensors = module_tensors(model, unpack(read_config(tmp_path), StoredTensors(tmp_path)))
    torch.testing.assert_close(dict(tensors), dict(model.state_dict()), rtol=0, atol=0)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    expert = read_experts(tensors, name, transposed=False)(2)
    assert isinstance(expert, FourBitMatrix) == (layout in IN_FOUR_BITS)
    assert torch.equal(as_floats(expert), model.get_parameter(name)[2])


def test_experts_in_mxfp4_keep_their_codes():
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (3, 10, 2), dtype=torch.uint8)
    config = {"quantization_config": transformers.Mxfp4Config().to_dict()}
    tensors = unpack(config, {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales})
    expected = {"experts.down_proj": convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)}
    torch.testing.assert_close(dict(tensors), expected, rtol=0, atol=0)
    for source in (tensors, expected):
        expert = read_experts(source, "experts.down_proj", transposed=True)(1)
        assert isinstance(expert, FourBitMatrix) == (source is tensors)
        assert torch.equal(as_floats(expert), expected["experts.down_proj"][1].T)


def test_stacked_experts_in_fp8_have_scales_of_their_own():
    codes, scales = LAYERS["fp8-blocks"].tensors["weight"], LAYERS["fp8-blocks"].tensors["weight_scale_inv"]
    stored = {"up_proj": torch.stack([codes, codes]), "up_proj_scale_inv": torch.stack([2 * scales, scales])}
    read = read_experts(unpack(config_of("fp8-blocks"), stored), "up_proj", transposed=False)
    assert_is_recorded(read(0) / 2, "fp8-blocks")
    assert_is_recorded(read(1), "fp8-blocks")
