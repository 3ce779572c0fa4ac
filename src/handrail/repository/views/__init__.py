"""Engines, handlers and pipelines as models that take tensors, for KServe's clients, ensembles and BLS."""

from handrail.core.model import Model, ModelKind
from handrail.core.repository import TensorModel
from handrail.repository.views.engine import EngineView
from handrail.repository.views.handler import HandlerView


def tensor_view(model: Model) -> TensorModel:
    """Its `info.kind` stays that of the model behind it."""
    return EngineView(model) if model.info.kind is ModelKind.ENGINE else HandlerView(model)
