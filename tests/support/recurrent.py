"""Small models with recurrent layers: one for each way in which transformers mixes tokens there."""

import torch

from tests.support.checkpoints import greedy_run, tiny_decoder
from tests.support.engines import assert_same_results

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
MODELS = {
    "qwen3_5_text": HYBRID
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 6,
        "head_dim": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "head_dim": 8},
    "granitemoehybrid": HYBRID
    | {"num_local_experts": 0, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 5, "head_dim": 8}
    | {"shared_intermediate_size": 40, "mamba_chunk_size": 16, "time_step_limit": (0.3, 2.0)},
    "mamba": {"state_size": 5},
}
NEW_TOKENS = 6


def make_model(name, **options):
    options = MODELS[name] | options
    return tiny_decoder(name, attn_implementation="eager", bos_token_id=1, eos_token_id=2, **options)


@torch.inference_mode()
def check(engine, oracles, prompts, count=NEW_TOKENS):
    """Against one pass of transformers over each prompt with its reply."""
    results, expected = greedy_run(engine, prompts, count), []
    for oracle, prompt, (reply, _) in zip(oracles, prompts, results, strict=True):
        logits = oracle(torch.tensor([prompt.tokens + reply[:-1]]), use_cache=False).logits[0, -count:]
        expected.append((logits.argmax(1).tolist(), logits))
    assert_same_results(results, expected)
    return [reply for reply, _ in results]
