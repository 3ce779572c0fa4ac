"""The threads around a transformers model: one owns it, and each call has another that awaits its turn."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from handrail.core import limits
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.core.owner import Owner
from handrail.core.phases import Phase
from handrail.core.runtime import Call, Runtime
from handrail.core.specs import EngineSpec
from handrail.engine.ops.devices import is_broken
from handrail.inputs.generation import media_of
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.base import GenerationRuntime
from handrail.worker.runtimes.generate.fallback.adapters import adapt_model
from handrail.worker.runtimes.generate.fallback.architecture import measure_context, read_architecture
from handrail.worker.runtimes.generate.fallback.generation import FallbackJob, generate
from handrail.worker.runtimes.generate.fallback.generation_config import GenerationOptions
from handrail.worker.runtimes.generate.fallback.loading import check_options, load_model
from handrail.worker.runtimes.generate.fallback.variants import FallbackVariant, read_generation_config
from handrail.worker.runtimes.generate.media_processor import MediaProcessor
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.processors import load_processor
from handrail.worker.runtimes.generate.replies.defaults import GenerationDefaults, read_defaults
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder
from handrail.worker.runtimes.generate.turns import FairSlots

_REQUESTS_WITH_PIXELS = 2  # one that runs, and the next


def load_fallback(spec: EngineSpec, reason: str) -> Runtime:
    """`reason` completes the notice "transformers, as ..."."""
    thread = ThreadPoolExecutor(1, "model")
    try:
        return thread.submit(FallbackRuntime, spec, reason, thread).result()
    except BaseException:
        thread.shutdown(wait=False)
        raise


class FallbackRuntime(GenerationRuntime[FallbackVariant]):
    """Build it on `thread`, so that a single team of OpenMP threads does all of the model's work."""

    def __init__(self, spec: EngineSpec, reason: str, thread: ThreadPoolExecutor) -> None:
        folder = Path(spec.folder)
        architecture = read_architecture(folder)
        check_options(spec.options, reason)
        context = measure_context(folder, architecture.config, spec.limits.max_total_tokens)
        sees = architecture.sees
        text = TextEncoder(load_processor(folder, sees=sees), context.prompt_tokens, sees=sees)
        self._model, details = load_model(folder, architecture, spec.options)
        self._options = GenerationOptions(self._model)
        self._reader = PixelReader(spec.options.fetching, Decoders(spec.limits), _REQUESTS_WITH_PIXELS)
        self._thread = thread
        self._turns = FairSlots(1)
        self._closing = False
        defaults = read_defaults(folder, architecture.config.to_dict() | self._options.facts)
        details["ops"] = f"transformers, as {reason}"
        super().__init__(spec, Tokenizers(folder, text, defaults, context), details)

    def close(self) -> None:
        self._closing = True
        self._thread.shutdown()
        self._reader.decoders.close()

    def _load_variant(
        self, folder: Path | None, text: TextEncoder, defaults: GenerationDefaults
    ) -> FallbackVariant:
        model, options = self._model, self._options
        if folder:
            model = adapt_model(model, folder, self._tokenizers.count_own_tokens(text))
            model.generation_config = read_generation_config(folder, options.stored)
            model.generation_config.eos_token_id = sorted(defaults.end_tokens) or None
            options = GenerationOptions(model)
        if folder and text is self._base.text:
            media = self._base.media  # it holds a copy of the tokenizer
        else:
            media = MediaProcessor(text.processor, self._reader) if text.sees else None
        replies = self._tokenizers.replies_for(defaults, text, options.logit_count)
        return FallbackVariant(model, options, text, media, replies)

    def _load_adapter(self, call: Call, name: str, folder: str) -> None:
        self._run_in_turn(call, Owner(call.scope, call), lambda: self._adapters.load(name, folder))

    def _generate(self, call: Call) -> None:
        preparation = self._groups.join(call, is_unwanted := partial(self._is_unwanted, call))
        request, owner = preparation.request, preparation.owner
        variant = self._adapters.find(request.adapter)
        with ExitStack() as held:
            call.enter(Phase.MEDIA if media_of(request) else Phase.PREPARE)
            inputs = variant.build_inputs(preparation, self._context, held)
            call.enter(Phase.PREPARE)
            del preparation  # with the files that it has fetched
            held.callback(inputs.clear)  # before its pixel slot is another's
            tokens = inputs["input_ids"][0].tolist()
            variant.options.check(request)
            reply = variant.replies.open(call, request, tokens)
            if reply.scores_prompt:
                _check_scorable(len(tokens), variant.options.logit_count)
            call.enter(Phase.QUEUE)
            reply.begin()
            job = FallbackJob(request, inputs, reply)
            self._run_in_turn(call, owner, lambda: generate(variant.model, variant.options, job, is_unwanted))
        self._check_wanted(call)

    def _run_in_turn(self, call: Call, owner: Owner, work: Callable[[], None]) -> None:
        try:
            with self._turns.hold(owner, lambda: call.cancelled):
                self._check_wanted(call)
                self._thread.submit(work).result()
        except torch.OutOfMemoryError:
            raise HandrailError(
                "The GPU ran out of memory for this request.", ErrorCode.UNAVAILABLE
            ) from None
        except Exception:
            if is_broken(self._model.device):  # every later request would fail; a dead worker is restarted
                logging.getLogger("handrail").exception("The GPU has failed.")
                os._exit(1)
            raise

    def _is_unwanted(self, call: Call) -> bool:
        return call.cancelled or self._closing

    def _check_wanted(self, call: Call) -> None:
        if call.cancelled:
            raise cancelled_error()
        if self._closing:
            raise HandrailError("The model is shutting down.", ErrorCode.UNAVAILABLE)


def _check_scorable(prompt_tokens: int, logit_count: int) -> None:
    if prompt_tokens > (most := limits.MAX_FALLBACK_PROMPT_LOGITS // logit_count):
        message = f"This model gives log-probabilities for a prompt of at most {most} tokens."
        raise HandrailError(message, ErrorCode.TOO_LARGE)
