"""Engines and handlers as tensor models, over models that play a script."""

import asyncio
import base64
import json
import re
import struct

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, FinishReason, HandlerItem, HandlerResult, Text
from handrail.core.model import ModelKind
from handrail.core.requests import (
    GenerationRequest,
    HandlerRequest,
    MarkedText,
    Media,
    Message,
    Modality,
    Sampling,
    TensorRequest,
)
from handrail.core.streams import stream
from handrail.core.tensors import ELEMENT_FORMATS, Tensor, pack_strings, unpack_strings
from handrail.repository.views import tensor_view
from handrail.schemas.model_config import parse_config
from handrail.triton.signatures import signature_of
from tests.unit.protocols.scripted import FOREVER, ScriptedModel, finished
from tests.unit.triton.invented import Models, collect, step

REPLY = [Accepted(), Text("Hel"), Text("lo"), finished(FinishReason.LENGTH)]


def strings(name, *values, shape=None):
    data = pack_strings(value.encode(errors="surrogateescape") for value in values)
    return Tensor(name, "BYTES", shape or (len(values),), data)


def scalar(name, datatype, value):
    return Tensor(name, datatype, (1,), struct.pack(f"<{ELEMENT_FORMATS[datatype]}", value))


def values(result):
    return {
        tensor.name: unpack_strings(tensor)[0]
        if tensor.datatype == "BYTES"
        else struct.unpack("<I", tensor.data)[0]
        for tensor in result.outputs
    }


def generate(*inputs, model=None, **fields):
    request = TensorRequest((strings("text_input", "Hi"), *inputs), **fields)
    return asyncio.run(collect(tensor_view(model or ScriptedModel(REPLY)), request))


def generation(*inputs, **parameters):
    model = ScriptedModel(REPLY)
    generate(*inputs, model=model, parameters=parameters)
    return model.requests[0]


def call(script, **fields):
    model = ScriptedModel(script, kind=ModelKind.HANDLER)
    return model, asyncio.run(
        collect(tensor_view(model), TensorRequest((strings("json_input", "{}"),), **fields))
    )


@pytest.mark.parametrize("kind", [ModelKind.ENGINE, ModelKind.HANDLER])
def test_the_config_is_a_triton_config_that_gives_the_signature(kind):
    info = tensor_view(ScriptedModel(kind=kind)).info
    assert signature_of(parse_config(info.config_json, "other")) == info.signature
    assert (json.loads(info.config_json)["name"], info.is_decoupled) == ("base", False)


def test_the_reply_is_one_response_and_its_summary_comes_only_when_asked_for():
    assert [values(result) for result in generate()] == [{"text_output": b"Hello"}]
    [named] = generate(output_names=("num_input_tokens",), parameters={"return_finish_reason": True})
    assert values(named) == {"finish_reason": b"length", "num_input_tokens": 5}


def test_a_stream_gives_each_piece_and_needs_a_caller_that_takes_one():
    options = scalar("stream", "BOOL", True), scalar("return_num_output_tokens", "BOOL", True)
    assert [(values(result), result.is_last) for result in generate(*options, takes_stream=True)] == [
        ({"text_output": b"Hel"}, False),
        ({"text_output": b"lo"}, False),
        ({"text_output": b"", "num_output_tokens": 2}, True),
    ]
    with pytest.raises(HandrailError, match="'stream', so it needs a streaming call") as caught:
        generate(*options)
    assert caught.value.code is ErrorCode.UNSUPPORTED


def test_an_option_is_an_input_before_it_is_json_before_it_is_a_parameter():
    packed = {"max_tokens": 2, "temperature": "0.5", "top_k": -1, "stop": "\n", "seed": None, "n": 1}
    inputs = scalar("max_tokens", "INT32", 1), strings("sampling_parameters", json.dumps(packed))
    assert generation(*inputs, max_tokens=3, temperature=2, lora_name="poet", id="7", priority=1) == (
        GenerationRequest("Hi", Sampling(True, 0.5, top_k=0), max_new_tokens=1, stop=("\n",), adapter="poet")
    )


def test_it_takes_the_batches_of_one_and_the_empty_lists_of_tensorrt_llm_clients():
    inputs = strings("stop_words", "a", "b", shape=(1, 2)), strings("bad_words", "", shape=(1, 1))
    inputs += (Tensor("stop_token_ids", "INT32", (2,), bytes([7, 0, 0, 0, 9, 0, 0, 0])),)
    got = generation(*inputs, scalar("seed", "UINT64", 4), exclude_input_in_output=False, ignore_eos=True)
    assert got == GenerationRequest(
        "Hi", Sampling(seed=4), stop=("a", "b"), stop_token_ids=(7, 9), ignore_eos=True, echo_prompt=True
    )


