"""Creates, counts, returns and deletes responses."""

from dataclasses import dataclass

import msgspec
from starlette.responses import Response

from handrail.core.access import Caller, current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.model import Catalog
from handrail.core.requests import GenerationRequest, Message
from handrail.protocols.generation.block_replies import answer_in_blocks, count_prompt_tokens
from handrail.protocols.generation.fields import interpret, read_object
from handrail.protocols.generation.names import Selection, checkpoints_for, select
from handrail.protocols.generation.turns import join_turns
from handrail.protocols.http import Json, PlainResponse, Request, json_response
from handrail.protocols.offload import offload
from handrail.protocols.openai.responses.body import ResponseBody, parse_response, response_generation
from handrail.protocols.openai.responses.items import ItemReference, read_item
from handrail.protocols.openai.responses.store import ResponseStore, StoredResponse
from handrail.protocols.openai.responses.writer import ResponseEventWriter, response_id_of

_MESSAGE_BYTES = 64  # of JSON that takes as long to read as a stored message does to join


@dataclass(frozen=True, slots=True)
class _ResponseRequest:
    body: ResponseBody
    selection: Selection
    conversation: tuple[Message, ...]
    generation: GenerationRequest


class ResponseEndpoints:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._store = ResponseStore()

    async def create(self, request: Request) -> Response:
        asked, caller = await self._read(request), current_caller.get()
        model = asked.selection.model

        def keep(document: Json, output: dict[str, Message]) -> bool:
            stored = StoredResponse(
                model.info.name, asked.conversation, output, msgspec.json.encode(document)
            )
            return self._store.keep(caller, document["id"], stored)

        writer = ResponseEventWriter(asked.body, asked.selection.name, keep)
        return await answer_in_blocks(model, asked.generation, writer, streams=asked.body.stream)

    async def count(self, request: Request) -> Response:
        asked = await self._read(request)
        tokens = await count_prompt_tokens(asked.selection.model, asked.generation)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    async def retrieve(self, request: Request) -> Response:
        if b"stream=true" in request.query.lower().split(b"&"):
            raise HandrailError("A stored response cannot be streamed again.", ErrorCode.UNSUPPORTED)
        stored = self._store.find(current_caller.get(), self._addressed_id(request))
        return PlainResponse(stored.document, b"application/json")

    async def delete(self, request: Request) -> Response:
        self._store.delete(current_caller.get(), response_id := self._addressed_id(request))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def _addressed_id(self, request: Request) -> str:
        checkpoints_for(self._catalog, request)  # which refuses a prefix that names no checkpoint
        return request.path_params["id"]

    async def _read(self, request: Request) -> _ResponseRequest:
        models, data = checkpoints_for(self._catalog, request), await read_object(request)
        body, caller = await interpret(data, lambda: parse_response(data)), current_caller.get()
        selection = select(models, body.model)
        # The store belongs to the event loop, and the rest may leave it.
        earlier: list[Message] = []
        if body.previous_response_id is not None:
            previous = self._store.find(caller, body.previous_response_id)
            earlier = [*previous.conversation, *previous.output.values()]
        items = [] if isinstance(body.input, str) else body.input
        stored = self._find_items(caller, [item.id for item in items if isinstance(item, ItemReference)])

        def translate() -> _ResponseRequest:
            said = [Message("user", (body.input,))] if isinstance(body.input, str) else []
            conversation = join_turns([*earlier, *said, *(read_item(item, stored) for item in items)])
            generation = response_generation(body, conversation, selection.adapter)
            return _ResponseRequest(body, selection, conversation, generation)

        return await offload(len(request.body) + _MESSAGE_BYTES * len(earlier), translate)

    def _find_items(self, caller: Caller, item_ids: list[str]) -> dict[str, Message]:
        found: dict[str, Message] = {}
        for item_id in item_ids:
            if item_id in found:  # or a small body could ask for a huge prompt
                raise HandrailError(f"'input' refers to the item '{item_id}' more than once.")
            if not (item := self._store.find(caller, response_id_of(item_id)).output.get(item_id)):
                raise HandrailError(f"No item with the id '{item_id[:256]}' is stored.", ErrorCode.NOT_FOUND)
            found[item_id] = item
        return found
