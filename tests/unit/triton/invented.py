"""Tensor models that live in the test's own process, and ensembles of them."""

import inspect
import json
import struct
from contextlib import aclosing

from handrail.core.events import TensorResult
from handrail.core.model import Activity, ModelInfo, ModelKind, ModelsByName, ModelState
from handrail.core.requests import TensorRequest
from handrail.core.streams import GeneratorModel, stream
from handrail.core.tensors import Tensor
from handrail.schemas.model_config import is_decoupled, parse_config
from handrail.triton.ensemble.model import Ensemble
from handrail.triton.ensemble.steps import check_ensemble
from handrail.triton.signatures import signature_of


def number(name, value, shape=(1,)):
    return Tensor(name, "INT32", shape, struct.pack("<i", value))


def numbers(tensors):
    return {tensor.name: struct.unpack("<i", tensor.data)[0] for tensor in tensors}


def declare(entries):
    """A name stands for one INT32, which is optional if the name ends in a question mark."""
    return [
        {"name": entry.rstrip("?"), "data_type": "TYPE_INT32", "dims": [1]}
        | ({"optional": True} if entry.endswith("?") else {})
        if isinstance(entry, str)
        else entry
        for entry in entries
    ]


def step(model_name, inputs, outputs, **fields):
    return {
        "model_name": model_name,
        "model_version": -1,
        "input_map": inputs,
        "output_map": outputs,
    } | fields


def _info(config, version=1):
    return ModelInfo(
        config["name"],
        ModelKind.TRITON,
        version,
        signature_of(config),
        json.dumps(config),
        is_ensemble="ensemble_scheduling" in config,
        is_decoupled=is_decoupled(config),
    )


class Invented(GeneratorModel):
    """`answer` takes numbers by name. It returns a dict of them, or yields dicts and events."""

    def __init__(self, info, answer):
        self.info, self._answer = info, answer
        self.state = ModelState.READY
        self.activity = Activity(0, 0)
        self.says_ready = True
        self.requests = []
        self.open = self.most_open = 0

    async def is_ready(self):
        return self.says_ready

    async def answer(self, request):
        self.requests.append(request)
        assert request.takes_stream == self.info.is_decoupled
        answer = self._answer(**numbers(self.info.signature.admit(request).inputs))
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if not self.info.is_decoupled:
                yield self.result(await answer if inspect.isawaitable(answer) else answer)
                return
            async with aclosing(answer):
                async for item in answer:
                    yield self.result(item, is_last=False) if isinstance(item, dict) else item
        finally:
            self.open -= 1

    def result(self, values, *, is_last=True):
        shape = (1, 1) if self.info.signature.max_batch_size else (1,)
        return TensorResult(tuple(number(*item, shape) for item in values.items()), is_last=is_last)


class Models(ModelsByName):
    def add(self, name, answer, inputs=("x",), outputs=("y",), version=1, **fields):
        policy = {"model_transaction_policy": {"decoupled": inspect.isasyncgenfunction(answer)}}
        model = Invented(_info(_config(name, inputs, outputs, policy | fields), version), answer)
        self.put(
            name, [*(old for old in self if old.info.name == name and old.info.version != version), model]
        )
        return model

    def ensemble(
        self, steps, inputs=("a",), outputs=("z",), name="chain", max_inflight=0, max_waiting=4096, **fields
    ):
        scheduling = {"ensemble_scheduling": {"step": steps, "max_inflight_requests": max_inflight}}
        config = check_ensemble(_config(name, inputs, outputs, scheduling | fields), self)
        self.put(name, [Ensemble(_info(config), self, max_waiting)])
        return self.find(name)


def _config(name, inputs, outputs, fields):
    return parse_config(json.dumps({"input": declare(inputs), "output": declare(outputs)} | fields), name)


def request(shape=(1,), fields=None, **values):
    return TensorRequest(tuple(number(*item, shape) for item in values.items()), **fields or {})


async def collect(model, request):
    async with aclosing(stream(model, request)) as events:
        return [event async for event in events]
