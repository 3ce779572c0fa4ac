"""Compares a causal model on the engine with transformers."""

from random import Random

import torch

from handrail.engine.engine import Engine, Prompt
from handrail.engine.scheduler import SchedulerCapacity
from tests.support.checkpoints import greedy_run

_NEW_TOKENS = 5
_TOLERANCE = 1e-3  # of the logits' spread
_ROOMY = SchedulerCapacity(block_count=16, step_tokens=256)
_CRAMPED = SchedulerCapacity(block_count=4, step_tokens=17)  # it also preempts


@torch.inference_mode()
def check_text(model, network):
    """Raises AssertionError. The lengths lie before, across and after the tiny configs' thresholds."""
    words = Random(0).choices(range(3, 98), k=150)
    texts = [words[:70], words[70:71], words[:38], words[:34] + words[100:120]]
    roomy = Engine(network, _ROOMY)
    runs = {
        "alone": (roomy, texts[:1]),
        "cached": (roomy, texts[::3]),
        "batched": (Engine(network, _ROOMY), texts),
        "chunked": (Engine(network, _CRAMPED), texts),
    }
    expected = {}
    for way, (engine, chosen) in runs.items():
        results = greedy_run(engine, [Prompt(text) for text in chosen], _NEW_TOKENS)
        for text, (tokens, logits) in zip(chosen, results, strict=True):
            if (whole := (*text, *tokens)) not in expected:
                expected[whole] = _follow(model, text, tokens)
            error = float((logits - expected[whole]).abs().max() / expected[whole].std())
            assert error < _TOLERANCE, f"{way}, {len(text)} tokens: off by {error:.2g} of the logits' spread"


def _follow(model, text, tokens):
    """The logits of `generate()`, and so of its cache, when it is made to choose these tokens."""
    ids = torch.tensor([text])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=len(tokens),
        do_sample=False,
        num_beams=1,
        eos_token_id=[],
        forced_eos_token_id=None,
        pad_token_id=0,
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - len(text)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)
