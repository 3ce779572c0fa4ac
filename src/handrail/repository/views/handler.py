"""A handler or pipeline under /v2: the JSON of its HTTP body goes in, and the JSON of its reply comes out."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from handrail.core.errors import HandrailError
from handrail.core.events import HandlerItem, HandlerResult, TensorResult
from handrail.core.model import Model
from handrail.core.requests import HandlerRequest, Parameters, TensorRequest
from handrail.core.streams import stream
from handrail.core.tensors import BYTES, unpack_strings
from handrail.repository.views.view import TensorView, declare, string_tensor
from handrail.triton.streams import require_stream

_INPUT = "json_input"
_OUTPUT = "json_output"
_JSON = "application/json"
_YIELDS = "The handler yields its results"


class HandlerView(TensorView):
    def __init__(self, model: Model) -> None:
        super().__init__(model, [declare(_INPUT, BYTES)], [declare(_OUTPUT, BYTES)])

    async def _results(self, request: TensorRequest) -> AsyncGenerator[TensorResult, None]:
        if request.parameters:
            names = ", ".join(request.parameters)
            raise HandrailError(f"A handler takes no request parameters; put these in '{_INPUT}': {names}.")
        [body] = unpack_strings(request.inputs[0])
        async with aclosing(stream(self._model, HandlerRequest(body, _JSON, _JSON))) as events:
            async for event in events:
                assert isinstance(event, HandlerResult | HandlerItem)
                if isinstance(event, HandlerResult):
                    notes: Parameters = {"truncated_inputs": event.truncated} if event.truncated else {}
                    yield TensorResult((string_tensor(_OUTPUT, bytes(event.body)),), notes)
                    return
                require_stream(request, _YIELDS)
                yield TensorResult((string_tensor(_OUTPUT, bytes(event.body)),), is_last=False)
        require_stream(request, _YIELDS)
