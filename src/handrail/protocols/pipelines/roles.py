"""Which pipeline a request means."""

from typing import NamedTuple

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import EMBEDDING_TASKS, SCORING_TASKS, TRANSCRIPTION_TASKS, Catalog, Model
from handrail.protocols.generation.names import addressed_model, select
from handrail.protocols.http import Request


class PipelineRole(NamedTuple):
    noun: str  # with its article
    tasks: tuple[str, ...]  # a request that names no model prefers the first
    remedy: str


EMBEDDER = PipelineRole(
    "an embedding model", EMBEDDING_TASKS, "serve an encoder with --task sentence-embeddings"
)
RERANKER = PipelineRole("a reranker", SCORING_TASKS, "serve a cross-encoder with --task text-ranking")
TRANSCRIBER = PipelineRole(
    "a speech recognition model", TRANSCRIPTION_TASKS, "serve one such as openai/whisper-small"
)


def has_role(model: Model) -> bool:
    return any(model.info.task in role.tasks for role in (EMBEDDER, RERANKER, TRANSCRIBER))


def choose_pipeline(catalog: Catalog, request: Request, role: PipelineRole, name: str | None) -> Model:
    """The one that the path or the body names, or else the first that can answer."""
    is_addressed = "name" in request.path_params
    models = [addressed_model(catalog, request)] if is_addressed else list(catalog)
    for model in models:
        if (is_addressed or model.info.name == name) and model.info.task not in role.tasks:
            raise HandrailError(f"'{model.info.name}' is not {role.noun}; {role.remedy}.")
    if not (offered := [model for task in role.tasks for model in models if model.info.task == task]):
        raise HandrailError(f"No model here is {role.noun}; {role.remedy}.", ErrorCode.NOT_FOUND)
    return select(offered, name).model
