"""Which checkpoint, and which of its adapters, a request means."""

from collections.abc import Sequence
from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import RESERVED_NAMES, Catalog, Model, ModelKind
from handrail.protocols.http import Request


@dataclass(frozen=True, slots=True)
class Selection:
    model: Model
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.model.info.name


def with_model_prefix(path: str) -> tuple[str, str]:
    """The two paths of a route that `addressed_model` or `checkpoints_for` reads."""
    return path, f"/models/{{name}}{path}"


def addressed_model(catalog: Catalog, request: Request) -> Model:
    name = request.path_params.get("name")
    return catalog.find(name) if name else catalog.first()


def require_checkpoint(model: Model) -> Model:
    name = model.info.name
    if model.info.kind is ModelKind.HANDLER:
        raise HandrailError(f"'{name}' is a handler: send its requests to /models/{name}.")
    if model.info.kind is ModelKind.TRITON:
        raise HandrailError(f"'{name}' is a Triton model: send its requests to /v2/models/{name}/infer.")
    return model


def checkpoints_for(catalog: Catalog, request: Request) -> list[Model]:
    """The one that the path names, or else all."""
    if "name" in request.path_params:
        return [require_checkpoint(addressed_model(catalog, request))]
    return [model for model in catalog if model.info.kind is ModelKind.ENGINE]


def selections(models: Sequence[Model]) -> list[Selection]:
    return [Selection(model, adapter) for model in models for adapter in (None, *model.info.adapters)]


def select(models: Sequence[Model], name: str | None) -> Selection:
    if not models:
        raise HandrailError("No model on this server is a checkpoint that generates.", ErrorCode.NOT_FOUND)
    offered = selections(models)
    # A model is named after the last part of its Hub id, and clients often send the whole id.
    for spelling in (name, name and name.rpartition("/")[2]):
        for selection in offered:
            if selection.name == spelling:
                return selection
    if not name or name in RESERVED_NAMES:
        return offered[0]
    names = ", ".join(model.info.name for model in models)
    adapters = ", ".join(selection.name for selection in offered if selection.adapter) or "none"
    message = f"No model or adapter is named '{name[:256]}'. Models: {names}. Adapters: {adapters}."
    raise HandrailError(message, ErrorCode.NOT_FOUND)
