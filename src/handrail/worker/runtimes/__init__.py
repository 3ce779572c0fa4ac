"""The ways to run a model. Each is imported only when chosen, as their dependencies differ."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.runtime import Front, Runtime
from handrail.core.specs import EngineSpec, HandlerSpec, PipelineSpec, RuntimeSpec, TritonSpec, exported_file
from handrail.system.installation import install_command
from handrail.system.memory import trim_heap


def load_runtime(spec: RuntimeSpec, front: Front) -> Runtime:
    match spec:
        case HandlerSpec():
            from handrail.worker.runtimes.handler.runtime import load_handler

            return load_handler(spec)
        case TritonSpec() if exported_file(spec):
            from handrail.worker.runtimes.exported.loading import load_exported_model

            return load_exported_model(spec)
        case TritonSpec():
            from handrail.worker.runtimes.triton.loading import load_triton_model

            return load_triton_model(spec, front)
        case EngineSpec() | PipelineSpec():
            from handrail.worker.runtimes.hub_timeouts import bound_hub_requests

            bound_hub_requests()
            with _without_full_collections():
                return _load_generator(spec, front) if isinstance(spec, EngineSpec) else _load_pipeline(spec)


def _load_generator(spec: EngineSpec, front: Front) -> Runtime:
    try:
        from handrail.worker.runtimes.generate.runtime import load_generator
    except ModuleNotFoundError as error:
        raise _lacking("The engine", error) from error
    return load_generator(spec, front)


def _load_pipeline(spec: PipelineSpec) -> Runtime:
    try:
        from handrail.worker.runtimes.pipeline.runtime import load_pipeline

        return load_pipeline(spec)
    except ModuleNotFoundError as error:
        raise _lacking("A pipeline", error) from error


def _lacking(subject: str, error: ModuleNotFoundError) -> HandrailError:
    remedy = f"Install the 'engine' extra: {install_command('engine')}"
    return HandrailError(f"{subject} needs the package '{error.name}'. {remedy}", ErrorCode.UNSUPPORTED)


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """One over torch and transformers takes a quarter of a second, from the load and later from requests."""
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.collect()
    gc.freeze()
    trim_heap()  # of the floats that were packed
