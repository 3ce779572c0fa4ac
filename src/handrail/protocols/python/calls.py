"""One call from Python: its request, whatever the kind of model, and the values that its events become."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, HandlerItem, HandlerResult, TensorFault, TensorResult, Text
from handrail.core.limits import RequestLimits
from handrail.core.model import Catalog, ModelInfo, ModelKind
from handrail.core.requests import Request
from handrail.protocols.python.arrays import arrays_of, read_tensor_options, read_tensor_request
from handrail.protocols.python.generations import read_generation
from handrail.protocols.python.handlers import handler_value, read_handler_request


@dataclass(frozen=True, slots=True)
class PythonCall:
    model: ModelInfo
    request: Request

    def pieces(self, events: Iterable[Event]) -> Iterator[Any]:
        for event in events:
            match event:
                case Text():
                    yield event.text
                case HandlerResult() | HandlerItem():
                    yield handler_value(event)
                case TensorResult():
                    yield arrays_of(event)
                case TensorFault():
                    raise HandrailError(event.message, event.code)

    def whole(self, events: list[Event]) -> Any:
        pieces = list(self.pieces(events))
        if self.model.kind is ModelKind.ENGINE:
            return "".join(pieces)
        if self.model.kind is ModelKind.HANDLER:
            return pieces[0] if events and isinstance(events[0], HandlerResult) else pieces
        if not (pieces or self.model.is_decoupled):
            raise HandrailError(f"The model '{self.model.name}' ended without an answer.", ErrorCode.INTERNAL)
        return pieces if self.model.is_decoupled else pieces[0]


def find_info(catalog: Catalog, name: str) -> ModelInfo:
    if name not in (names := list(dict.fromkeys(model.info.name for model in catalog))):
        raise HandrailError(
            f"No model is named {name!r}; there are: {', '.join(names)}.", ErrorCode.NOT_FOUND
        )
    return catalog.find(name).info


def read_call(
    catalog: Catalog, name: str, inputs: object, options: dict[str, Any], limits: RequestLimits
) -> PythonCall:
    """An option that is None was not given."""
    options = {option: value for option, value in options.items() if value is not None}
    info = find_info(catalog, name)
    match info.kind:
        case ModelKind.ENGINE:
            return PythonCall(info, read_generation(info, inputs, options, limits))
        case ModelKind.HANDLER:
            return PythonCall(info, read_handler_request(inputs, options))
        case ModelKind.TRITON:
            chosen = read_tensor_options(options)
            info = catalog.find(name, chosen.version).info
            return PythonCall(info, read_tensor_request(info, inputs, chosen))
