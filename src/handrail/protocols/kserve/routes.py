"""Everything under `/v2`. Clients take any status but 200 for a failure, and read its `error` key."""

import re
from collections.abc import Iterable

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handrail import __version__
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
from handrail.core.model import Catalog, Model, ModelState, ask
from handrail.core.signature import Signature, TensorSpec
from handrail.protocols.http import Endpoint, error_response, guarded, json_response, status_of
from handrail.protocols.kserve.bodies import JSON_LENGTH_HEADER, parse_document, parse_infer, render_infer

_EXTENSIONS = ("binary_tensor_data", "model_configuration", "parameters")
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_STATUSES = {ErrorCode.USER_CODE: 500, ErrorCode.UNSUPPORTED: 501}  # where Triton differs from the others
_STATES = {ModelState.READY: "READY", ModelState.LOADING: "LOADING"}

# Routes that Triton has and Handrail lacks, so that a client is told which it called.
_REFUSED_MODEL_ROUTES = {
    "/generate": "the generate extension",
    "/generate_stream": "the generate extension",
    "/stats": "the statistics extension",
    "/trace/setting": "the trace extension",
}
_REFUSED_ROUTES = {
    "/v2/logging": "the logging extension",
    "/v2/trace/setting": "the trace extension",
    "/v2/systemsharedmemory/{rest:path}": "shared memory",
    "/v2/cudasharedmemory/{rest:path}": "shared memory",
}


class _IndexQuery(msgspec.Struct):
    ready: bool = False


def kserve_routes(catalog: Catalog) -> list[Route]:
    api = _Endpoints(catalog)
    routes = []
    for path in _MODEL_PATHS:
        routes += [
            _route(f"{path}/infer", api.infer, "POST"),
            _route(f"{path}/ready", api.model_ready, "GET"),
            _route(f"{path}/config", api.model_config, "GET"),
            _route(path, api.model_metadata, "GET"),
            *(_refusal(path + suffix, feature) for suffix, feature in _REFUSED_MODEL_ROUTES.items()),
        ]
    return [
        *routes,
        _route("/v2", api.server_metadata, "GET"),
        _route("/v2/health/live", api.live, "GET"),
        _route("/v2/health/ready", api.ready, "GET"),
        _route("/v2/repository/index", api.index, "POST"),
        _route("/v2/repository/models/{name}/load", api.control, "POST"),
        _route("/v2/repository/models/{name}/unload", api.control, "POST"),
        *(_refusal(path, feature) for path, feature in _REFUSED_ROUTES.items()),
    ]


class _Endpoints:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def server_metadata(self, request: Request) -> Response:
        return json_response({"name": "handrail", "version": __version__, "extensions": _EXTENSIONS})

    async def live(self, request: Request) -> Response:
        return Response()

    async def ready(self, request: Request) -> Response:
        return _readiness(self._catalog)

    async def model_ready(self, request: Request) -> Response:
        try:
            return _readiness([self._find(request)])
        except HandrailError as error:
            return error_response(error.message, 400)

    async def model_metadata(self, request: Request) -> Response:
        model, signature = self._find_tensor_model(request)
        versions = [model] if "version" in request.path_params else self._catalog.versions(model.info.name)
        return json_response(
            {
                "name": model.info.name,
                "versions": [str(served.info.version) for served in versions],
                "platform": "python",
                "inputs": _describe(signature.inputs.values()),
                "outputs": _describe(signature.outputs.values()),
            }
        )

    async def model_config(self, request: Request) -> Response:
        model, _ = self._find_tensor_model(request)
        return Response(model.info.config_json, media_type="application/json")

    async def index(self, request: Request) -> Response:
        query = parse_document(await request.body() or b"{}", _IndexQuery)
        entries = []
        for model in sorted(self._catalog, key=lambda model: model.info.name):
            if model.info.signature and (model.state is ModelState.READY or not query.ready):
                entry = {"name": model.info.name, "version": str(model.info.version)}
                unavailable = {"state": "UNAVAILABLE", "reason": model.state.value}
                entry |= {"state": _STATES[model.state]} if model.state in _STATES else unavailable
                entries.append(entry)
        return json_response(entries)

    async def control(self, request: Request) -> Response:
        # 503 is also Triton's answer when, as by default, it loads everything at start.
        return error_response("Handrail does not support loading or unloading models on request.", 503)

    async def infer(self, request: Request) -> Response:
        model, signature = self._find_tensor_model(request)
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            message = f"Handrail does not support compressed requests (Content-Encoding: {encoding})."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)
        call = parse_infer(await request.body(), request.headers.get(JSON_LENGTH_HEADER))
        result = await ask(model, signature.admit(call.request), TensorResult)
        return render_infer(model.info, call, signature.present(result))

    def _find(self, request: Request) -> Model:
        name, version = request.path_params["name"], request.path_params.get("version")
        if version is not None and not re.fullmatch("[0-9]{1,18}", version):
            raise HandrailError(f"A model's version is a number, not '{version}'.", ErrorCode.NOT_FOUND)
        return self._catalog.find(name, None if version is None else int(version))

    def _find_tensor_model(self, request: Request) -> tuple[Model, Signature]:
        model = self._find(request)
        if model.info.signature is None:
            name = model.info.name
            raise HandrailError(f"'{name}' is not a Triton model: send its requests to /models/{name}.")
        return model, model.info.signature


def _readiness(models: Iterable[Model]) -> Response:
    for model in models:
        if model.state is not ModelState.READY:
            return error_response(f"Not ready: '{model.info.name}' is {model.state.value}.", 400)
    return Response()


def _describe(specs: Iterable[TensorSpec]) -> list[dict[str, object]]:
    return [{"name": spec.name, "datatype": spec.datatype, "shape": spec.shape} for spec in specs]


def _route(path: str, endpoint: Endpoint, *methods: str) -> Route:
    return Route(path, guarded(endpoint, _render_error), methods=list(methods))


def _refusal(path: str, feature: str) -> Route:
    async def refuse(request: Request) -> Response:
        raise HandrailError(f"Handrail does not support {feature}.", ErrorCode.UNSUPPORTED)

    return _route(path, refuse, "GET", "POST")


def _render_error(error: HandrailError) -> Response:
    return error_response(error.message, _STATUSES.get(error.code) or status_of(error))
