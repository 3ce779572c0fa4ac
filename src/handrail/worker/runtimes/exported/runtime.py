"""Answers a batch with one run of the model."""

import json
import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import TensorResult
from handrail.core.requests import TensorRequest
from handrail.core.runtime import Call
from handrail.core.specs import TritonSpec
from handrail.worker.faults import failure_for
from handrail.worker.runtimes.exported.arrays import Arrays, datatype_of, to_array, to_tensor
from handrail.worker.runtimes.exported.joining import BatchJoiner
from handrail.worker.runtimes.exported.states import SequenceStates

logger = logging.getLogger("handrail")


class ExportedModel(Protocol):
    device: str  # "CPU", "GPU" or "MODEL"
    may_hold_state: bool  # inside itself, where a second run of a request would change it twice
    may_join: bool  # no input is known to lack the batch's axis

    def run(self, inputs: Arrays, output_names: Collection[str]) -> Arrays:
        """HandrailError: the model failed, with words for the client."""


@dataclass(frozen=True, slots=True)
class _DecodedCall:
    call: Call
    request: TensorRequest
    inputs: Arrays  # with its sequence's state


class ExportedRuntime:
    def __init__(self, model: ExportedModel, spec: TritonSpec) -> None:
        config = json.loads(spec.config_json)
        self.details = {"version": str(spec.version), "backend": spec.backend, "instance": model.device}
        self._model = model
        self._name = spec.name
        self._joiner = BatchJoiner(config, may_join=model.may_join, must_join=model.may_hold_state)
        self._states = SequenceStates(config, Path(spec.model_folder))
        self._datatypes = {entry["name"]: datatype_of(entry) for entry in config["output"]}

    def execute(self, calls: Sequence[Call]) -> None:
        # The front has put only equal shapes together, but has not seen the states'.
        groups: defaultdict[object, list[_DecodedCall]] = defaultdict(list)
        for call in calls:
            request = call.request
            assert isinstance(request, TensorRequest)
            try:
                state = self._states.read(request)
                inputs = {tensor.name: to_array(tensor) for tensor in request.inputs} | state
            except HandrailError as error:
                call.fail(error)
                if self._model.may_hold_state:  # the rest would move up into each other's slots
                    self._fail_together(calls)
                    return
            else:
                groups[self._joiner.layout(inputs)].append(_DecodedCall(call, request, inputs))
        for group in groups.values():
            self._answer(group, is_only_run=len(groups) == 1)

    def close(self) -> None:
        """The process's end frees the model."""

    def _answer(self, group: list[_DecodedCall], *, is_only_run: bool = False) -> bool:
        """Returns whether all of them succeeded."""
        inputs = [one.inputs for one in group]
        names = {name for one in group for name in one.request.output_names}
        try:
            outputs = self._model.run(self._joiner.join(inputs), names.union(self._states.outputs.values()))
            results = self._joiner.split(outputs, inputs)
        except HandrailError as error:
            return self._recover(group, error)
        for one, result in zip(group, results, strict=True):
            self._states.write(one.request, result)
            tensors = (
                to_tensor(name, self._datatypes[name], result[name]) for name in one.request.output_names
            )
            # A reply that waits is not copied, and the next run may overwrite what the model returned.
            one.call.ends_with_batch = is_only_run
            one.call.finish(TensorResult(tuple(tensors)))
        return True

    def _recover(self, group: list[_DecodedCall], error: HandrailError) -> bool:
        """The error may quote any of the requests, so it goes only to one that ran alone."""
        if len(group) > 1 and not self._model.may_hold_state:
            succeeded = [self._answer([one]) for one in group]
            if all(succeeded):
                logger.warning("'%s' ran a batch's requests one by one. %s", self._name, error.message)
            return all(succeeded)
        if error.code is not ErrorCode.INVALID:
            logger.error("The model '%s' failed: %s", self._name, error.__cause__ or error.message)
        failure = failure_for(error, group[0].call)
        if len(group) == 1:
            group[0].call.fail(failure)
        else:
            self._fail_together([one.call for one in group])
        return False

    def _fail_together(self, calls: Sequence[Call]) -> None:
        message = f"A request of this batch failed, and '{self._name}' may hold state, so none is run again."
        for call in calls:
            call.fail(HandrailError(message, ErrorCode.USER_CODE))
