"""What the bodies of `POST /` and TGI's routes become, and how failures are told."""

import json

import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, HandlerResult, Text
from handrail.core.model import ModelKind, ModelState
from handrail.core.requests import MarkedText, Media, Modality
from tests.unit.protocols.scripted import USER, ScriptedModel, finished, http_client, post, token


def submitted(inputs, **parameters):
    model = ScriptedModel()
    assert post(model, "/", {"inputs": inputs, "parameters": parameters}).status_code == 200
    return model.requests[0]


def events_of(response):
    assert response.status_code == 200
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n")[:-1]]


@pytest.mark.parametrize(
    ("ending", "status", "kind"),
    [
        ([HandrailError("No.")], 422, "validation"),
        ([HandrailError("No.", ErrorCode.UNAVAILABLE)], 429, "overloaded"),
        ([HandrailError("No.", ErrorCode.INTERNAL)], 424, "generation"),
        ([], 500, "incomplete_generation"),
    ],
)
def test_a_failure_has_its_type_and_in_a_stream_follows_the_tokens(ending, status, kind):
    model = ScriptedModel([Accepted(), token("So"), *ending])
    for path in ("/", "/generate"):
        response = post(model, path, {"inputs": "a"})
        assert (response.status_code, response.json()["error_type"]) == (status, kind)
    first, last = events_of(post(model, "/generate_stream", {"inputs": "a"}))
    assert (first["token"]["text"], last) == ("So", response.json())


def test_a_failure_of_a_chat_is_not_told_as_tgi_would():
    response = post(ScriptedModel([HandrailError("No.")]), "/", {"inputs": USER})
    assert (response.status_code, response.json()) == (400, {"error": "No."})


@pytest.mark.parametrize("parameters", [{"decoder_input_details": True}, {"best_of": 2, "do_sample": True}])
def test_what_needs_a_whole_reply_is_not_streamed(parameters):
    body = {"inputs": "a", "parameters": parameters, "stream": True}
    [event] = events_of(post(ScriptedModel(), "/", body))
    assert "cannot be streamed" in event["error"]


def test_the_best_of_several_has_the_highest_mean_and_not_the_highest_sum():
    scores = {"short": [-3], "long": [-2, -2], "poor": [-1, -9]}
    scripts = [
        [Accepted(), *(token("a", score) for score in own), Text(text), finished()]
        for text, own in scores.items()
    ]
    body = {"inputs": "a", "parameters": {"best_of": 3, "do_sample": True, "details": True}}
    answer = post(ScriptedModel(*scripts), "/generate", body).json()
    others = [other["generated_text"] for other in answer["details"]["best_of_sequences"]]
    assert (answer["generated_text"], others) == ("long", ["short", "poor"])


@pytest.mark.parametrize("option", ["temperature", "top_k", "top_p", "min_p", "typical_p"])
def test_an_option_turns_sampling_on_for_a_text_but_not_for_a_chat(option):
    text, chat = (submitted(inputs, **{option: 1}).sampling for inputs in ("a", USER))
    assert (text.do_sample, chat.do_sample, getattr(text, option)) == (True, None, 1)


def test_a_prompt_with_an_image_is_repeated_and_gets_100_tokens():
    request = submitted({"prompt": "<image> Hm?", "image_data": "YWJj", "url": ""})
    assert request.prompt == MarkedText("<image> Hm?", (Media(Modality.IMAGE, b"abc"),))
    assert (request.max_new_tokens, request.echo_prompt) == (100, True)
    request = submitted({"prompt": "Hm?", "url": "http://a.invalid/", "image_data": "YWJj", "max_tokens": 3})
    assert (request.prompt.media, request.max_new_tokens) == (
        (Media(Modality.IMAGE, b"", "http://a.invalid/"),),
        3,
    )


def test_a_chats_media_keep_their_options():
    content = [
        {"type": "image", "data": "YWJj", "detail": "low"},
        {"type": "video", "url": "http://a.invalid/", "fps": 2, "max_frames": 3},
    ]
    assert submitted([{"role": "user", "content": content}]).prompt[0].parts == (
        Media(Modality.IMAGE, b"abc", one_tile=True),
        Media(Modality.VIDEO, b"", "http://a.invalid/", fps=2, max_frames=3),
    )


def test_a_handler_takes_invocations_but_not_tgis_routes():
    handler = ScriptedModel([HandlerResult(b"done", "text/plain")], kind=ModelKind.HANDLER)
    assert post(handler, "/invocations", {"messages": USER}).text == "done"
    refused = post(handler, "/generate", {"inputs": "a"})
    assert (refused.status_code, "is a handler" in refused.text) == (400, True)
    assert [json.loads(request.body) for request in handler.requests] == [{"messages": USER}]


@pytest.mark.parametrize("probe", ["health", "ping"])
def test_a_probe_covers_every_model_unless_it_names_one(probe):
    late = ScriptedModel(name="late")
    late.state = ModelState.LOADING
    with http_client(ScriptedModel(), late) as client:
        prefixes = ("", "/models/base", "/models/late", "/models/other")
        assert [client.get(f"{prefix}/{probe}").status_code for prefix in prefixes] == [503, 200, 503, 404]
