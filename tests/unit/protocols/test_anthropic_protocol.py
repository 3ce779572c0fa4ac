"""What the `anthropic` package's calls become, and what it makes of a model's events."""

import json
from contextlib import contextmanager
from dataclasses import replace

import anthropic
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, FinishReason, Text
from handrail.core.requests import Media, Message, Modality, Sampling, ToolChoice
from tests.unit.protocols.scripted import (
    CALLING,
    CALLS,
    SCHEMA,
    STREAMED,
    USER,
    ScriptedModel,
    finished,
    http_client,
    named_events,
    post,
)

PATH = "/v1/messages"
ASK = {"model": "base", "max_tokens": 2, "messages": USER}
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "Snow"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YWJj"}}
SENT_BACK = tuple(replace(call, arguments_json=call.arguments_json.replace(" ", "")) for call in CALLS)
IMAGE = Media(Modality.IMAGE, b"abc")
TALKING = [Accepted(5), *CALLING[1:3], Text("Let me look."), *CALLING[3:-1], finished(cached_tokens=4)]


@contextmanager
def connect(*models):
    with http_client(*models) as http:
        yield anthropic.Anthropic(
            base_url=http.base_url, api_key="-", http_client=http, max_retries=0
        ).messages


def submitted(**options):
    model = ScriptedModel()
    assert post(model, f"/models/base{PATH}?beta=true", ASK | options).status_code == 200
    return model.requests[0]


def streamed(messages, /, **options):
    with messages.stream(**options) as stream:
        return stream.get_final_message()


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Two cities."), ("omitted", "")])
@pytest.mark.parametrize("call", [lambda messages, /, **options: messages.create(**options), streamed])
def test_thinking_text_and_calls_arrive_apart_and_are_accepted_back(call, display, shown):
    with connect(model := ScriptedModel(TALKING)) as messages:
        reply = call(messages, **ASK, tools=TOOLS, thinking={"type": "adaptive", "display": display})
        thinking, said, first, _ = reply.content
        assert (thinking.thinking, said.text, first.input) == (shown, "Let me look.", {"city": "Oslo"})
        usage = reply.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, 4, 2)
        assert reply.stop_reason == "tool_use"
        failed = {**RESULT, "tool_use_id": "b", "content": [text("See:"), PICTURE], "is_error": True}
        results = {"role": "user", "content": [RESULT, failed, text("Go on.")]}
        for content in (reply.content, reply.model_dump(warnings=False)["content"]):
            messages.create(**ASK | {"messages": [*USER, {"role": "assistant", "content": content}, results]})
            assert model.requests[-1].prompt[1:] == (
                Message("assistant", ("Let me look.",), reasoning="Two cities.", tool_calls=SENT_BACK),
                Message("tool", ("Snow",), tool_call_id="a"),
                Message("tool", ("The tool failed.\n\nSee:", IMAGE), tool_call_id="b"),
                Message("user", ("Go on.",)),
            )


@pytest.mark.parametrize("stream", [False, True])
def test_the_packages_tool_runner_does_without_the_thread_that_it_asks_for(stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return f"Snow in {city}"

    with http_client(model := ScriptedModel(TALKING)) as http:
        client = anthropic.Anthropic(base_url=http.base_url, api_key="-", http_client=http, max_retries=0)
        client.beta.messages.tool_runner(**ASK, tools=[weather], stream=stream, max_iterations=2).until_done()
    user, _, result, _ = model.requests[-1].prompt
    assert (user.parts, result.parts) == (("Hi",), ("Snow in Oslo",))


def test_every_event_fits_the_packages_types_and_arguments_come_in_pieces():
    events = named_events(post(ScriptedModel(TALKING), PATH, ASK | {"stream": True}))
    start, *middle, _, _ = pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert start.message.usage.input_tokens == 5
    opening, *pieces, closing = [event for event in middle if event.index == 2]
    assert (opening.content_block.name, closing.type) == ("weather", "content_block_stop")
    assert [piece.delta.partial_json for piece in pieces] == ['{"ci', 'ty": "Os', 'lo"}']


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        (finished(FinishReason.LENGTH), "max_tokens", None),
        (finished(FinishReason.LENGTH, generated_tokens=1), "model_context_window_exceeded", None),
        (finished(FinishReason.STOP_STRING, stop_string="ty"), "stop_sequence", "ty"),
    ],
)
def test_a_reply_that_is_cut_short_says_how(ending, reason, sequence):
    reply = post(ScriptedModel([Accepted(), STREAMED[0], ending]), PATH, ASK).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)
    assert reply["content"][0]["input"] == {"invalid_json": '{"ci'}


def test_options_reach_the_model():
    request = submitted(
        system=[text("One."), text("Two.")],
        messages=[*USER, {"role": "user", "content": [text("What?"), PICTURE]}],
        top_k=3,
        stop_sequences=["END"],
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        tools=[TOOLS[0] | {"strict": True, "input_examples": [{"city": "Oslo"}]}],
        tool_choice={"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    )
    assert request.prompt == (Message("system", ("One.\n\nTwo.",)), Message("user", ("Hi\n\nWhat?", IMAGE)))
    assert (request.sampling, request.stop) == (Sampling(do_sample=True, top_k=3), ("END",))
    assert (request.max_new_tokens, json.loads(request.grammar.source)) == (2, SCHEMA)
    tools = request.tools
    assert (tools.choice, tools.only, tools.parallel) == (ToolChoice.REQUIRED, "weather", False)
    function = {"name": "weather", "parameters": SCHEMA | {"examples": [{"city": "Oslo"}]}, "strict": True}
    assert json.loads(tools.definitions_json) == [{"type": "function", "function": function}]

    def thinking(request):
        return request.prefers_reasoning, request.reasoning_effort, request.reasoning_budget

    assert thinking(request) == (False, "low", None)
    assert thinking(submitted(thinking={"type": "disabled"})) == (False, "none", None)
    assert thinking(submitted(thinking={"type": "enabled", "budget_tokens": 9})) == (True, None, 9)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": [], "system": "Hi"}, "messages"),
        ({"messages": [{"role": "user", "content": [RESULT]}]}, "No earlier call has the id 'a'"),
        ({"messages": [{"role": "assistant", "content": [RESULT]}]}, "the role 'user'"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "'name'"),
        ({"tool_choice": {"type": "any"}}, "no 'tools'"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
        ({"container": "c"}, "container"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, named):
    answer = post(model := ScriptedModel(), PATH, ASK | options)
    assert (answer.status_code, answer.json()["type"], model.requests) == (400, "error", [])
    assert named in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("before", "code", "status", "kind", "message"),
    [
        ([], ErrorCode.TOO_LONG, 400, "invalid_request_error", "The prompt is too long. No."),
        ([], ErrorCode.OVERLOADED, 529, "overloaded_error", "No."),
        ([Accepted(), Text("He")], ErrorCode.INTERNAL, 200, "api_error", "No."),
    ],
)
def test_errors_have_anthropics_shape_before_and_inside_a_stream(before, code, status, kind, message):
    model = ScriptedModel([*before, HandrailError("No.", code)])
    with connect(model) as messages, pytest.raises(anthropic.APIStatusError) as caught:
        streamed(messages, **ASK)
    assert (caught.value.status_code, caught.value.body["error"]) == (
        status,
        {"type": kind, "message": message},
    )
