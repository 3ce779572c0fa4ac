"""Decides whether the engine can reproduce an encoder's call, and faster, and runs it there."""

import inspect
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache

from handrail.core.specs import Weights
from handrail.engine.encoders import Encoder, build_encoder
from handrail.patches.accelerate.break_even import find_break_even, sample_inputs
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.modifications import check_torch_modes
from handrail.patches.accelerate.packed_model import PackCacheEntry
from handrail.patches.accelerate.padding import is_pooled
from handrail.patches.accelerate.snapshot import ModelSnapshot, check_against_config, take_unadapted_snapshot
from handrail.patches.accelerate.weights import check_float32, choose_copying_ops
from handrail.patches.aliases import Function
from handrail.system.memory import trim_heap

_MOST_REPACKS = 2
# A model that is refused is left alone for so many times as long as the look at it took.
_PAUSE_FACTOR, _LONGEST_PAUSE_S = 100, 10.0
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


@dataclass(frozen=True, slots=True)
class PackedEncoder:
    encoder: Encoder
    smallest_call: int  # in values of the main input
    keeps_cache: bool
    description: str


@dataclass(slots=True)
class _EncoderState:
    entry: PackCacheEntry[PackedEncoder] | None = None
    smallest_call: int = 0
    changes: int = 0
    refusal: str = ""
    refused_until: float = 0.0  # on the monotonic clock


class EncoderDispatcher:
    """Any thread may use it. The checks go from the cheapest up, so that a fallback costs next to nothing."""

    def __init__(self, weights: Weights, lock: AbstractContextManager[object]) -> None:
        self._weights = weights
        self._lock = lock
        self._states: WeakKeyDictionary[Any, _EncoderState] = WeakKeyDictionary()

    def pack(self, model: Any) -> str:
        """Returns how the engine holds it."""
        check_torch_modes()
        return self._find_or_pack(model, math.inf).description

    def run(
        self, forward: Function, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], reader: Any
    ) -> Any:
        """Whatever it raises, `forward` can still be called as if this had not been."""
        check_torch_modes()
        if torch.is_grad_enabled():
            raise FallbackError("gradients are on; call it under torch.no_grad()")
        arguments = dict(zip(_positional_names(forward), args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            raise FallbackError("its arguments do not fit its signature")
        for name in _EXTRA_OUTPUTS:
            if _option(model, arguments, name):
                raise FallbackError(f"the engine does not give '{name}'")
        if not isinstance(main := arguments.get(model.main_input_name), Tensor):
            raise FallbackError(f"it is not given '{model.main_input_name}'")
        packed = self._find_or_pack(model, main.numel())
        mask = arguments.get("attention_mask")
        is_cached = packed.keeps_cache and _option(model, arguments, "use_cache")
        is_padded = mask is not None and not mask.all()
        pools = (is_cached or is_padded) and is_pooled(reader, model, mask)
        if is_cached and not pools:
            raise FallbackError("the engine does not give a cache; pass use_cache=False")
        if is_cached:
            arguments["use_cache"] = False
        return packed.encoder.call(arguments, computes_padding=is_padded and not pools)

    def release_if_moved(self, model: Any) -> None:
        state = self._states.get(model)
        if state and state.entry and not state.entry.fingerprint.meets(model.parameters()):
            del self._states[model]

    def _find_or_pack(self, model: Any, size: float) -> PackedEncoder:
        check_float32(model)
        with self._lock:
            state = self._states.setdefault(model, _EncoderState())
            if (began := time.monotonic()) < state.refused_until:
                raise FallbackError(state.refusal)
            if size >= state.smallest_call:
                try:
                    packed = self._check_or_pack(model, state)
                except FallbackError as error:
                    now, state.refusal = time.monotonic(), str(error)
                    pause_s = min(_PAUSE_FACTOR * (now - began), _LONGEST_PAUSE_S)
                    state.refused_until = math.inf if state.changes > _MOST_REPACKS else now + pause_s
                    raise
                state.smallest_call = packed.smallest_call
                if size >= packed.smallest_call:
                    return packed
        raise FallbackError("a call as small as this one is faster there")

    def _check_or_pack(self, model: Any, state: _EncoderState) -> PackedEncoder:
        snapshot = take_unadapted_snapshot(model)
        if state.entry is None:
            build = partial(_pack, model, snapshot, self._weights)
            with torch.inference_mode(False), torch.no_grad():
                state.entry = PackCacheEntry(snapshot, build, read_live=_token_tables(model))
            trim_heap()
        elif not state.entry.matches(snapshot):
            state.entry = None
            state.changes += 1
            how = (
                "keeps changing" if state.changes > _MOST_REPACKS else "has changed, and will be packed again"
            )
            raise FallbackError(f"the model {how}")
        return state.entry.packed


def _pack(
    model: Any, snapshot: ModelSnapshot, weights: Weights, matches: Callable[[ModelSnapshot], bool]
) -> PackedEncoder:
    samples = list(sample_inputs(model))
    ops = choose_copying_ops(weights, snapshot)
    check_against_config(model, snapshot.structure)
    encoder = build_encoder(model, ops)
    outputs = model.forward(**samples[0], return_dict=True).values()
    keeps_cache = any(isinstance(one, Cache) for one in outputs)
    options = {"use_cache": False} if keeps_cache else {}

    def ours(sample: dict[str, Tensor]) -> None:
        matches(take_unadapted_snapshot(model))
        encoder.call(sample | options, computes_padding=False)

    smallest = find_break_even(samples, lambda sample: model.forward(**sample, **options), ours)
    sizes = f", for calls of {smallest} tokens or more" if "input_ids" in samples[0] else ""
    return PackedEncoder(
        encoder, smallest, keeps_cache, f"{ops.weights.value} weights, {ops.description}{sizes}"
    )


def _token_tables(model: Any) -> list[Tensor]:
    """The engine reads the live one, and it is often half of the weights."""
    return [model.get_input_embeddings().weight] if model.main_input_name == "input_ids" else []


def _option(model: Any, arguments: dict[str, Any], name: str) -> Any:
    given = arguments.get(name)
    return getattr(model.config, name, False) if given is None else given


@cache
def _positional_names(forward: Function) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
