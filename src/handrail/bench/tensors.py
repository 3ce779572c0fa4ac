"""The inputs of a KServe request, made up from the model's config."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import msgspec

from handrail.bench.options import Workload
from handrail.bench.prompts import PromptGenerator
from handrail.core.errors import HandrailError
from handrail.core.tensors import BF16, BYTES, ELEMENT_FORMATS, Tensor, pack_strings

Parameters = dict[str, bool | int | float | str]

_LENGTH = "max_tokens"
_STREAM = "stream"
_SWITCHES = ("ignore_eos", "return_num_input_tokens", "return_num_output_tokens")
_HANDLER_BODY = "json_input"
_MAX_ELEMENTS = 2**27


class TensorConfig(msgspec.Struct):
    name: str
    data_type: str
    dims: list[int] = []
    optional: bool = False


class _TransactionPolicy(msgspec.Struct):
    decoupled: bool = False


class TritonConfig(msgspec.Struct):
    """The parts of Triton's config that shape a request. Unlike the metadata, it says what is optional."""

    name: str
    backend: str = ""
    max_batch_size: int = 0
    input: list[TensorConfig] = []
    model_transaction_policy: _TransactionPolicy = msgspec.field(default_factory=_TransactionPolicy)
    sequence_batching: dict[str, Any] | None = None

    @property
    def is_view(self) -> bool:
        """A handler or a checkpoint, shown as a model that takes tensors."""
        return self.backend == "handrail"

    @property
    def streams(self) -> bool:
        return self.model_transaction_policy.decoupled or (self.is_view and self.takes(_STREAM))

    def takes(self, name: str) -> bool:
        return any(port.name == name for port in self.input)


@dataclass(frozen=True, slots=True)
class SyntheticInput:
    name: str
    datatype: str
    shape: tuple[int, ...]
    value: bool | int | None  # of every element; None for text, which differs in each request


class SyntheticInputs:
    """Requests of one row, with 1 for every free size and every number: a valid count, index and mask."""

    def __init__(self, config: TritonConfig, work: Workload, *, streams: bool) -> None:
        self._is_sequence = config.sequence_batching is not None
        self._wraps_text = config.is_view and config.takes(_HANDLER_BODY)
        self._work = work
        self._prompts = PromptGenerator(work.prompt_tokens)
        chosen = {_LENGTH: work.new_tokens, _STREAM: streams, **dict.fromkeys(_SWITCHES, True)}
        needs_none = all(port.optional for port in config.input)
        ports = [port for port in config.input if needs_none or not port.optional or port.name in chosen]
        self.inputs = [_input(config, port, chosen.get(port.name, 1)) for port in ports]
        self.counts_tokens = config.takes("return_num_output_tokens")
        if work.max_new_tokens and not (config.takes(_LENGTH) or self._wraps_text):
            raise HandrailError(f"--max-new-tokens needs an input '{_LENGTH}', which '{config.name}' lacks.")
        if work.prompt_tokens and all(one.value is not None for one in self.inputs):
            raise HandrailError(f"--prompt-tokens needs an input of text, which '{config.name}' lacks.")
        self._numbers = {one.name: self._tensor(one, 0) for one in self.inputs if one.value is not None}

    def tensors(self, number: int) -> list[Tensor]:
        return [self._numbers.get(one.name) or self._tensor(one, number) for one in self.inputs]

    def values(self, one: SyntheticInput, number: int) -> list[Any]:
        count = math.prod(one.shape)
        if one.value is not None:
            return [one.value] * count
        texts = [self._prompts.text(number * count + index) for index in range(count)]
        if self._wraps_text:
            return [msgspec.json.encode(handler_body(text, self._work)).decode() for text in texts]
        return texts

    def parameters(self, number: int) -> Parameters:
        if not self._is_sequence:
            return {}
        return {"sequence_id": number + 1, "sequence_start": True, "sequence_end": True}

    def _tensor(self, one: SyntheticInput, number: int) -> Tensor:
        return pack(one.name, one.datatype, one.shape, self.values(one, number))


def pack(name: str, datatype: str, shape: tuple[int, ...], values: list[Any]) -> Tensor:
    try:
        if datatype == BYTES:
            data = pack_strings(map(str.encode, values))
        elif datatype == BF16:
            data = b"".join(struct.pack("<f", value)[2:] for value in values)
        else:
            data = struct.pack(f"<{len(values)}{ELEMENT_FORMATS[datatype]}", *values)
    except (KeyError, OverflowError, TypeError, struct.error) as error:
        raise HandrailError(f"The values of '{name}' do not fit the datatype {datatype}.") from error
    return Tensor(name, datatype, shape, data)


def read_config(document: object) -> TritonConfig:
    try:
        return msgspec.convert(document, TritonConfig, strict=False)
    except msgspec.ValidationError as error:
        raise HandrailError(f"The server's config of the model cannot be read: {error}.") from error


def handler_body(prompt: str, work: Workload) -> dict[str, Any]:
    """A handler may take no parameters at all, so it gets none that the user did not ask for."""
    parameters = {"parameters": {"max_new_tokens": work.max_new_tokens}} if work.max_new_tokens else {}
    return {"inputs": prompt, **parameters}


def _input(config: TritonConfig, port: TensorConfig, value: int) -> SyntheticInput:
    datatype = port.data_type.removeprefix("TYPE_").replace("STRING", BYTES)
    shape = (1,) * (config.max_batch_size > 0) + tuple(1 if size < 0 else size for size in port.dims)
    if datatype not in (*ELEMENT_FORMATS, BYTES, BF16) or math.prod(shape) > _MAX_ELEMENTS:
        raise HandrailError(f"Cannot make up '{port.name}', a {datatype} of {list(shape)}; use --data.")
    values = {BYTES: None, "BOOL": bool(value)}
    return SyntheticInput(port.name, datatype, shape, values.get(datatype, int(value)))
