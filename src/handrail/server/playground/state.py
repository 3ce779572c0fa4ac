"""What the page polls: each model, what it takes, and how busy it is. Only the page may rely on its shape."""

import msgspec

from handrail.core import usage
from handrail.core.limits import RequestLimits
from handrail.core.model import Activity, Catalog, Model, ModelInfo
from handrail.core.phases import Phase
from handrail.core.repository import Repository
from handrail.core.signature import TensorSpec
from handrail.core.version import __version__
from handrail.protocols.http import Json


def describe_server(catalog: Catalog, repository: Repository | None, limits: RequestLimits) -> Json:
    failures = {} if repository is None else repository.failures()
    return {
        "version": __version__,
        "max_body_bytes": limits.max_body_bytes,
        "models": [_describe_model(model) for model in catalog],
        "load_failures": list(failures.items()),  # apart, as such a model may not be listed
    }


def _describe_model(model: Model) -> Json:
    info = model.info
    return {
        "name": info.name,
        "version": info.version,
        "kind": info.kind.value,
        "is_ensemble": info.is_ensemble,
        "task": info.task,
        "adapters": info.adapters,
        "tensors": _describe_tensors(info),
        "state": model.state.value,
        "details": model.details,
        **_describe_load(model.activity),
    }


def _describe_load(activity: Activity) -> Json:
    """The engine takes requests into a queue of its own, where the front counts them as running."""
    held_back = activity.phases.get(Phase.QUEUE, 0)
    blocks = activity.usage.get(usage.KV_BLOCKS)
    return {
        "running": activity.running - held_back,
        "waiting": activity.waiting + held_back,
        "phases": [phase.value for phase in activity.phases if phase is not Phase.QUEUE],
        "failure": activity.failure,
        "cache_share": activity.usage.get(usage.KV_BLOCKS_USED, 0) / blocks if blocks else None,
    }


def _describe_tensors(info: ModelInfo) -> Json | None:
    if info.signature is None:
        return None
    return {
        "inputs": [_describe_tensor(spec) for spec in info.signature.inputs.values()],
        "outputs": [_describe_tensor(spec) for spec in info.signature.outputs.values()],
        "max_batch_size": info.signature.max_batch_size,
        "is_decoupled": info.is_decoupled,
        "sequence_batching": msgspec.json.decode(info.config_json or "{}").get("sequence_batching"),
    }


def _describe_tensor(spec: TensorSpec) -> Json:
    return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape, "optional": spec.optional}
