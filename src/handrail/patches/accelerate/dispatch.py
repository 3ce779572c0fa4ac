"""Decides whether the engine can reproduce a call, and runs it there."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from handrail.core.runtime import Call
from handrail.core.specs import Acceleration
from handrail.engine.models.projection import Adapter
from handrail.engine.stats import StatsReporter
from handrail.patches.accelerate.decoding import Decoding
from handrail.patches.accelerate.dry_run import prepare_call, read_arguments
from handrail.patches.accelerate.encoders import EncoderDispatcher
from handrail.patches.accelerate.fallback import FallbackError
from handrail.patches.accelerate.fingerprints import TensorFingerprint
from handrail.patches.accelerate.forwards import generates
from handrail.patches.accelerate.modifications import check_torch_modes, runs_users_code
from handrail.patches.accelerate.packed_model import PackCacheEntry, PackedModel
from handrail.patches.accelerate.prompts import build_prompts
from handrail.patches.accelerate.seq2seq import PackedSeq2Seq, Seq2SeqCall, check_seq2seq_call
from handrail.patches.accelerate.shared_engine import GenerateJob
from handrail.patches.accelerate.snapshot import (
    ModelSnapshot,
    check_architecture,
    take_snapshot,
    take_unadapted_snapshot,
)
from handrail.patches.accelerate.weights import check_float32
from handrail.patches.accelerate.yielding import Yielder, may_yield
from handrail.patches.aliases import Function
from handrail.patches.user_code_lock import UserCodeLock
from handrail.system.memory import trim_heap


@dataclass(frozen=True, slots=True)
class _EngineCall:
    packed: PackedModel
    fingerprint: TensorFingerprint
    job: GenerateJob
    streamer: Any
    yielder: Yielder | None
    check_callbacks: Callable[[], None] | None

    @torch.no_grad()
    def __call__(self, calls: Sequence[Call]) -> Tensor:
        """`calls` are the requests that it is made for."""
        job, decoding, shared_engine = self.job, self.job.decoding, self.packed.shared_engine
        if self.streamer is not None:
            self.streamer.put(decoding.tokens.cpu())
        with shared_engine.entered(job, calls):
            while not decoding.is_finished:
                with self.yielder.away() if self.yielder else nullcontext():
                    shared_engine.wait(job)
                if decoding.calls_back:
                    decoding.call_back()
        if self.yielder and not self.packed.is_private and not self.fingerprint.is_intact:
            raise RuntimeError("Another request edited the model's weights while generate() was using them.")
        self.packed.vision_cache.keep(visual for prompt in job.prompts for visual in prompt.visuals)
        if self.streamer is not None:
            self.streamer.end()
        if self.check_callbacks:  # last, or the streamer's reader on another thread would wait for ever
            self.check_callbacks()
        return decoding.tokens.clone()  # no longer an inference tensor, unless the caller's are


class Dispatcher:
    """Only the holder of `lock` may use it, and any thread may run the calls that it has planned."""

    def __init__(
        self,
        acceleration: Acceleration,
        code_lock: UserCodeLock,
        stats: StatsReporter,
        lock: AbstractContextManager[object],
    ) -> None:
        self._acceleration = acceleration
        self._code_lock = code_lock
        self._stats = stats
        self._lock = lock
        self._changed_by_callbacks: WeakSet[Any] = WeakSet()
        self._entries: WeakKeyDictionary[Any, PackCacheEntry[Any]] = WeakKeyDictionary()
        self.encoders = EncoderDispatcher(acceleration.options.weights, lock)

    @torch.no_grad()
    def pack(self, model: Any) -> str:
        """Returns how the engine holds it."""
        if not generates(model):
            return self.encoders.pack(model)
        _check_model(model)
        take = take_unadapted_snapshot if model.config.is_encoder_decoder else take_snapshot
        return str(self._find_or_pack(model, take(model)).packed.description)

    @torch.no_grad()
    def plan(
        self,
        generate: Function,
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scope: str | None,
        *,
        is_nested: bool,
    ) -> Callable[[Sequence[Call]], Any]:
        """Whatever it raises, `generate` can still be called as if this had not been."""
        _check_model(model)
        # A call from a callback could not hide what PEFT has hooked to the outer call's model.
        yields = may_yield(self._code_lock) and not is_nested
        if model.config.is_encoder_decoder:
            check_seq2seq_call(model, args, kwargs)
            seq2seq = self._find_or_pack(model, take_unadapted_snapshot(model)).packed
            away = Yielder(self._code_lock, model.device, []) if yields else None
            return Seq2SeqCall(seq2seq, generate, model, args, kwargs, away)
        arguments = read_arguments(generate, model, args, kwargs)
        snapshot = take_snapshot(model)
        entry = self._find_or_pack(model, snapshot)
        packed: PackedModel = entry.packed
        tower = packed.engine.network.encoder
        prepared = prepare_call(generate, model, arguments, tower.inputs if tower else frozenset())
        adapters = packed.adapters.for_rows(snapshot.lora_layers, len(prepared.tokens))
        prompts = build_prompts(prepared, packed, adapters, scope)
        yielder = None
        if yields:
            hooked = [one.module for one in snapshot.lora_layers.values() if one.names_by_row is not None]
            yielder = Yielder(self._code_lock, prepared.tokens.device, hooked)
        streamer = arguments.get("streamer")
        decoding = Decoding(
            prepared, streamer, yielder.generator if yielder else None, is_exact=packed.is_exact
        )
        check = None
        if runs_users_code([streamer, *prepared.criteria]):
            if model in self._changed_by_callbacks:
                raise FallbackError("a streamer or a stopping criterion has changed the model during a call")
            if yielder is None:  # otherwise the change may be another request's, which is allowed
                check = partial(self._check_unchanged, model, entry, adapters)
        return _EngineCall(
            packed, entry.fingerprint, GenerateJob(prompts, decoding), streamer, yielder, check
        )

    def release_if_moved(self, model: Any) -> None:
        self.encoders.release_if_moved(model)
        if (entry := self._entries.get(model)) and not entry.fingerprint.meets(model.parameters()):
            del self._entries[model]

    def _check_unchanged(
        self, model: Any, entry: PackCacheEntry[PackedModel], adapters: list[Adapter | None]
    ) -> None:
        """transformers would have applied a callback's change from the next token on."""
        with self._lock:
            with suppress(FallbackError):
                if entry.matches(snapshot := take_snapshot(model)):
                    present = entry.packed.adapters.for_rows(snapshot.lora_layers, len(adapters))
                    if [one and one.digest for one in present] == [one and one.digest for one in adapters]:
                        return
            self._changed_by_callbacks.add(model)
        raise RuntimeError(
            "The model was changed while generate() ran on the engine, which cannot follow that. "
            "From now on, its calls with a streamer or a stopping criterion of your own run on transformers."
        )

    def _find_or_pack(self, model: Any, snapshot: ModelSnapshot) -> PackCacheEntry[Any]:
        if model not in self._entries or not self._entries[model].matches(snapshot):
            self._entries.pop(model, None)  # first, so that there are never two copies
            self._entries[model] = PackCacheEntry(snapshot, lambda _: self._build(model, snapshot))
            trim_heap()
        return self._entries[model]

    def _build(self, model: Any, snapshot: ModelSnapshot) -> PackedModel | PackedSeq2Seq:
        if model.config.is_encoder_decoder:
            return PackedSeq2Seq(model, snapshot, self._acceleration.options.weights)
        return PackedModel(model, snapshot, self._acceleration, self._stats)


def _check_model(model: Any) -> None:
    """What can be told without a look at its modules."""
    check_torch_modes()
    check_architecture(model)
    if model.config.is_encoder_decoder:
        check_float32(model)
