"""Everything under `/v2`. Clients take any status but 200 for a failure, and read its `error` key."""

from typing import Annotated, Any, TypeVar

import msgspec
from starlette.responses import Response

from handrail.core.capacity import BodyBudget
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.repository import Repository
from handrail.protocols.http import (
    AsyncEndpoint,
    Request,
    Route,
    deferred,
    error_response,
    json_response,
    status_of,
)
from handrail.protocols.kserve import documents
from handrail.protocols.kserve.control import load_model, unload_model
from handrail.protocols.kserve.inference import Inference, addressed_version, regions_for
from handrail.protocols.kserve.json_text import parse_document
from handrail.protocols.kserve.regions import SharedRegions
from handrail.protocols.offload import offload

_T = TypeVar("_T")

_STATUSES = {ErrorCode.USER_CODE: 500, ErrorCode.UNSUPPORTED: 501}  # where Triton differs from the others
_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")


class _IndexQuery(msgspec.Struct):
    ready: bool = False


class _Change(msgspec.Struct):
    parameters: dict[str, Any] = msgspec.field(default_factory=dict)


class RegionBody(msgspec.Struct):
    key: str
    byte_size: Annotated[int, msgspec.Meta(ge=0)]
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


def kserve_routes(
    repository: Repository, header_pattern: str | None, regions: SharedRegions, budget: BodyBudget
) -> list[Route]:
    inference = Inference(repository, header_pattern, regions, budget)
    api = _Endpoints(repository, regions)
    return [
        *(Route(f"{path}/infer", inference.infer, ("POST",), _render_error) for path in _MODEL_PATHS),
        *_model_routes("/generate", inference.generate, "POST"),
        *_model_routes("/generate_stream", inference.generate_stream, "POST"),
        _route("/v2/health/live", _succeed, "GET"),
        _route("/v2/health/ready", api.ready, "GET"),
        _route("/v2", api.server_metadata, "GET"),
        _route("/v2/models/stats", api.statistics, "GET"),
        *_model_routes("", api.model_metadata, "GET"),
        *_model_routes("/ready", api.model_ready, "GET"),
        *_model_routes("/config", api.model_config, "GET"),
        *_model_routes("/stats", api.statistics, "GET"),
        _route("/v2/repository/index", api.index, "POST"),
        _route("/v2/repository/models/{name}/load", api.load, "POST"),
        _route("/v2/repository/models/{name}/unload", api.unload, "POST"),
        *_shared_memory_routes("system", api.list_regions, api.unregister, api.register),
        # Clients unregister these by habit, even when they go on to use none.
        *_shared_memory_routes("cuda", _list_nothing, _succeed, _refusal("CUDA shared memory")),
        _route("/v2/logging", _refusal("the logging extension"), "GET", "POST"),
        _route("/v2/trace/setting", _refusal("the trace extension"), "GET", "POST"),
        *_model_routes("/trace/setting", _refusal("the trace extension"), "GET", "POST"),
    ]


class _Endpoints:
    def __init__(self, repository: Repository, regions: SharedRegions) -> None:
        self._repository = repository
        self._regions = regions

    async def server_metadata(self, request: Request) -> Response:
        return json_response(documents.server_metadata(has_shared_memory=self._regions.is_allowed))

    async def ready(self, request: Request) -> Response:
        try:
            await self._repository.check_ready()
        except HandrailError as error:
            return error_response(error.message, 400)
        return Response()

    async def model_ready(self, request: Request) -> Response:
        name, version = addressed_version(request)
        try:
            model = self._repository.find(name, version)
        except HandrailError as error:
            return error_response(error.message, 400)
        if await model.is_ready():
            return Response()
        return error_response(f"The model '{model.info.name}' is not ready.", 400)

    async def model_metadata(self, request: Request) -> Response:
        return json_response(documents.model_metadata(self._repository, *addressed_version(request)))

    async def model_config(self, request: Request) -> Response:
        model = self._repository.find(*addressed_version(request))
        return Response(model.info.config_json, media_type="application/json")

    async def statistics(self, request: Request) -> Response:
        name, version = addressed_version(request)
        try:
            return json_response(documents.model_statistics(self._repository, name, version))
        except HandrailError as error:
            return error_response(error.message, 400)

    async def index(self, request: Request) -> Response:
        query = await _read_optional(request, _IndexQuery)
        return json_response(documents.repository_index(self._repository, ready_only=query.ready))

    async def load(self, request: Request) -> Response:
        change = await _read_optional(request, _Change)
        await load_model(self._repository, request.path_params["name"], change.parameters)
        return Response()

    async def unload(self, request: Request) -> Response:
        change = await _read_optional(request, _Change)
        await unload_model(self._repository, request.path_params["name"], change.parameters)
        return Response()

    async def register(self, request: Request) -> Response:
        body, name = await _read_optional(request, RegionBody), request.path_params["region"]
        regions_for(self._regions, request).register(name, body.key, body.offset, body.byte_size)
        return Response()

    async def unregister(self, request: Request) -> Response:
        regions_for(self._regions, request).unregister(request.path_params.get("region", ""))
        return Response()

    async def list_regions(self, request: Request) -> Response:
        name = request.path_params.get("region", "")
        return json_response(regions_for(self._regions, request).status(name))


async def _read_optional(request: Request, shape: type[_T]) -> _T:
    body = request.body or b"{}"
    return await offload(len(body), parse_document, body, shape, request.limits.max_json_depth)


def _shared_memory_routes(
    kind: str, status: AsyncEndpoint, unregister: AsyncEndpoint, register: AsyncEndpoint
) -> list[Route]:
    root = f"/v2/{kind}sharedmemory"
    region = f"{root}/region/{{region}}"
    return [
        *(_route(f"{path}/status", status, "GET") for path in (root, region)),
        *(_route(f"{path}/unregister", unregister, "POST") for path in (root, region)),
        _route(f"{region}/register", register, "POST"),
    ]


async def _succeed(request: Request) -> Response:
    return Response()


async def _list_nothing(request: Request) -> Response:
    return json_response([])


def _refusal(feature: str) -> AsyncEndpoint:
    async def refuse(request: Request) -> Response:
        raise HandrailError(f"Handrail does not support {feature}.", ErrorCode.UNSUPPORTED)

    return refuse


def _model_routes(suffix: str, endpoint: AsyncEndpoint, *methods: str) -> list[Route]:
    return [_route(path + suffix, endpoint, *methods) for path in _MODEL_PATHS]


def _route(path: str, endpoint: AsyncEndpoint, *methods: str) -> Route:
    return Route(path, deferred(endpoint), methods, _render_error)


def _render_error(error: HandrailError) -> Response:
    return error_response(error.message, _STATUSES.get(error.code) or status_of(error))
