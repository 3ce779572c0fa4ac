"""The threads around the engine.

OpenMP keeps a team of threads for every thread that has computed, and once there are more of those than
cores it puts them to sleep between kernels, which slows decoding severalfold. So one thread both loads
and steps the engine, and each request is prepared on a thread that ends with its team.
"""

import gc
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Call, Front, Runtime
from handrail.core.specs import EngineSpec
from handrail.engine.budget import check_memory, divide_cache
from handrail.engine.checkpoint_files import check_remote_code, has_template, read_config, read_json
from handrail.engine.engine import Engine, capacity_within, check_length
from handrail.engine.loader import load_drafting, load_network
from handrail.engine.models import check_architecture
from handrail.engine.models.bitsandbytes import check_quantisation
from handrail.engine.models.checkpoint import Config
from handrail.engine.models.projection import Adapter
from handrail.engine.ops import choose_ops, describe_ops
from handrail.engine.ops.devices import find_device
from handrail.engine.stats import StatsReporter
from handrail.engine.vision_cache import VisionCache
from handrail.media.decoders import Decoders
from handrail.targets.remote_code import trusts_remote_code
from handrail.worker.runtimes.generate.adapters import AdapterRegistry, adapter_folders, read_adapter
from handrail.worker.runtimes.generate.base import GenerationRuntime
from handrail.worker.runtimes.generate.downloads import Downloads
from handrail.worker.runtimes.generate.engine_loop import EngineJob, EngineLoop
from handrail.worker.runtimes.generate.preparation import RequestGroups
from handrail.worker.runtimes.generate.processors import load_processor
from handrail.worker.runtimes.generate.prompts import PromptBuilder, PromptVisual
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import (
    has_generation_config,
    read_defaults,
    unimplemented_options,
)
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder


class _BeyondEngineError(Exception):
    """The checkpoint may be sound, but the engine would not compute it faithfully."""


@contextmanager
def _within_the_engine() -> Iterator[None]:
    try:
        yield
    except HandrailError as error:
        if error.code is not ErrorCode.UNSUPPORTED:
            raise
        raise _BeyondEngineError(error.message[0].lower() + error.message[1:].removesuffix(".")) from None


@dataclass(frozen=True, slots=True)
class _EngineVariant:
    adapter: Adapter | None
    text: TextEncoder
    prompts: PromptBuilder
    replies: ReplyFactory


class EngineRuntime(GenerationRuntime):
    """Build it on the thread that will call `run`."""

    _adapters: AdapterRegistry[_EngineVariant]

    def __init__(self, spec: EngineSpec, stats: StatsReporter) -> None:
        folder = Path(spec.folder)
        downloads = Downloads(spec.options.fetching)
        check_remote_code(folder)
        with _within_the_engine():
            check_architecture(stored := read_json(folder / "config.json"))
            if "AutoModel" in str(stored.get("auto_map")) and trusts_remote_code():
                raise _BeyondEngineError("its model is remote code")
            config = read_config(folder)
            self._engine, vision_cache, self.details = _load_engine(spec, config)
        network = self._engine.network
        context_tokens, self._remedy = _measure_context(self._engine, spec.limits.max_total_tokens)
        self.details["context"] = f"{context_tokens} tokens{self._remedy}"
        self._decoders = Decoders(spec.limits)
        sees = network.encoder is not None
        text = TextEncoder(load_processor(folder, sees=sees), context_tokens, sees=sees)
        self._tokenizers = Tokenizers(folder, text, read_defaults(folder, config), context_tokens)
        self._prompts = PromptBuilder(text, self._engine, self._decoders, vision_cache, downloads)
        replies = self._tokenizers.replies_for(
            self._tokenizers.defaults, text, network.decoder.vocabulary_size
        )
        self._adapters = AdapterRegistry(
            spec, _EngineVariant(None, text, self._prompts, replies), self._adapt
        )
        self.details["reads"] = self._name_inputs()
        self._loop = EngineLoop(self._engine, stats)
        self._groups = RequestGroups()
        self._stopped = threading.Event()

    def run(self) -> None:
        try:
            if self._engine.network.encoder is not None:
                self._decoders.start()
            self._loop.run()
        finally:
            self._decoders.close()
            self._stopped.set()

    def close(self) -> None:
        self._loop.stop()
        self._stopped.wait()

    def _adapt(self, folder: Path) -> _EngineVariant:
        tokenizers, network = self._tokenizers, self._engine.network
        text = tokenizers.encoder_of(folder)
        defaults = tokenizers.defaults_of(folder, text, refuses_unimplemented=True)
        adapter = read_adapter(folder, network, tokenizers.count_own_tokens(text))
        replies = tokenizers.replies_for(defaults, text, network.decoder.count_vocabulary(adapter))
        return _EngineVariant(adapter, text, self._prompts.with_text(text), replies)

    def _generate(self, call: Call) -> None:
        preparation = self._groups.join(call, lambda: call.cancelled)
        request = preparation.request
        with ExitStack() as held:
            variant = self._adapters.find(request.adapter)
            prompt = variant.prompts.build(preparation, variant.adapter, held)
            check_length(len(prompt.tokens), variant.text.context_tokens)
            self._engine.check(prompt.tokens, variant.adapter)
            job = EngineJob(prompt, variant.replies.open(call, request, prompt.tokens))
            self._loop.submit(job, held.pop_all().close)


