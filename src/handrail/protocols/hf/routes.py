"""`POST /` and `/predict` for the first model, and the same under `/models/NAME` for each."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handrail.core.errors import HandrailError
from handrail.core.events import HandlerResult
from handrail.core.json_input import parse_json
from handrail.core.model import Catalog, Model, ModelKind, ask
from handrail.core.requests import HandlerRequest
from handrail.protocols.generation import collect
from handrail.protocols.hf.requests import parse_generation
from handrail.protocols.http import error_response, guarded, json_response, status_of

_PATHS = ("/", "/predict", "/models/{name}", "/models/{name}/", "/models/{name}/predict")


def hf_routes(catalog: Catalog) -> list[Route]:
    async def predict(request: Request) -> Response:
        name = request.path_params.get("name")
        model = catalog.find(name) if name else catalog.first()
        if model.info.kind is ModelKind.HANDLER:
            return await _call_handler(model, request)
        if model.info.kind is ModelKind.ENGINE:
            return await _generate(model, request)
        name = model.info.name
        raise HandrailError(f"'{name}' is a Triton model: send its requests to /v2/models/{name}/infer.")

    return [Route(path, guarded(predict, _render_error), methods=["POST"]) for path in _PATHS]


async def _call_handler(model: Model, request: Request) -> Response:
    call = HandlerRequest(
        body=await request.body(),
        content_type=request.headers.get("content-type", ""),
        accept=request.headers.get("accept", ""),
        query=dict(request.query_params),
    )
    result = await ask(model, call, HandlerResult)
    return Response(bytes(result.body), media_type=result.content_type)


async def _generate(model: Model, request: Request) -> Response:
    if request.query_params:
        raise HandrailError("The engine reads options from 'parameters' in the body, not from the URL.")
    generation = parse_generation(parse_json(await request.body()))
    text, finished = await collect(model.submit(generation))
    # Both transformers and TGI leave the stop string in the text, and TGI wraps its answer in a list.
    answer = {"generated_text": text + finished.stop_string}
    return json_response([answer] if isinstance(generation.prompt, str) else answer)


def _render_error(error: HandrailError) -> Response:
    return error_response(error.message, status_of(error))
