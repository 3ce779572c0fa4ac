"""The threads around the engine.

OpenMP keeps a team of threads for every thread that has computed, and once there are more of those than
cores it puts them to sleep between kernels, which slows decoding severalfold. So one thread both loads
and steps the engine, and each request is prepared on a thread that ends with its team.
"""

import gc
import logging
import os
import re
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.phases import Phase
from handrail.core.runtime import Call, Front, Runtime
from handrail.core.specs import EngineSpec
from handrail.engine.budget import check_memory, divide_cache, refusing_overflow
from handrail.engine.checkpoint_files import check_remote_code, has_template, read_config, read_json
from handrail.engine.engine import Engine, capacity_within, check_length
from handrail.engine.loader import load_drafting, load_network
from handrail.engine.models import check_architecture, has_fused_layers
from handrail.engine.models.checkpoint import Config, unsupported
from handrail.engine.models.pictures import takes_features
from handrail.engine.models.projection import Adapter
from handrail.engine.models.quantised import check_quantisation
from handrail.engine.ops import choose_ops, describe_ops
from handrail.engine.ops.devices import find_device
from handrail.engine.stats import StatsReporter
from handrail.engine.vision_cache import VisionCache
from handrail.inputs.generation import media_of
from handrail.media.decoders import Decoders
from handrail.system.memory import trim_heap
from handrail.targets.remote_code import trusts_remote_code
from handrail.worker.runtimes.generate.adapters import adapter_folders, read_adapter
from handrail.worker.runtimes.generate.base import GenerationRuntime
from handrail.worker.runtimes.generate.context import ContextLimits
from handrail.worker.runtimes.generate.engine_loop import EngineJob, EngineLoop
from handrail.worker.runtimes.generate.fallback.architecture import read_architecture
from handrail.worker.runtimes.generate.media_processor import MediaProcessor
from handrail.worker.runtimes.generate.picture_maker import PictureMaker
from handrail.worker.runtimes.generate.pixel_reader import PixelReader
from handrail.worker.runtimes.generate.processors import load_processor
from handrail.worker.runtimes.generate.prompts import PromptBuilder
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import (
    GenerationDefaults,
    check_implemented,
    has_generation_config,
    read_defaults,
)
from handrail.worker.runtimes.generate.tile_maker import choose_maker
from handrail.worker.runtimes.generate.tokenizers import Tokenizers
from handrail.worker.runtimes.generate.tokens import TextEncoder

_REQUESTS_WITH_PIXELS = 4


@dataclass(frozen=True, slots=True)
class _EngineVariant:
    adapter: Adapter | None
    text: TextEncoder
    prompts: PromptBuilder
    replies: ReplyFactory


class EngineRuntime(GenerationRuntime[_EngineVariant]):
    """Build it on the thread that will call `run`."""

    def __init__(self, spec: EngineSpec, stats: StatsReporter) -> None:
        folder = Path(spec.folder)
        self._reader = PixelReader(spec.options.fetching, Decoders(spec.limits), _REQUESTS_WITH_PIXELS)
        config = read_implemented_config(spec)
        with refusing_overflow(find_device(spec.options.device)):
            self._engine, self._vision_cache, details = _load_engine(spec, config)
        context = _measure_context(self._engine, spec.limits.max_total_tokens)
        sees = self._engine.network.encoder is not None
        text = TextEncoder(load_processor(folder, sees=sees), context.prompt_tokens, sees=sees)
        self._base_maker: PictureMaker | None = None
        super().__init__(spec, Tokenizers(folder, text, read_defaults(folder, config), context), details)
        self._loop = EngineLoop(self._engine, stats)
        self._stopped = threading.Event()

    def run(self) -> None:
        try:
            if self._base.text.sees:
                self._reader.decoders.start()
            self._loop.run()
        finally:
            self._reader.decoders.close()
            self._stopped.set()

    def close(self) -> None:
        self._loop.stop()
        self._stopped.wait()

    def _load_variant(
        self, folder: Path | None, text: TextEncoder, defaults: GenerationDefaults
    ) -> _EngineVariant:
        network, adapter = self._engine.network, None
        if folder:
            _check_adapter_options(folder)
            adapter = read_adapter(folder, network, self._tokenizers.count_own_tokens(text))
        prompts = PromptBuilder(text, self._find_maker(text), self._reader, self._vision_cache)
        replies = self._tokenizers.replies_for(defaults, text, network.decoder.count_vocabulary(adapter))
        return _EngineVariant(adapter, text, prompts, replies)

    def _find_maker(self, text: TextEncoder) -> PictureMaker | None:
        if (tower := self._engine.network.encoder) is None:
            return None
        if self._base_maker and self._base_maker.media.processor is text.processor:
            return self._base_maker
        maker = choose_maker(MediaProcessor(text.processor, self._reader), tower, text.context_tokens)
        self._base_maker = self._base_maker or maker
        return maker

    def _generate(self, call: Call) -> None:
        preparation = self._groups.join(call, lambda: call.cancelled)
        request = preparation.request
        with ExitStack() as held:
            variant = self._adapters.find(request.adapter)
            call.enter(Phase.MEDIA if media_of(request) else Phase.PREPARE)
            prompt = variant.prompts.build(preparation, variant.adapter, held)
            call.enter(Phase.PREPARE)
            check_length(len(prompt.tokens), self._context.prompt_tokens)
            self._engine.check(prompt.tokens, variant.adapter)
            reply = variant.replies.open(call, request, prompt.tokens)
            self._loop.submit(EngineJob(prompt, reply, held.pop_all()))