def test_pictures_go_to_the_prompts_placeholders_or_into_a_chat():
    image, media = strings("image", base64.b64encode(b"png").decode()), Media(Modality.IMAGE, b"png")
    assert generation(image).prompt == MarkedText("Hi", (media,))
    assert generation(image, apply_chat_template=True).prompt == (Message("user", (media, "Hi")),)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"end_id": 2}, "no option 'end_id'; it has: stream, max_tokens"),
        ({"max_tokens": 0}, "Invalid 'max_tokens': Expected `int` >= 1"),
        ({"top_p": "most"}, "Invalid 'top_p'"),
        ({"temperature": "nan"}, "Invalid 'temperature'"),
        ({"stop": "x" * 1025}, "Invalid 'stop'"),
        ({"beam_width": 2}, "'beam_width' is supported only as 1"),
        ({"bad_words": "rude"}, "'bad_words' is supported only as []"),
        ({"image": "not base64!"}, "neither a URL nor valid base64"),
        ({"sampling_parameters": '{"best_of": 2}'}, "no option 'best_of'"),
        ({"sampling_parameters": "[]"}, "must hold a JSON object"),
        ({"sampling_parameters": '{"stop": "\\ud800"}'}, "must hold a JSON object"),
        ({"sampling_parameters": '{"stop":' + "[" * 100_000}, "must hold a JSON object"),
        ({"sampling_parameters": '{"sampling_parameters": "{}"}'}, "cannot hold itself"),
        (scalar("temperature", "FP32", float("nan")), "Invalid 'temperature'"),
        (scalar("max_tokens", "INT64", 1), "data-type is 'INT64'"),
        (strings("stop", *"x" * 17), "Invalid 'stop'"),
        (strings("stop", "a\udcff"), "Byte 1 of the input 'stop' is not UTF-8"),
        (Tensor("stop", "BYTES", (2,), pack_strings([b"one"])), "do not fill the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(given, cause):
    with pytest.raises(HandrailError, match=re.escape(cause)):
        generation(**given) if isinstance(given, dict) else generation(given)


def test_closing_a_stream_cancels_the_generation():
    model = ScriptedModel([Accepted(), Text("a"), FOREVER])
    view = tensor_view(model)

    async def read_one():
        results = stream(view, TensorRequest((strings("text_input", "Hi"),), (), "", {"stream": True}, True))
        await anext(results)
        await results.aclose()
        return model.open_streams

    assert asyncio.run(read_one()) == 0
    assert (view.statistics.success.count, view.statistics.fail.count) == (0, 1)


def test_in_an_ensemble_a_view_takes_only_the_parameters_that_it_knows():
    model, models = ScriptedModel(REPLY), Models()
    models.put("base", [tensor_view(model)])
    text = {"data_type": "TYPE_STRING", "dims": [1]}
    steps = [step("base", {"text_input": "a"}, {"text_output": "z"})]
    ensemble = models.ensemble(steps, [text | {"name": "a"}], [text | {"name": "z"}])
    request = TensorRequest((strings("a", "Hi"),), parameters={"max_tokens": 3, "for_another_step": 1})
    assert [values(result) for result in asyncio.run(collect(ensemble, request))] == [{"z": b"Hello"}]
    assert model.requests[0].max_new_tokens == 3
    request = TensorRequest(request.inputs, parameters={"stream": True}, takes_stream=True)
    with pytest.raises(HandrailError, match="'stream', but of an ensemble's steps only a decoupled"):
        asyncio.run(collect(ensemble, request))


def test_a_handler_takes_and_gives_json_and_its_errors_keep_their_codes():
    model, [result] = call([HandlerResult(b"[1]", "application/json")])
    assert model.requests == [HandlerRequest(b"{}", "application/json", "application/json")]
    assert (values(result), result.is_last) == ({"json_output": b"[1]"}, True)
    with pytest.raises(HandrailError, match=r"^Busy\.$") as caught:
        call([HandrailError("Busy.", ErrorCode.UNAVAILABLE)])
    assert caught.value.code is ErrorCode.UNAVAILABLE
    with pytest.raises(HandrailError, match="put these in 'json_input': top_k"):
        call([], parameters={"top_k": 1})


@pytest.mark.parametrize("items", [[], [b"1", b"2"]])
def test_a_handler_that_yields_needs_a_caller_that_takes_a_stream(items):
    script = list(map(HandlerItem, items))
    assert [values(result)["json_output"] for result in call(script, takes_stream=True)[1]] == items
    with pytest.raises(HandrailError, match="yields its results, so it needs a streaming call"):
        call(script)
