"""The options of a generation config that only transformers' generate() applies."""

from collections.abc import Mapping

# Options that would change the tokens, each with the value at which it does nothing.
NOT_IMPLEMENTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "suppress_tokens": [],
    "token_healing": False,
    "top_h": None,
    "watermarking_config": None,
}


def list_unimplemented(stored: Mapping[str, object]) -> str:
    """Those that are on, with their values."""
    names = [name for name, neutral in NOT_IMPLEMENTED.items() if stored.get(name) not in (None, neutral)]
    return ", ".join(f"{name} ({stored[name]!r})" for name in names)
