"""The threads around a transformers model: one owns it, and each call has another that awaits its turn."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from handrail.core import limits
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Call, Runtime
from handrail.core.specs import EngineSpec
from handrail.media.decoders import Decoders
from handrail.worker.runtimes.generate.adapters import AdapterRegistry
from handrail.worker.runtimes.generate.base import GenerationRuntime
from handrail.worker.runtimes.generate.fallback.adapters import without_adapter
from handrail.worker.runtimes.generate.fallback.architecture import measure_context, read_architecture
from handrail.worker.runtimes.generate.fallback.generation import FallbackJob, generate
from handrail.worker.runtimes.generate.fallback.generation_config import GenerationOptions
from handrail.worker.runtimes.generate.fallback.loading import check_options, load_model
from handrail.worker.runtimes.generate.fallback.prompts import InputBuilder
from handrail.worker.runtimes.generate.fallback.variants import FallbackVariant, adapt_variant
from handrail.worker.runtimes.generate.preparation import RequestGroups
from handrail.worker.runtimes.generate.processors import load_processor
from handrail.worker.runtimes.generate.replies.defaults import read_defaults
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder

_POLL_S = 0.1


def load_fallback(spec: EngineSpec, reason: str) -> Runtime:
    """`reason` completes the notice "transformers, as ..."."""
    owner = ThreadPoolExecutor(1, "model")
    try:
        return owner.submit(FallbackRuntime, spec, reason, owner).result()
    except BaseException:
        owner.shutdown(wait=False)
        raise


class FallbackRuntime(GenerationRuntime):
    """Build it on `owner`'s thread, so that a single team of OpenMP threads does all of the model's work."""

    _adapters: AdapterRegistry[FallbackVariant]

    def __init__(self, spec: EngineSpec, reason: str, owner: ThreadPoolExecutor) -> None:
        folder = Path(spec.folder)
        architecture = read_architecture(folder)
        check_options(spec.options, reason)
        context = measure_context(folder, architecture.config, spec.limits.max_total_tokens)
        self._remedy = context.remedy
        sees = architecture.sees
        text = TextEncoder(load_processor(folder, sees=sees), context.prompt_tokens, sees=sees)
        with without_adapter(folder) as plain:
            model, weights = load_model(plain, architecture, spec.options)
        options = GenerationOptions(model)
        self._decoders = Decoders(spec.limits) if sees else None
        embedding_count = len(model.get_input_embeddings().weight)
        prompts = InputBuilder(text, context, embedding_count, self._decoders, spec.options.fetching)
        config = architecture.config.to_dict() | options.facts
        defaults = read_defaults(folder, config, refuses_unimplemented=False)
        tokenizers = Tokenizers(
            folder, text, defaults, context.reply_tokens, separate_prompt=context.separate_prompt
        )
        replies = tokenizers.replies_for(defaults, text, options.logit_count)
        base = FallbackVariant(model, options, text, prompts, replies)
        self._adapters = AdapterRegistry(spec, base, partial(adapt_variant, base, tokenizers))
        self._groups = RequestGroups()
        self._owner = owner
        self._closing = False
        self.details = {
            "weights": weights,
            "ops": f"transformers, as {reason}",
            "context": f"{context.prompt_tokens} tokens{context.remedy}",
            "reads": self._name_inputs(),
        }

    def close(self) -> None:
        self._closing = True
        self._owner.shutdown()
        if self._decoders:
            self._decoders.close()

    def _load_adapter(self, call: Call, name: str, folder: str) -> None:
        self._run_on_owner(call, lambda: self._adapters.load(name, folder))

    def _generate(self, call: Call) -> None:
        preparation = self._groups.join(call, is_unwanted := partial(self._is_unwanted, call))
        request = preparation.request
        variant = self._adapters.find(request.adapter)
        with ExitStack() as held:
            inputs = variant.prompts.build(preparation, held)
            del preparation  # with the files that it has fetched
            held.callback(inputs.clear)  # a cancelled job stays in the queue until its turn
            tokens = inputs["input_ids"][0].tolist()
            request = variant.options.complete(request, len(tokens))
            reply = variant.replies.open(call, request, tokens)
            if reply.scores_prompt:
                _check_scorable(len(tokens), variant.options.logit_count)
            reply.begin()
            job = FallbackJob(request, inputs, reply)
            self._run_on_owner(call, lambda: generate(variant.model, variant.options, job, is_unwanted))
        self._check_wanted(call)

    def _run_on_owner(self, call: Call, work: Callable[[], None]) -> None:
        self._check_wanted(call)
        turn = self._owner.submit(work)
        while not wait([turn], _POLL_S).done:
            if self._is_unwanted(call) and turn.cancel():
                self._check_wanted(call)
        turn.result()

    def _is_unwanted(self, call: Call) -> bool:
        return call.cancelled or self._closing

    def _check_wanted(self, call: Call) -> None:
        if call.cancelled:
            raise HandrailError("The request was cancelled.", ErrorCode.CANCELLED)
        if self._closing:
            raise HandrailError("The model is shutting down.", ErrorCode.UNAVAILABLE)


def _check_scorable(prompt_tokens: int, logit_count: int) -> None:
    if prompt_tokens > (most := limits.MAX_FALLBACK_PROMPT_LOGITS // logit_count):
        message = f"This model gives log-probabilities for a prompt of at most {most} tokens."
        raise HandrailError(message, ErrorCode.TOO_LARGE)
