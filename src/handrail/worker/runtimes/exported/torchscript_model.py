"""A TorchScript model, on torch."""

import json
import logging
import warnings
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import TritonSpec
from handrail.worker.runtimes.exported.arrays import Array, Arrays
from handrail.worker.runtimes.exported.configs import (
    choose_device,
    count,
    fed_inputs,
    parameters,
    read_outputs,
    switch,
)
from handrail.worker.runtimes.exported.torchscript_names import place_inputs, place_outputs

_STRING, _BF16 = "TYPE_STRING", "TYPE_BF16"
_FLOATS = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


class TorchScriptModel:
    may_join = True

    def __init__(self, spec: TritonSpec) -> None:
        config = json.loads(spec.config_json)
        self.may_hold_state = "sequence_batching" in config and not config["sequence_batching"]["state"]
        self.device = choose_device(spec, torch.cuda.is_available(), "install a build of torch for CUDA")
        self._target = f"cuda:{spec.device_id}" if self.device == "GPU" else "cpu"
        _configure_torch(config)
        self._is_optimized = not switch(config, "DISABLE_OPTIMIZED_EXECUTION")
        self._grad_mode = torch.inference_mode if switch(config, "INFERENCE_MODE", True) else torch.no_grad
        self._cleans_cache = switch(config, "ENABLE_CACHE_CLEANING") and self.device != "CPU"
        with self._grad_mode():
            self._module = _load(spec.file, None if self.device == "MODEL" else self._target)
        _warn_of_training(spec.name, self._module)
        self._inputs, self._outputs = fed_inputs(config), read_outputs(config)
        for name, (data_type, shape) in (self._inputs | self._outputs).items():
            if data_type == _STRING and set((shape or [])[1:]) - {1}:
                raise HandrailError(
                    f"'{name}' is a List[str] to the model, so it cannot have the shape {shape}"
                )
        schema = self._module.forward.schema
        self._arguments = self._match_inputs(
            [entry["name"] for entry in config["input"]], schema.arguments[1:]
        )
        self._absent = {  # what stands for an optional input that a request leaves out
            one.name: None
            for one in schema.arguments
            if one.type.kind() == "OptionalType" and not one.has_default_value()
        }
        self._places = self._match_outputs(
            [entry["name"] for entry in config["output"]], schema.returns[0].type
        )

    def run(self, inputs: Arrays, output_names: Collection[str]) -> Arrays:
        try:
            with self._grad_mode(), torch.jit.optimized_execution(self._is_optimized):  # type: ignore[attr-defined]
                values = {name: self._to_torch(name, array) for name, array in inputs.items()}
                if self._arguments is None:
                    returned = self._module.forward(values)
                else:
                    given = {self._arguments[name]: value for name, value in values.items()}
                    returned = self._module.forward(**(self._absent | given))
                return {name: self._to_array(name, self._pick(name, returned)) for name in output_names}
        except HandrailError:
            raise
        except Exception as error:
            raise HandrailError(
                f"PyTorch execute failure: {_last_line(error)}", ErrorCode.USER_CODE
            ) from error
        finally:
            if self._cleans_cache:
                torch.cuda.empty_cache()

    def _match_inputs(self, declared: list[str], arguments: list[Any]) -> dict[str, str] | None:
        """None if `forward` takes one dictionary."""
        types = {one.name: str(one.type) for one in arguments}
        if list(types.values()) == ["Dict[str, Tensor]"]:
            placed = None
        else:
            placed = place_inputs(
                declared, [name for name in self._inputs if name not in declared], list(types)
            )
            for one in arguments:
                if not (one.name in placed.values() or one.has_default_value()):
                    raise HandrailError(
                        f"forward takes the argument {one.name}, for which the config has no input"
                    )
        for name, (data_type, _) in self._inputs.items():
            taken, given = types[placed[name]] if placed else "Tensor", _script_type(data_type)
            if taken not in (given, f"Optional[{given}]"):
                raise HandrailError(f"the input '{name}' would be a {given}, where forward takes a {taken}")
        return placed

    def _match_outputs(self, declared: list[str], returned: Any) -> dict[str, int]:
        places = place_outputs(declared, [name for name in self._outputs if name not in declared])
        if str(returned) in ("Dict[str, Tensor]", "List[Tensor]"):  # only a run tells what these hold
            return places
        types = returned.elements() if returned.kind() == "TupleType" else [returned]
        for name, (data_type, _) in self._outputs.items():
            if places[name] >= len(types):
                raise HandrailError(
                    f"the output '{name}' would be result {places[name]}, counting from 0, "
                    f"but forward returns {returned}"
                )
            if str(types[places[name]]) not in (due := _script_type(data_type), f"Optional[{due}]"):
                raise HandrailError(f"the output '{name}' must be a {due}, but is a {types[places[name]]}")
        return places

    def _pick(self, name: str, returned: Any) -> Any:
        is_one = isinstance(returned, list) and self._outputs[name][0] == _STRING
        results: Any = [returned] if is_one or isinstance(returned, torch.Tensor) else returned
        try:
            if (result := results[name if isinstance(results, dict) else self._places[name]]) is not None:
                return result
        except (LookupError, TypeError):
            pass
        keys = f"; its keys are: {', '.join(returned)}" if isinstance(returned, dict) else ""
        raise HandrailError(f"The model returned nothing for the output '{name}'{keys}.", ErrorCode.USER_CODE)

    def _to_torch(self, name: str, array: Array) -> Any:
        if (data_type := self._inputs[name][0]) == _STRING:
            return array.ravel().tolist()
        tensor = torch.from_numpy(array)
        return (tensor.view(torch.bfloat16) if data_type == _BF16 else tensor).to(self._target)

    def _to_array(self, name: str, value: Any) -> Array:
        due, shape = self._outputs[name]
        found = _data_type(value.dtype) if isinstance(value, torch.Tensor) else _STRING
        if found != due:
            message = f"The model returned {found} for the output '{name}', whose data_type is {due}."
            raise HandrailError(message, ErrorCode.USER_CODE)
        if due == _STRING:
            return np.array(value, object).reshape(-1, *(shape or [])[1:])
        array: Array = (value.view(torch.uint16) if due == _BF16 else value).numpy(force=True)
        return array.reshape(1) if shape == [1] and not array.shape else array


