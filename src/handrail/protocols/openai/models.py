"""`/v1/models`, and the two routes that change which adapters it lists."""

import time
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from handrail.core.access import require_admin
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Done
from handrail.core.model import RESERVED_NAMES, Catalog, Model
from handrail.core.requests import LoadAdapter, UnloadAdapter
from handrail.core.streams import ask
from handrail.protocols.generation.fields import Strict, convert, read_object
from handrail.protocols.generation.names import (
    Selection,
    addressed_model,
    checkpoints_for,
    select,
    selections,
)
from handrail.protocols.http import Json, Request, json_response
from handrail.protocols.pipelines.roles import has_role


class LoadAdapterBody(Strict):
    lora_name: Annotated[str, Meta(pattern=r"^\w[\w.-]{0,127}\Z")]
    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    model: str | None = None
    load_inplace: bool = False


class UnloadAdapterBody(Strict):
    lora_name: str


class ModelEndpoints:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._started_at = int(time.time())
        self._loading: list[str] = []  # taken, though no model lists them yet

    async def list_all(self, request: Request) -> Response:
        offered = selections(self._listed(request))
        return json_response({"object": "list", "data": list(map(self._card, offered))})

    async def describe(self, request: Request) -> Response:
        selection = select(self._listed(request), request.path_params["id"])
        return json_response(self._card(selection))

    async def load_adapter(self, request: Request) -> Response:
        require_admin()
        body = convert(await read_object(request), LoadAdapterBody)
        checkpoints, name = checkpoints_for(self._catalog, request), body.lora_name
        owners = [model for model in checkpoints if body.load_inplace and name in model.info.adapters]
        base = select(checkpoints if body.model else owners or checkpoints, body.model)
        if base.adapter:
            raise HandrailError(f"'model' must name a checkpoint, and '{base.adapter}' is an adapter.")
        in_use = [selection.name for selection in selections(list(self._catalog))]
        if name in (*RESERVED_NAMES, *in_use, *self._loading) and base.model not in owners:
            is_its_own = name in base.model.info.adapters
            remedy = "; load_inplace replaces that adapter" if is_its_own else ""
            message = f"The name '{name}' is taken by a model or an adapter, or is reserved{remedy}."
            raise HandrailError(message, ErrorCode.ALREADY_EXISTS)
        self._loading.append(name)
        try:
            await ask(base.model, LoadAdapter(name, body.lora_path, body.load_inplace), Done)
        finally:
            self._loading.remove(name)
        return json_response(self._card(Selection(base.model, name)))

    async def unload_adapter(self, request: Request) -> Response:
        require_admin()
        name = convert(await read_object(request), UnloadAdapterBody).lora_name
        owners = [model for model in self._catalog if name in model.info.adapters]
        if not owners:
            loaded = ", ".join(adapter for model in self._catalog for adapter in model.info.adapters)
            message = f"No adapter is named '{name}'. Adapters: {loaded or 'none'}."
            raise HandrailError(message, ErrorCode.NOT_FOUND)
        for model in owners:
            await ask(model, UnloadAdapter(name), Done)
        return json_response({"id": name, "object": "model", "deleted": True})

    def _listed(self, request: Request) -> list[Model]:
        if "name" not in request.path_params:
            return [*checkpoints_for(self._catalog, request), *filter(has_role, self._catalog)]
        model = addressed_model(self._catalog, request)
        return [model] if has_role(model) else checkpoints_for(self._catalog, request)

    def _card(self, selection: Selection) -> Json:
        return {
            "id": selection.name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "handrail",
            "parent": selection.model.info.name if selection.adapter else None,
        }
