"""Decides whether the engine can reproduce a call, and runs it there."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from handrail.core.specs import Acceleration
from handrail.engine.meter import Meter
from handrail.engine.models.projection import Adapter
from handrail.patches.accelerate.decoding import Decoding
from handrail.patches.accelerate.imprints import Imprint
from handrail.patches.accelerate.leftovers import trim_heap
from handrail.patches.accelerate.mirror import Mirror, Reflection
from handrail.patches.accelerate.prompts import build_prompts
from handrail.patches.accelerate.reasons import UnfitError
from handrail.patches.accelerate.rehearsal import read_arguments, rehearse
from handrail.patches.accelerate.relay import Job
from handrail.patches.accelerate.survey import Survey, take_survey
from handrail.patches.accelerate.yielding import Yielder, may_yield
from handrail.patches.aliases import Function
from handrail.patches.turns import Turns


@dataclass(frozen=True, slots=True)
class _Run:
    mirror: Mirror
    imprint: Imprint
    job: Job
    streamer: Any
    yielder: Yielder | None
    check_callbacks: Callable[[], None] | None

    @torch.no_grad()
    def __call__(self) -> Tensor:
        job, decoding, relay = self.job, self.job.decoding, self.mirror.relay
        if self.streamer is not None:
            self.streamer.put(decoding.tokens.cpu())
        with relay.entered(job):
            while not decoding.is_finished:
                with self.yielder.away() if self.yielder else nullcontext():
                    relay.wait(job)
                if decoding.calls_back:
                    decoding.judge()
        if self.yielder and not self.mirror.is_private and not self.imprint.is_intact:
            raise RuntimeError("Another request edited the model's weights while generate() was using them.")
        self.mirror.seen.keep(visual for prompt in job.prompts for visual in prompt.visuals)
        if self.streamer is not None:
            self.streamer.end()
        if self.check_callbacks:  # last, or the streamer's reader on another thread would wait for ever
            self.check_callbacks()
        return decoding.tokens.clone()  # no longer an inference tensor, unless the caller's are


class Dispatcher:
    """Only the holder of `lock` may use it, and any thread may run the calls that it has planned."""

    def __init__(
        self, acceleration: Acceleration, turns: Turns, meter: Meter, lock: AbstractContextManager[object]
    ) -> None:
        self._acceleration = acceleration
        self._turns = turns
        self._meter = meter
        self._lock = lock
        self._changed_by_callbacks: WeakSet[Any] = WeakSet()
        self._reflections: WeakKeyDictionary[Any, Reflection] = WeakKeyDictionary()

    @torch.no_grad()
    def pack(self, model: Any) -> str:
        """Returns how the engine holds it."""
        _check_torch_modes()
        return self._reflect(model, take_survey(model)).mirror.description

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
    ) -> Callable[[], Tensor]:
        """Whatever it raises, `generate` can still be called as if this had not been."""
        _check_torch_modes()
        arguments = read_arguments(generate, model, args, kwargs)
        survey = take_survey(model)
        reflection = self._reflect(model, survey)
        mirror = reflection.mirror
        script = rehearse(generate, model, arguments)
        adapters = mirror.adapters.for_rows(survey.lora_layers, len(script.tokens))
        prompts = build_prompts(script, mirror, model.config, adapters, scope)
        yielder = None
        # A call from a callback could not hide what PEFT has hooked to the outer call's model.
        if may_yield(self._turns) and not is_nested:
            hooked = [one.module for one in survey.lora_layers.values() if one.names_by_row is not None]
            yielder = Yielder(self._turns, script.tokens.device, hooked)
        streamer = arguments.get("streamer")
        decoding = Decoding(
            script, streamer, yielder.generator if yielder else None, is_exact=mirror.is_exact
        )
        check = None
        if _runs_users_code([streamer, *script.criteria]):
            if model in self._changed_by_callbacks:
                raise UnfitError("a streamer or a stopping criterion has changed the model during a call")
            if yielder is None:  # otherwise the change may be another request's, which is allowed
                check = partial(self._check_unchanged, model, reflection, adapters)
        return _Run(mirror, reflection.imprint, Job(prompts, decoding), streamer, yielder, check)

    def release_if_moved(self, model: Any) -> None:
        if (reflection := self._reflections.get(model)) and not reflection.imprint.meets(model.parameters()):
            del self._reflections[model]

    def _check_unchanged(self, model: Any, reflection: Reflection, adapters: list[Adapter | None]) -> None:
        """transformers would have applied a callback's change from the next token on."""
        with self._lock:
            with suppress(UnfitError):
                if reflection.shows(survey := take_survey(model)):
                    present = reflection.mirror.adapters.for_rows(survey.lora_layers, len(adapters))
                    if [one and one.digest for one in present] == [one and one.digest for one in adapters]:
                        return
            self._changed_by_callbacks.add(model)
        raise RuntimeError(
            "The model was changed while generate() ran on the engine, which cannot follow that. "
            "From now on, its calls with a streamer or a stopping criterion of your own run on transformers."
        )

    def _reflect(self, model: Any, survey: Survey) -> Reflection:
        if model not in self._reflections or not self._reflections[model].shows(survey):
            self._reflections.pop(model, None)  # first, so that there are never two copies
            self._reflections[model] = Reflection(model, survey, self._acceleration, self._meter)
            trim_heap()
        return self._reflections[model]


def _runs_users_code(callbacks: list[Any]) -> bool:
    return any(one is not None and not type(one).__module__.startswith("transformers.") for one in callbacks)


def _check_torch_modes() -> None:
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack():
        raise UnfitError("the call is being traced")
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise UnfitError("autocast is on")
    if torch.get_default_dtype() is not torch.float32 or torch.get_default_device().type != "cpu":
        raise UnfitError("torch's default type or device has been changed")
