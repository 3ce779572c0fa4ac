"""4-bit weights that are fitted to a model's own texts, for each kind of decoder."""

from functools import partial

import pytest
import torch

from handrail.core.specs import EngineOptions, Weights
from handrail.engine.checkpoint_files import StoredTensors, read_config
from handrail.engine.loader import load_network
from handrail.engine.models import build_network
from handrail.engine.models.decoder import score_alone
from handrail.engine.ops import choose_ops
from handrail.engine.ops.interface import Role
from handrail.targets.weight_sizes import measure_folder
from tests.support.architectures import tiny_model
from tests.support.checkpoints import tiny_decoder, tiny_llama
from tests.support.engines import mean_divergence, words
from tests.support.processors import tiny_seeing
from tests.support.recurrent import make_model

MODELS = {
    "fused": partial(tiny_decoder, "qwen3"),
    "short context": partial(tiny_model, "gpt2", n_positions=40),
    "experts": partial(tiny_model, "mixtral"),
    "recurrent": partial(make_model, "granitemoehybrid"),
    "tower": lambda: tiny_seeing("qwen3_vl")[0],
}


def load(folder, weights=Weights.INT4):
    return load_network(folder, read_config(folder), choose_ops(weights, "cpu"), EngineOptions())


@pytest.mark.parametrize("name", MODELS)
def test_calibration_comes_nearer_than_plain_rounding_and_draws_none_of_torchs_numbers(tmp_path, name):
    (model := MODELS[name]()).save_pretrained(tmp_path)
    texts, state = [words(40) for _ in range(12)], torch.get_rng_state()
    network = load(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        exact = model(torch.tensor(texts)).logits.flatten(0, 1)
        rounded = build_network(read_config(tmp_path), StoredTensors(tmp_path), network.ops)
        fitted, plain = (
            torch.cat([score_alone(one.decoder, text) for text in texts]) for one in (network, rounded)
        )
    assert mean_divergence(exact, fitted) < mean_divergence(exact, plain)


def test_a_model_that_computes_nans_still_loads(tmp_path):
    model = tiny_llama()
    model.model.layers[0].mlp.up_proj.weight.data[:] = torch.nan
    model.save_pretrained(tmp_path)
    assert score_alone(load(tmp_path).decoder, words(3)).isnan().all()


def test_the_estimate_of_memory_counts_the_matrices_that_nf4_holds_in_eight_bits(tmp_path):
    tiny_llama(num_hidden_layers=10).save_pretrained(tmp_path)
    layers = load(tmp_path, Weights.NF4).inventory.projections
    sizes = {
        name: one.inputs * len(one.outputs[name])
        for name, one in layers.items()
        if one.role is Role.SENSITIVE
    }
    assert [name for name in sizes if "mlp" in name] == [
        f"model.layers.{at}.mlp.{part}_proj"
        for at, part in [(0, "down"), (9, "gate"), (9, "up"), (9, "down")]
    ]
    assert sum(sizes.values()) == measure_folder(tmp_path).sensitive