def read_implemented_config(spec: EngineSpec) -> Config:
    folder = Path(spec.folder)
    check_architecture(stored := read_json(folder / "config.json"))
    if re.search("AutoModel|AutoConfig", str(stored.get("auto_map"))) and trusts_remote_code():
        raise HandrailError("Its model is remote code.", ErrorCode.UNSUPPORTED)
    # This also refuses a checkpoint that has a causal class but was not trained as one.
    architecture = None if has_fused_layers(stored) else read_architecture(folder)
    if architecture and architecture.sees and not takes_features(architecture.model_class):
        raise unsupported("way of reading pictures", "not as embeddings of placeholders")
    config = read_config(folder)
    check_implemented(folder)
    for adapter in adapter_folders(spec):
        try:
            _check_adapter_options(adapter)
        except HandrailError as error:
            if error.code is ErrorCode.UNSUPPORTED:  # its load reports any other fault
                raise
    return config


def _check_adapter_options(folder: Path) -> None:
    if has_generation_config(folder):
        check_implemented(folder, "an adapter's")


def _load_engine(spec: EngineSpec, config: Config) -> tuple[Engine, VisionCache, dict[str, str]]:
    folder, options = Path(spec.folder), spec.options
    is_quantised = check_quantisation(config)
    ops = choose_ops(options.weights, options.device, stored_quantised=is_quantised)
    check_memory(folder, "engine", ops.weights, find_device(options.device), options.draft_model)
    drafting = load_drafting(options, config, options.device)
    network = load_network(folder, config, ops, options)
    if network.encoder:
        network.encoder.may_pause = not ops.is_asynchronous
    kv_bytes, vision_bytes = divide_cache(options.cache_bytes, network, drafting)
    engine = Engine(network, capacity_within(kv_bytes, network, drafting), drafting, times_steps=True)
    details = describe_ops(ops, stored_quantised=is_quantised) | {"layers": network.description}
    if options.draft_model:
        details["draft"] = "lookup and a model"
    return engine, VisionCache(vision_bytes), details


def _measure_context(engine: Engine, max_total_tokens: int | None) -> ContextLimits:
    held, whole = engine.context_tokens, engine.network.decoder.context_tokens
    if max_total_tokens and max_total_tokens < held:
        return ContextLimits(max_total_tokens, max_total_tokens, remedy=" (--max-total-tokens)")
    remedy = f" (a larger --cache-memory allows up to {whole})" if held < whole else ""
    return ContextLimits(held, held, remedy=remedy)


def load_generator(spec: EngineSpec, front: Front | None = None) -> Runtime:
    runtime = _load_engine_or_fallback(spec, front)
    runtime.details["device"] = str(find_device(spec.options.device))
    with suppress(HandrailError):  # an optional adapter's files may be damaged
        if not any(map(has_template, (Path(spec.folder), *adapter_folders(spec)))):
            runtime.details["chat"] = "no template"
    return runtime


def _load_engine_or_fallback(spec: EngineSpec, front: Front | None) -> Runtime:
    """Of a family that has no fused layers, transformers may load what the engine takes for a fault."""
    check_remote_code(folder := Path(spec.folder))
    is_familiar = has_fused_layers(read_json(folder / "config.json"))
    try:
        return _start_engine(spec, StatsReporter(front.tell if front else None))
    except HandrailError as error:
        if error.code is not ErrorCode.UNSUPPORTED and is_familiar:
            raise
        refusal = HandrailError(error.message, error.code)
    gc.collect()  # the error's frames hold whatever had been loaded
    trim_heap()
    torch.cuda.empty_cache()
    from handrail.worker.runtimes.generate.fallback.runtime import load_fallback

    try:
        return load_fallback(spec, refusal.clause)
    except HandrailError:
        if refusal.code is ErrorCode.UNSUPPORTED:
            raise
        raise refusal from None


def _start_engine(spec: EngineSpec, stats: StatsReporter) -> EngineRuntime:
    loaded: Future[EngineRuntime] = Future()
    thread = threading.Thread(target=_load_and_run, args=(spec, stats, loaded), name="engine", daemon=True)
    thread.start()
    if loaded.exception():
        thread.join()  # it holds the error too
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
