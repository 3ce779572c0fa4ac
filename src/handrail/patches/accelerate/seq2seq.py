"""Runs an encoder-decoder's `generate` over the engine. transformers keeps the search, and so its meaning."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from handrail.core.errors import HandrailError
from handrail.core.runtime import Call
from handrail.core.specs import Weights
from handrail.engine.seq2seq import Seq2SeqEngine
from handrail.patches.accelerate.fallback import FallbackError, reason_for_call
from handrail.patches.accelerate.modifications import runs_users_code
from handrail.patches.accelerate.snapshot import ModelSnapshot, check_against_config
from handrail.patches.accelerate.weights import choose_copying_ops
from handrail.patches.accelerate.yielding import Yielder
from handrail.patches.aliases import Function

_EXTRA_OUTPUTS = ("return_dict_in_generate", "output_attentions", "output_hidden_states")
_CALLBACKS = ("streamer", "prefix_allowed_tokens_fn", "monitor_progress", "custom_generate")
# Below both, the checksum of the weights takes longer than the engine saves.
_FEW_NEW_TOKENS, _FEW_SOURCE_TOKENS = 3, 64


class PackedSeq2Seq:
    def __init__(self, model: Any, snapshot: ModelSnapshot, weights: Weights) -> None:
        ops = choose_copying_ops(weights, snapshot)
        check_against_config(model, snapshot.structure)
        self.engine = Seq2SeqEngine(model, ops)
        self.description = f"{ops.weights.value} weights, {ops.description}"


@dataclass(frozen=True, slots=True)
class Seq2SeqCall:
    packed: PackedSeq2Seq
    generate: Function
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    yielder: Yielder | None

    def __call__(self, calls: Sequence[Call]) -> Any:
        """The engine may refuse a call only now, as transformers works out what it is asked."""
        waiting: Callable[[], Any] = self.yielder.away if self.yielder else nullcontext
        random_state = torch.get_rng_state()
        try:
            return self.generate(self.packed.engine.stand_in(self.model, waiting), *self.args, **self.kwargs)
        except HandrailError as error:
            torch.set_rng_state(random_state)
            raise FallbackError(reason_for_call(error)) from error


def check_seq2seq_call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuses what could not be begun again on transformers, or only after much work."""
    if len(args) > 1:
        raise FallbackError("an option is given by position")
    configs = [kwargs.get("generation_config"), model.generation_config]

    def option(name: str) -> Any:
        values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    if name := next(filter(option, _EXTRA_OUTPUTS), None):
        raise FallbackError(f"the engine does not take '{name}'")
    listed = [one for name in ("logits_processor", "stopping_criteria") for one in kwargs.get(name) or ()]
    if runs_users_code([*listed, *map(kwargs.get, _CALLBACKS)]):  # it might change the model meanwhile
        raise FallbackError("the engine does not call your own code between an encoder-decoder's steps")
    sources = args[0] if args else kwargs.get(model.main_input_name, ())
    is_brief = option("max_new_tokens") in range(_FEW_NEW_TOKENS) and model.main_input_name == "input_ids"
    if is_brief and sum(map(len, sources)) < _FEW_SOURCE_TOKENS:
        raise FallbackError("a call as small as this one is faster there")
    conditions = option("condition_on_prev_tokens") and len(sources) > 1
    if conditions or kwargs.get("decoder_attention_mask") is not None:
        raise FallbackError("the engine does not take padding in the decoder's prompt")
