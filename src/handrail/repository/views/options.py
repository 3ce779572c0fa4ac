"""The options of a generation, under the names that clients of Triton's vLLM and TensorRT-LLM models use.

Each may be an input, a key of the JSON in `sampling_parameters`, or a request parameter, and the first
of those wins: vLLM's sample client sends the same options in two of the three.
"""

import struct
from dataclasses import dataclass
from typing import Any

import msgspec

from handrail.core.errors import HandrailError
from handrail.core.requests import TensorRequest
from handrail.core.tensors import BYTES, ELEMENT_FORMATS, Tensor, unpack_strings
from handrail.inputs.json_text import check_counts
from handrail.protocols.generation import sampling
from handrail.protocols.generation.fields import TokenCount, drop_defaults

PROMPT = "text_input"
_JSON_OPTIONS = "sampling_parameters"
_MAX_ELEMENTS = 2**16  # of one input; its option has a lower limit, which is checked once they are unpacked


@dataclass(frozen=True, slots=True)
class Option:
    datatype: str  # of its input
    allowed: Any  # a type that msgspec checks
    is_list: bool = False


_SWITCH = Option("BOOL", bool)
_STOP = Option(BYTES, sampling.StopStrings, is_list=True)

OPTIONS = {
    "stream": _SWITCH,
    "max_tokens": Option("INT32", TokenCount),
    "temperature": Option("FP32", sampling.Temperature),
    "top_k": Option("INT32", sampling.TopKOrNoLimit),
    "top_p": Option("FP32", sampling.Probability),
    "min_p": Option("FP32", sampling.Probability),
    "repetition_penalty": Option("FP32", sampling.RepetitionPenalty),
    "presence_penalty": Option("FP32", sampling.AdditivePenalty),
    "frequency_penalty": Option("FP32", sampling.AdditivePenalty),
    "seed": Option("UINT64", sampling.Seed),
    "stop": _STOP,
    "stop_words": _STOP,
    "stop_token_ids": Option("INT32", sampling.StopTokens, is_list=True),
    "bad_words": Option(BYTES, list[str], is_list=True),
    "beam_width": Option("INT32", int),
    "n": Option("INT32", int),
    "ignore_eos": _SWITCH,
    "exclude_input_in_output": _SWITCH,
    "image": Option(BYTES, list[str], is_list=True),
    "lora_name": Option(BYTES, str),
    "apply_chat_template": _SWITCH,
    "return_finish_reason": _SWITCH,
    "return_num_input_tokens": _SWITCH,
    "return_num_output_tokens": _SWITCH,
    _JSON_OPTIONS: Option(BYTES, str),
}

# Clients send these as a matter of course, at the value at which they ask for nothing.
_ONLY_VALUES = {"bad_words": [], "beam_width": 1, "n": 1}

Options = dict[str, Any]


def read_options(request: TensorRequest) -> tuple[str, Options]:
    """The prompt, and the options that were given."""
    inputs = {tensor.name: _elements(tensor) for tensor in request.inputs}
    [prompt] = inputs.pop(PROMPT)
    if not prompt:
        raise HandrailError(f"The input '{PROMPT}' is empty.")
    from_inputs = _check(
        {name: given if OPTIONS[name].is_list else given[0] for name, given in inputs.items()}
    )
    options = _check(request.parameters) | from_inputs
    if text := options.get(_JSON_OPTIONS):
        options |= _check(_parse(text)) | from_inputs
    return prompt, drop_defaults(options, _ONLY_VALUES)


def _elements(tensor: Tensor) -> list[Any]:
    if (count := tensor.element_count) > _MAX_ELEMENTS:
        raise HandrailError(f"The input '{tensor.name}' has {count} elements; the limit is {_MAX_ELEMENTS}.")
    if tensor.datatype != BYTES:
        return [value for (value,) in struct.iter_unpack(f"<{ELEMENT_FORMATS[tensor.datatype]}", tensor.data)]
    try:
        return [element.decode() for element in unpack_strings(tensor)]
    except UnicodeDecodeError as error:
        raise HandrailError(f"Byte {error.start} of the input '{tensor.name}' is not UTF-8.") from error


def _parse(text: str) -> Options:
    check_counts(encoded := text.encode(errors="surrogatepass"), f"'{_JSON_OPTIONS}'")
    try:
        options = msgspec.json.decode(encoded, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HandrailError(f"'{_JSON_OPTIONS}' must hold a JSON object: {error}.") from error
    if _JSON_OPTIONS in options:
        raise HandrailError(f"'{_JSON_OPTIONS}' cannot hold itself.")
    return options


def _check(given: Options) -> Options:
    return {name: _convert(name, value) for name, value in given.items() if value is not None}


def _convert(name: str, value: object) -> Any:
    if (option := OPTIONS.get(name)) is None:
        raise HandrailError(f"The model has no option '{name}'; it has: {', '.join(OPTIONS)}.")
    if option.is_list:
        # A tensor of one empty string is how TensorRT-LLM's clients send an empty list.
        value = [item for item in (value if isinstance(value, list) else [value]) if item != ""]
    try:
        # Not strict, as vLLM's clients send numbers as strings.
        return msgspec.convert(value, option.allowed, strict=False)
    except msgspec.ValidationError as error:
        raise HandrailError(f"Invalid '{name}': {error}.") from error
