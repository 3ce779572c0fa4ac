"""The routes under `/admin`, which add, replace, unload and remove models."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.responses import Response

from handrail.core.access import current_caller, require_admin
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.manager import ModelControl
from handrail.core.model import Catalog, Model
from handrail.protocols.generation.fields import read_object
from handrail.protocols.http import Json, Request, Route, deferred, error_response, json_response, status_of

_MAX_NAME_CHARACTERS = 128
_MAX_TABLE_BYTES = 2**16

_Action = Callable[[ModelControl, Request, str], Awaitable[Response]]  # with the name in the path


def admin_routes(catalog: Catalog, control: ModelControl | None) -> list[Route]:
    """Without `control`, each says how it is turned on."""

    def describe(name: str) -> Json:
        return _describe(catalog.versions(name)[-1])

    async def list_all(control: ModelControl, request: Request, name: str) -> Response:
        names = dict.fromkeys(model.info.name for model in catalog)
        return json_response({"models": list(map(describe, names))})

    async def put(control: ModelControl, request: Request, name: str) -> Response:
        if len(name) > _MAX_NAME_CHARACTERS:
            raise HandrailError(f"A model's name has at most {_MAX_NAME_CHARACTERS} characters.")
        if len(request.body) > _MAX_TABLE_BYTES:
            raise HandrailError(f"A model's table has at most {_MAX_TABLE_BYTES} bytes.", ErrorCode.TOO_LARGE)
        is_new = await control.put(name, await read_object(request))
        return json_response(describe(name), 201 if is_new else 200)

    async def remove(control: ModelControl, request: Request, name: str) -> Response:
        await control.remove(name)
        return json_response({"name": name, "state": "removed"})

    async def unload(control: ModelControl, request: Request, name: str) -> Response:
        await control.unload(name)
        return json_response(describe(name))

    async def load(control: ModelControl, request: Request, name: str) -> Response:
        await control.load(name)
        return json_response(describe(name))

    table: list[tuple[str, str, _Action]] = [
        ("GET", "/admin/models", list_all),
        ("PUT", "/admin/models/{name}", put),
        ("DELETE", "/admin/models/{name}", remove),
        ("POST", "/admin/models/{name}/unload", unload),
        ("POST", "/admin/models/{name}/load", load),
    ]
    return [
        Route(path, deferred(partial(_guarded, control, action)), (method,), _render_error)
        for method, path, action in table
    ]


async def _guarded(control: ModelControl | None, action: _Action, request: Request) -> Response:
    require_admin()
    if control is None:
        message = "Models cannot be changed: the server was started without --allow-model-changes."
        raise HandrailError(message, ErrorCode.FORBIDDEN)
    if not current_caller.get().may_change_models:
        message = "Changing models takes a key of the settings file with admin = true, not one of --api-key."
        raise HandrailError(message, ErrorCode.FORBIDDEN)
    return await action(control, request, request.path_params.get("name", ""))


def _describe(model: Model) -> Json:
    info = model.info
    return {"name": info.name, "kind": info.kind.value, "state": model.state.value, "adapters": info.adapters}


def _render_error(error: HandrailError) -> Response:
    return error_response(error.message, 409 if error.code is ErrorCode.CANCELLED else status_of(error))