def _configure_torch(config: dict[str, Any]) -> None:
    if threads := count(config, "INTRA_OP_THREAD_COUNT"):
        torch.set_num_threads(threads)
    if threads := count(config, "INTER_OP_THREAD_COUNT"):
        torch.set_num_interop_threads(threads)
    torch.backends.cudnn.enabled = not switch(config, "DISABLE_CUDNN")
    for name in _JIT_SWITCHES.keys() & parameters(config):
        getattr(torch._C, _JIT_SWITCHES[name])(switch(config, name))


def _load(file: str, device: str | None) -> Any:
    """As on Triton, it stays in the mode, training or evaluation, that it was saved in."""
    warnings.filterwarnings("ignore", "`torch.jit.load`")  # its advice is for whoever exports a model
    try:
        try:
            return torch.jit.load(file, device)
        except RuntimeError as error:
            if "torchvision::" not in str(error):
                raise
        import_module("torchvision")  # for its operators; it takes seconds
        return torch.jit.load(file, device)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise HandrailError(
            f"torch cannot load {Path(file).name}, which must come from torch.jit.save: {cause}"
        ) from error


def _warn_of_training(name: str, module: Any) -> None:
    """Only if its code reads the mode, which a trace's never does."""
    if getattr(module, "training", False) and 'GetAttr[name="training"]' in str(module.inlined_graph):
        logging.getLogger("handrail").warning(
            "'%s' was saved in training mode, where dropout is random and batch norm mixes the requests of a "
            "batch. Call eval() before torch.jit.script.",
            name,
        )


def _script_type(data_type: str) -> str:
    return "List[str]" if data_type == _STRING else "Tensor"


def _data_type(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return f"TYPE_{_FLOATS.get(name, name.upper())}"


def _last_line(error: Exception) -> str:
    """The lines before it show the model's code, and are for the log."""
    return str(error).strip().rpartition("\n")[2]
