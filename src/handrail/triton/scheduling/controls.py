"""The extra inputs that tell a model where in its sequence a request stands."""

import struct
from dataclasses import replace

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.tensors import BYTES, ELEMENT_FORMATS, Tensor, pack_strings, zeros
from handrail.schemas.model_config import Config

SequenceId = int | str

_KINDS = ("READY", "CORRID", "END", "START")  # in the order that a model finds them on Triton
_PAIR_DATATYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_DATATYPES = {f"TYPE_{name}": name for name in ("UINT64", "INT64", "UINT32", "INT32")} | {
    "TYPE_STRING": BYTES
}


class ControlInputs:
    def __init__(self, config: Config) -> None:
        self._shape = (1, 1) if config["max_batch_size"] else (1,)
        self._flags: dict[str, tuple[Tensor, ...]] = {}  # by kind: false, then true
        self._id: Tensor | None = None
        declared = _controls_by_kind(config)
        for kind, (name, control) in declared.items():
            if kind == "CORRID":
                self._id = zeros(name, _id_datatype(name, control), self._shape)
            else:
                self._flags[kind] = self._read_pair(name, control)
        self._kinds = [kind for kind in _KINDS if kind in declared]

    @property
    def identifies_by_position(self) -> bool:
        """The model is told which slots are ready, but not whose they are."""
        return "READY" in self._flags and self._id is None

    def attach(self, request: TensorRequest, sequence_id: SequenceId) -> TensorRequest:
        given = request.parameters
        values = {"READY": True, "START": given.get("sequence_start"), "END": given.get("sequence_end")}
        controls = (
            self._id_tensor(sequence_id) if kind == "CORRID" else self._flags[kind][bool(values[kind])]
            for kind in self._kinds
        )
        return replace(request, inputs=(*controls, *request.inputs))

    def detach(self, request: TensorRequest) -> TensorRequest:
        return replace(request, inputs=request.inputs[len(self._kinds) :])

    def blank_like(self, request: TensorRequest) -> TensorRequest:
        """What stands in a slot that is not ready."""
        unset = {false.name: false for false, _ in self._flags.values()}
        inputs = (
            unset.get(each.name) or zeros(each.name, each.datatype, each.shape) for each in request.inputs
        )
        return TensorRequest(tuple(inputs), request.output_names, takes_stream=request.takes_stream)

    def _read_pair(self, name: str, control: Config) -> tuple[Tensor, ...]:
        fields = [field for field in _PAIR_DATATYPES if control[field]]
        if len(fields) != 1 or len(control[fields[0]]) != 2:
            raise HandrailError(
                f"the control input '{name}' needs two values in one of {', '.join(_PAIR_DATATYPES)}"
            )
        datatype = _PAIR_DATATYPES[fields[0]]
        return tuple(
            Tensor(name, datatype, self._shape, _pack(datatype, value)) for value in control[fields[0]]
        )

    def _id_tensor(self, sequence_id: SequenceId) -> Tensor:
        assert self._id
        try:
            return replace(self._id, data=_pack(self._id.datatype, sequence_id))
        except (struct.error, UnicodeEncodeError):
            message = f"The sequence_id {sequence_id!r} does not fit the model's {self._id.datatype} ids."
            raise HandrailError(message) from None


def _controls_by_kind(config: Config) -> dict[str, tuple[str, Config]]:
    names = {entry["name"] for entry in config["input"]}
    declared = {}
    for entry in config["sequence_batching"]["control_input"]:
        name = entry["name"]
        if not name or name in names:
            raise HandrailError(f"a control input needs a name that no other input has, not '{name}'")
        if len(entry["control"]) != 1:
            raise HandrailError(f"the control input '{name}' needs exactly one control")
        (control,) = entry["control"]
        if (kind := control["kind"].removeprefix("CONTROL_SEQUENCE_")) in declared:
            raise HandrailError(f"two control inputs are of the kind {control['kind']}")
        names.add(name)
        declared[kind] = (name, control)
    return declared


def _id_datatype(name: str, control: Config) -> str:
    if control["data_type"] not in _ID_DATATYPES:
        raise HandrailError(f"the control input '{name}' needs a data_type among {', '.join(_ID_DATATYPES)}")
    return _ID_DATATYPES[control["data_type"]]


def _pack(datatype: str, value: object) -> bytes:
    if datatype == BYTES:
        return pack_strings([str(value).encode()])
    return struct.pack(f"<{ELEMENT_FORMATS[datatype]}", value)
