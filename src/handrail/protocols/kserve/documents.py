"""What the server says of itself and its models. The keys are also the field names of the gRPC messages."""

import re
from collections.abc import Iterable

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.repository import IndexEntry, IndexState, Repository, TensorModel
from handrail.core.signature import Signature, TensorSpec
from handrail.core.statistics import Duration
from handrail.core.version import __version__
from handrail.protocols.http import Json

_EXTENSIONS = (
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
)


def parse_version(text: str) -> int | None:
    """None when the client left the version to the server."""
    if text and not re.fullmatch("[0-9]{1,18}", text):
        raise HandrailError(f"A model's version is a number, not '{text}'.", ErrorCode.NOT_FOUND)
    return int(text) if text else None


def signature_of(model: TensorModel) -> Signature:
    assert model.info.signature, "every tensor model has a signature"
    return model.info.signature


def server_metadata(*, has_shared_memory: bool) -> Json:
    extensions = [*_EXTENSIONS, *["system_shared_memory"] * has_shared_memory]
    return {"name": "handrail", "version": __version__, "extensions": extensions}


def model_metadata(repository: Repository, name: str, version: int | None) -> Json:
    models = _versions(repository, name, version)
    latest = models[-1]
    return {
        "name": latest.info.name,
        "versions": [str(model.info.version) for model in models],
        "platform": latest.info.platform,
        "inputs": _tensors(signature_of(latest).inputs.values()),
        "outputs": _tensors(signature_of(latest).outputs.values()),
    }


def repository_index(repository: Repository, *, ready_only: bool) -> list[Json]:
    entries = repository.index()
    return [_index_entry(entry) for entry in entries if entry.state is IndexState.READY or not ready_only]


def model_statistics(repository: Repository, name: str, version: int | None) -> Json:
    """Of every model, if the name is empty."""
    models = _versions(repository, name, version) if name else repository
    return {"model_stats": [_statistics(model) for model in models]}


def _versions(repository: Repository, name: str, version: int | None) -> list[TensorModel]:
    return repository.versions(name) if version is None else [repository.find(name, version)]


def _tensors(specs: Iterable[TensorSpec]) -> list[Json]:
    return [{"name": spec.name, "datatype": spec.datatype, "shape": list(spec.shape)} for spec in specs]


def _index_entry(entry: IndexEntry) -> Json:
    fields = {
        "name": entry.name,
        "version": "" if entry.version is None else str(entry.version),
        "state": entry.state.value if entry.state else "",
        "reason": entry.reason,
    }
    return {key: value for key, value in fields.items() if value}


def _statistics(model: TensorModel) -> Json:
    statistics = model.statistics
    return {
        "name": model.info.name,
        "version": str(model.info.version),
        "last_inference": statistics.last_inference_ms,
        "inference_count": statistics.inference_count,
        "execution_count": statistics.execution_count,
        "inference_stats": {
            "success": _duration(statistics.success),
            "fail": _duration(statistics.fail),
            "queue": _duration(statistics.queue),
            **_phases(statistics.compute),
            "cache_hit": _duration(Duration()),
            "cache_miss": _duration(Duration()),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows, **_phases(compute)} for rows, compute in sorted(statistics.batches.items())
        ],
        "memory_usage": [],
    }


def _phases(compute: Duration) -> Json:
    """A call to a worker is timed as a whole. Load generators still divide by each phase's count."""
    untimed = Duration(compute.count)
    return {
        "compute_input": _duration(untimed),
        "compute_infer": _duration(compute),
        "compute_output": _duration(untimed),
    }


def _duration(duration: Duration) -> Json:
    return {"count": duration.count, "ns": duration.ns}
