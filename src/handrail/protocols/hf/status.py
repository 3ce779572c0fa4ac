"""Whether models can answer, and what they are. These routes serve every kind of model."""

from starlette.responses import Response

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import MAX_CHOICES, MAX_GENERATIONS, MAX_STOP_STRINGS, MAX_TOP_TOKENS
from handrail.core.model import Catalog, Model, ModelKind
from handrail.protocols.generation.names import addressed_model, with_model_prefix
from handrail.protocols.hf.tei import describe_model
from handrail.protocols.http import Request, Route, deferred, json_response

_TGI_LIMITS = {
    "max_best_of": MAX_CHOICES,
    "max_client_batch_size": MAX_GENERATIONS,
    "max_stop_sequences": MAX_STOP_STRINGS,
    "max_top_n_tokens": MAX_TOP_TOKENS,
}


def _token_limits(model: Model) -> dict[str, int]:
    """Unknown until the model has loaded. A prompt leaves room for one token."""
    if "context" not in model.details:
        return {}
    context_tokens = int(model.details["context"].split()[0])
    return {"max_input_tokens": context_tokens - 1, "max_total_tokens": context_tokens}


def status_routes(catalog: Catalog, version: str) -> list[Route]:
    async def health(request: Request) -> Response:
        if name := request.path_params.get("name"):
            waiting = [model for model in catalog.versions(name) if not model.state.is_healthy]
        else:
            waiting = [model for model in catalog if model.state.makes_server_unready]
        if waiting:
            states = ", ".join(f"'{model.info.name}' is {model.state.value}" for model in waiting)
            raise HandrailError(f"Not ready: {states}.", ErrorCode.UNAVAILABLE)
        if not (name or catalog.is_ready):  # for a model that this caller may not know of
            raise HandrailError("Not ready.", ErrorCode.UNAVAILABLE)
        return Response("Ok", media_type="text/plain")

    async def info(request: Request) -> Response:
        model = addressed_model(catalog, request)
        is_checkpoint = model.info.kind is ModelKind.ENGINE
        limits = _TGI_LIMITS | _token_limits(model) if is_checkpoint else describe_model(model)
        facts = {"model_id": model.info.name, "router": "handrail", "version": version, **limits}
        calls = model.activity.generate_calls
        return json_response(facts | {"generate_calls": calls} if calls else facts)

    probes = ("/", *with_model_prefix("/health"), *with_model_prefix("/ping"))
    return [
        *(Route(path, deferred(health)) for path in probes),
        *(Route(path, deferred(info)) for path in with_model_prefix("/info")),
    ]
