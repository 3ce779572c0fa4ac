"""The ops tests' cases, on the aarch64 kernels under qemu. The slowest to emulate are left out."""

import shutil

import pytest
import torch

from handrail.core.specs import Weights
from handrail.engine.ops import native as native_module
from tests.arm.emulated_kernels import COMPILER, EMULATOR, build_driver, emulate
from tests.unit.engine import test_lowering as lowering
from tests.unit.engine import test_ops as products
from tests.unit.engine import test_ops_adapters as adapters
from tests.unit.engine import test_ops_attention as attention
from tests.unit.engine import test_ops_experts as experts
from tests.unit.engine import test_ops_four_bits as four_bits
from tests.unit.engine import test_ops_recurrence as recurrence

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason=f"needs {COMPILER} and {EMULATOR} (gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user)",
)

WITH_DOT, WITHOUT_DOT = "neoverse-n1", "cortex-a72"


@pytest.fixture(scope="module")
def cpus(tmp_path_factory):
    driver = build_driver(tmp_path_factory.mktemp("aarch64"))
    with emulate(driver, WITH_DOT) as newer, emulate(driver, WITHOUT_DOT) as older:
        yield {WITH_DOT: newer, WITHOUT_DOT: older}


@pytest.fixture
def native(request, cpus, monkeypatch):
    """The ops on the first choice of a CPU, which has dot products unless the test names another."""
    kernels = cpus[getattr(request, "param", WITH_DOT)]
    monkeypatch.setattr(native_module, "_kernels", kernels)
    for module in (products, four_bits):
        monkeypatch.setattr(module, "SHAPES", module.SHAPES[:-1])
    torch.manual_seed(0)
    best = kernels.instruction_sets()[0]
    return lambda weights=Weights.EXACT, threads=2: native_module.NativeOps(weights, best, threads)


def test_only_a_cpu_with_dot_products_chooses_them(cpus):
    assert cpus[WITH_DOT].instruction_sets() == ("neon_dot", "portable")
    assert cpus[WITHOUT_DOT].instruction_sets() == ("portable",)


test_exact_products = products.test_exact_products_match_torch
test_integer_products = products.test_integer_products_differ_from_exact_ones_only_by_rounding
test_extreme_integer_sums = products.test_integer_sums_survive_the_most_extreme_groups
test_massive_activations = products.test_a_massive_activation_does_not_round_other_groups_to_zero
test_extreme_activations = products.test_activations_hold_far_from_zero
test_gelu = products.test_gelu_follows_the_error_function
test_batches = products.test_a_row_is_the_same_in_any_batch_and_on_any_threads
test_long_batches = products.test_a_row_is_the_same_when_weights_are_unpacked_once_for_many
test_stored_four_bits = four_bits.test_a_stored_matrix_is_multiplied_without_rounding
test_four_bit_products = four_bits.test_products_differ_from_torch_far_less_than_from_exact_weights
test_extreme_four_bit_sums = four_bits.test_sums_survive_the_most_extreme_groups
test_four_bit_batches = four_bits.test_a_row_is_the_same_in_any_batch_and_on_any_threads
test_updates = adapters.test_updates_add_what_torch_adds_and_are_rounded_only_with_the_weights
test_updated_batches = adapters.test_an_updated_row_is_the_same_alone_and_among_others
test_experts = experts.test_experts_are_linear_layers_and_a_row_is_the_same_in_any_batch
test_window = attention.test_blocks_before_the_window_are_not_read
test_16_bit_sums = attention.test_16_bit_sums_survive_equal_tokens_with_one_large_number
test_caps_and_sinks = attention.test_scales_caps_and_sinks_match_transformers_however_it_is_cut_up
test_cross_attention = attention.test_queries_attend_to_keys_that_an_earlier_call_stored
test_distance_bias = attention.test_a_distance_bias_follows_a_sequence_through_the_cache
test_convolution = recurrence.test_convolution_matches_torch_however_it_is_cut_up
test_scan = recurrence.test_a_scan_matches_transformers_however_it_is_cut_up
test_row_instructions = lowering.test_instructions_give_what_torch_gives_in_any_batch
test_huge_scores = attention.test_huge_scores_pick_one_value


@pytest.mark.parametrize(("window", "normed"), [(None, False), (45, True), (260, False)])
def test_paged_attention(native, window, normed):
    heads = attention.Heads(3, 1, 6)
    attention.test_paged_attention_matches_torch_however_it_is_cut_up(native, heads, window, normed)


@pytest.mark.parametrize("native", [WITH_DOT, WITHOUT_DOT], indirect=True)
@pytest.mark.parametrize("heads", attention.HEADS)
def test_attention_to_all_rows(native, heads):
    attention.test_attention_to_all_rows_matches_torch(native, heads, 33)


@pytest.mark.parametrize("native", [WITHOUT_DOT], indirect=True)
def test_a_cpu_without_dot_products_multiplies_every_format(native):
    for dtype in (torch.float32, torch.bfloat16):
        test_exact_products(native, "layer", dtype)
    test_integer_products(native, "silu_gate", Weights.INT8, 0.012)
    test_stored_four_bits(native, four_bits.Codebook.FP4)
    for weights in four_bits.FOUR_BITS:
        test_four_bit_products(native, weights)
        test_extreme_four_bit_sums(native, weights)
