"""Compares a causal model on the engine with transformers."""

import re
from random import Random

import torch
from safetensors.torch import load_file

from handrail.core.specs import Weights
from handrail.engine.engine import Engine, Prompt
from handrail.engine.models.decoder import score_alone
from handrail.engine.scheduler import SchedulerCapacity
from handrail.worker.runtimes.generate.adapters import read_adapter
from tests.support.adapters import load_with_peft, train_adapter
from tests.support.checkpoints import greedy_run

NEW_TOKENS = 5
_TOLERANCE = 1e-3  # of the logits' spread
_ROOMY = SchedulerCapacity(block_count=16, step_tokens=256)
_CRAMPED = SchedulerCapacity(block_count=4, step_tokens=17)  # it also preempts
_WORDS = Random(0).choices(range(3, 98), k=150)
# Of the logits' spread, in the median row. Narrow random matrices suffer far more than trained ones.
ROUNDING = {Weights.AUTO: 0.01, Weights.INT8: 0.15, Weights.INT4: 0.7, Weights.NF4: 0.7}


@torch.inference_mode()
def check_text(model, network):
    """Raises AssertionError. The lengths lie before, across and after the tiny configs' thresholds."""
    texts = [_WORDS[:70], _WORDS[70:71], _WORDS[:38], _WORDS[:34] + _WORDS[100:120]]
    roomy = Engine(network, _ROOMY)
    runs = {
        "alone": (roomy, texts[:1]),
        "cached": (roomy, texts[::3]),
        "batched": (Engine(network, _ROOMY), texts),
        "chunked": (Engine(network, _CRAMPED), texts),
    }
    expected = {}
    for way, (engine, chosen) in runs.items():
        results = greedy_run(engine, [Prompt(text) for text in chosen], NEW_TOKENS)
        for text, (tokens, logits) in zip(chosen, results, strict=True):
            if (whole := (*text, *tokens)) not in expected:
                expected[whole] = follow(model, _as_inputs(text), tokens)
            compare(logits, expected[whole], f"{way}, {len(text)} tokens")


def check_adapter(model, network, folder):
    """One that changes every layer that it may, in a step with the base."""
    # PEFT cannot wrap a router that is a linear layer and returns more than its product.
    plain = {name for name, layer in model.named_modules() if "Router" not in type(layer).__name__}
    layers = (plain & network.inventory.projections.keys()) - {network.decoder.output_layer}
    if "mamba" in str(model.config.to_dict()):  # PEFT refuses this one there
        layers = {name for name in layers if not name.endswith(".out_proj")}
    train_adapter(model, folder, target_modules=sorted(layers))
    prompts = [Prompt(_WORDS[:9]), Prompt(_WORDS[:20], adapter=read_adapter(folder, network))]
    results = greedy_run(Engine(network, _ROOMY), prompts, 2)
    oracles = {"beside an adapter": model, "adapted": _load_as_trained(model, folder)}
    for (way, oracle), prompt, (tokens, logits) in zip(oracles.items(), prompts, results, strict=True):
        compare(logits, follow(oracle, _as_inputs(prompt.tokens), tokens), way)


@torch.inference_mode()
def check_rounded(exact, network):
    """Both are networks of one model. The second has another format of weights."""
    # Rounding may send a token to another expert, which moves all the later rows of its text.
    # So the texts are short, and many: the median of seven varies twofold.
    texts = [_WORDS[start : start + 4] for start in range(0, 148, 4)]
    expected, logits = (
        torch.cat([score_alone(one.decoder, text) for text in texts]) for one in (exact, network)
    )
    weights, error = network.ops.weights, float(((logits - expected).std(1) / expected.std(1)).median())
    assert error < ROUNDING[weights], f"{weights.value}: off by {error:.2g} of the logits' spread"
    for name, left in network.decoder._model.named_parameters():
        # Routers and what recurrent layers keep for each channel are narrow.
        if left.dim() > 1 and min(left.shape[-2:]) > 16 and not re.search("vis|image|audio|projector", name):
            raise AssertionError(f"{weights.value}: {name} stays in floats")


def compare(logits, expected, way):
    error = float((logits - expected).abs().max() / expected.std())
    assert error < _TOLERANCE, f"{way}: off by {error:.2g} of the logits' spread"


def _load_as_trained(model, folder):
    """PEFT renames what it loads, and so loses some of what it saved: for Laguna, the shared experts'."""
    adapted, stored = load_with_peft(model, folder), load_file(folder / "adapter_model.safetensors")
    named = {name.replace(".weight", ".default.weight"): one for name, one in stored.items()}
    adapted.load_state_dict(named, strict=False)
    return adapted


def _as_inputs(text):
    return {"input_ids": torch.tensor([text])}


def follow(model, inputs, tokens):
    """The logits of `generate()`, and so of its cache, when it is made to choose these tokens."""
    ids = inputs["input_ids"]
    output = model.generate(
        **{"attention_mask": torch.ones_like(ids), **inputs},
        max_new_tokens=len(tokens),
        do_sample=False,
        num_beams=1,
        eos_token_id=[],
        forced_eos_token_id=None,
        pad_token_id=0,
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - ids.shape[1]]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)