def _load_engine(
    spec: EngineSpec, config: Config
) -> tuple[Engine, VisionCache[PromptVisual], dict[str, str]]:
    folder, options = Path(spec.folder), spec.options
    for one in (folder, *filter(has_generation_config, adapter_folders(spec))):
        if missing := unimplemented_options(one):
            owner = "this model's" if one is folder else "an adapter's"
            raise _BeyondEngineError(f"the engine does not implement {owner} {', '.join(missing)}")
    is_quantised = check_quantisation(config)
    ops = choose_ops(options.weights, options.device, stored_quantised=is_quantised)
    check_memory(folder, "engine", ops.weights, find_device(options.device), options.draft_model)
    drafting = load_drafting(options, config, options.device)
    network = load_network(folder, config, ops, options)
    kv_bytes, vision_bytes = divide_cache(options.cache_bytes, network, drafting)
    engine = Engine(network, capacity_within(kv_bytes, network, drafting), drafting)
    details = describe_ops(ops, stored_quantised=is_quantised)
    if options.draft_model:
        details["draft"] = "lookup and a model"
    return engine, VisionCache(vision_bytes), details


def _measure_context(engine: Engine, max_total_tokens: int | None) -> tuple[int, str]:
    """With the words that name the flag, if one makes it shorter than the model's own."""
    held, whole = engine.context_tokens, engine.network.decoder.context_tokens
    if max_total_tokens and max_total_tokens < held:
        return max_total_tokens, " (--max-total-tokens)"
    return held, f" (a larger --cache-memory allows up to {whole})" if held < whole else ""


def load_generator(spec: EngineSpec, front: Front | None = None) -> Runtime:
    runtime = _load_engine_or_fallback(spec, front)
    runtime.details["device"] = str(find_device(spec.options.device))
    if not any(map(has_template, (Path(spec.folder), *adapter_folders(spec)))):
        runtime.details["chat"] = "no template"
    return runtime


def _load_engine_or_fallback(spec: EngineSpec, front: Front | None) -> Runtime:
    try:
        return _start_engine(spec, StatsReporter(front.tell if front else None))
    except _BeyondEngineError as error:
        reason = str(error)
    gc.collect()  # the error's frames hold whatever had been loaded
    from handrail.worker.runtimes.generate.fallback.runtime import load_fallback

    return load_fallback(spec, reason)


def _start_engine(spec: EngineSpec, stats: StatsReporter) -> EngineRuntime:
    loaded: Future[EngineRuntime] = Future()
    threading.Thread(target=_load_and_run, args=(spec, stats, loaded), name="engine", daemon=True).start()
    return loaded.result()


def _load_and_run(spec: EngineSpec, stats: StatsReporter, loaded: Future[EngineRuntime]) -> None:
    try:
        runtime = EngineRuntime(spec, stats)
    except Exception as error:
        loaded.set_exception(error)
        return
    loaded.set_result(runtime)
    try:
        runtime.run()
    except Exception:
        # With no engine thread every request would hang. A dead worker is noticed, and restarted.
        logging.getLogger("handrail").exception("The engine stopped.")
        os._exit(1)
