"""What all views share: a config, the check of a request against it, and statistics."""

import json
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from handrail.core.events import Event, TensorResult
from handrail.core.model import Activity, Model, ModelInfo, ModelState
from handrail.core.requests import Request, TensorRequest
from handrail.core.signature import RESERVED_PARAMETERS
from handrail.core.statistics import Statistics
from handrail.core.streams import GeneratorModel
from handrail.core.tensors import BYTES, Tensor, pack_strings
from handrail.schemas.model_config import Config, parse_config
from handrail.timing.record import name_model
from handrail.triton.ensemble.ports import input_port
from handrail.triton.signatures import signature_of
from handrail.triton.statistics import RequestOutcome

_BACKEND = "handrail"

# The generate extension repeats a request's id among its parameters.
_ADDRESSED_TO_THE_SERVER = frozenset((*RESERVED_PARAMETERS, "id"))


class TensorView(GeneratorModel):
    def __init__(self, model: Model, inputs: list[Config], outputs: list[Config]) -> None:
        declared = {"backend": _BACKEND, "input": inputs, "output": outputs}
        config = parse_config(json.dumps(declared), model.info.name)
        config |= {"instance_group": [], "default_model_filename": ""}  # it runs in the model's own worker
        self.statistics = Statistics()
        self._model = model
        self._signature = signature_of(config)
        self.info: ModelInfo = replace(model.info, signature=self._signature, config_json=json.dumps(config))

    @property
    def state(self) -> ModelState:
        return self._model.state

    @property
    def details(self) -> dict[str, str]:
        return self._model.details

    @property
    def activity(self) -> Activity:
        return self._model.activity

    async def is_ready(self) -> bool:
        return self.state.is_healthy

    async def answer(self, request: Request) -> AsyncGenerator[Event, None]:
        assert isinstance(request, TensorRequest)
        name_model(self.info.name)
        with RequestOutcome(self.statistics) as outcome:
            request = self._admit(request)
            outcome.begin(rows=1)
            async with aclosing(self._results(request)) as results:
                async for result in results:
                    outcome.note(result)
                    yield result

    @abstractmethod
    def _results(self, request: TensorRequest) -> AsyncGenerator[TensorResult, None]:
        """The request has been checked. It has the outputs that it named, and only the model's parameters."""

    def _admit(self, request: TensorRequest) -> TensorRequest:
        inputs = tuple(map(self._without_batch, request.inputs))
        self._signature.admit(replace(request, inputs=inputs))
        given = request.parameters
        parameters = {name: given[name] for name in given if name not in _ADDRESSED_TO_THE_SERVER}
        return replace(request, inputs=inputs, parameters=parameters)

    def _without_batch(self, tensor: Tensor) -> Tensor:
        """Clients of TensorRT-LLM's models send a batch of one."""
        if tensor.name not in self._signature.inputs:
            return tensor
        return input_port(self._signature, tensor.name).fit(tensor, is_batched=True)


def declare(name: str, datatype: str, size: int = 1) -> Config:
    """An input or output of a config."""
    return {"name": name, "data_type": f"TYPE_{'STRING' if datatype == BYTES else datatype}", "dims": [size]}


def string_tensor(name: str, value: bytes) -> Tensor:
    return Tensor(name, BYTES, (1,), pack_strings([value]))
