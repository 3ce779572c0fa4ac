"""What the `openai` package's calls for a response become, and what it makes of a model's events."""

import json
from contextlib import contextmanager
from typing import Annotated

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent

from handrail.core.access import Caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, FinishReason, Text, Tokenized
from handrail.core.requests import ChatEnding, Media, Message, Modality, Sampling, ToolChoice
from handrail.protocols.openai.responses.store import ResponseStore, StoredResponse
from tests.unit.protocols.scripted import (
    CALLING,
    CALLS,
    FOREVER,
    SCHEMA,
    STREAMED,
    ScriptedModel,
    finished,
    http_client,
    named_events,
    post,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
RESULT = {"type": "function_call_output", "call_id": "a", "output": "Snow"}
PICTURE = {"type": "input_image", "image_url": "data:image/png;base64,YWJj", "detail": "low"}
TALKING = [*CALLING[:3], Text("Let me "), Text("look."), *CALLING[3:-1], finished(reasoning_tokens=1)]
ROUND_TRIP = (
    Message("user", ("Hi",)),
    Message("assistant", ("Let me look.",), reasoning="Two cities.", tool_calls=CALLS),
    Message("tool", ("Snow",), tool_call_id="a"),
)
EVENT = pydantic.TypeAdapter(Annotated[ResponseStreamEvent, pydantic.Field(discriminator="type")])


@contextmanager
def connect(*models, prefix=""):
    with http_client(*models) as http:
        url = f"{http.base_url}{prefix}/v1"
        yield openai.OpenAI(base_url=url, api_key="-", http_client=http, max_retries=0).responses


def submitted(**options):
    model = ScriptedModel()
    assert post(model, PATH, {"input": "Hi", **options}).status_code == 200
    return model.requests[0]


def streamed(responses, **options):
    with responses.stream(**options) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("call", [lambda responses, **options: responses.parse(**options), streamed])
def test_a_conversation_goes_on_alike_from_items_references_or_an_id(call):
    with connect(model := ScriptedModel(TALKING)) as responses:
        first = call(responses, model="base", input="Hi", instructions="Be brief.", tools=TOOLS)
        assert [item.type for item in first.output] == ["reasoning", "message", *["function_call"] * 2]
        assert (first.output_text, first.usage.output_tokens_details.reasoning_tokens) == ("Let me look.", 1)
        for items in (
            first.output,
            [item.model_dump(warnings=False, by_alias=True) for item in first.output],
            [{"id": item.id} for item in first.output],
        ):
            responses.create(input=[{"role": "user", "content": "Hi"}, *items, RESULT])
        second = responses.create(input=[RESULT], previous_response_id=first.id)
        assert responses.retrieve(second.id) == second
        responses.delete(first.id)
        responses.create(input="And?", previous_response_id=second.id, instructions="Rhyme.")
        for missing in (first.id, responses.create(input="Hi", store=False).id):
            with pytest.raises(openai.NotFoundError, match=missing):
                responses.create(input="And?", previous_response_id=missing)
    assert [request.prompt for request in model.requests[1:5]] == [ROUND_TRIP] * 4
    rhyme, more = Message("system", ("Rhyme.",)), Message("user", ("And?",))
    assert model.requests[5].prompt == (rhyme, *ROUND_TRIP, ROUND_TRIP[1], more)


def test_every_event_fits_the_packages_types_and_arguments_come_in_pieces():
    events = named_events(post(ScriptedModel(TALKING), PATH, {"input": "Hi", "tools": TOOLS, "stream": True}))
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    text = ["content_part.added", *["output_text.delta"] * 2, "output_text.done", "content_part.done"]
    steps = [event["type"].removeprefix("response.") for event in events if event.get("output_index") == 1]
    assert steps == ["output_item.added", *text, "output_item.done"]
    pieces = [event["delta"] for event in events if event["type"].endswith("arguments.delta")]
    assert pieces == ['{"ci', 'ty": "Os', 'lo"}', CALLS[1].arguments_json]
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[0]["response"]["output"], events[-1]["response"]["output"]) == ([], items)


def test_a_reply_that_is_cut_short_or_fails_says_so():
    model = ScriptedModel([Accepted(), CALLS[1], STREAMED[0], finished(FinishReason.LENGTH)])
    last = EVENT.validate_python(named_events(post(model, PATH, {"input": "Hi", "stream": True}))[-1])
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]

    model = ScriptedModel([Accepted(), Text("He"), HandrailError("It died.", ErrorCode.INTERNAL)])
    last = EVENT.validate_python(named_events(post(model, PATH, {"input": "Hi", "stream": True}))[-1])
    assert (last.type, last.response.error.message) == ("response.failed", "It died.")
    with connect(model) as responses, pytest.raises(openai.APIError, match="It died"):
        streamed(responses, model="base", input="Hi")
    model = ScriptedModel([HandrailError("No room.", ErrorCode.TOO_LONG)])
    assert (
        post(model, PATH, {"input": "Hi", "stream": True}).json()["error"]["code"] == ErrorCode.TOO_LONG.value
    )


def test_options_reach_the_model():
    request = submitted(
        instructions="One.",
        input=[
            {"role": "developer", "content": "Two."},
            {"role": "user", "content": [PICTURE, {"type": "input_text", "text": "What?"}]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        ],
        temperature=0.5,
        max_output_tokens=7,
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}},
        include=["reasoning.encrypted_content"],
        truncation="disabled",
    )
    assert request.prompt == (
        Message("system", ("One.\n\nTwo.",)),
        Message("user", (Media(Modality.IMAGE, b"abc", one_tile=True), "What?")),
        Message("assistant", ("No.",)),
    )
    assert (request.sampling, request.max_new_tokens) == (Sampling(do_sample=True, temperature=0.5), 7)
    assert (request.reasoning_effort, request.chat_ending) == ("low", ChatEnding.NEW_TURN)
    assert json.loads(request.grammar.source) == SCHEMA

    both, time = [*TOOLS, {"type": "function", "name": "time"}], {"type": "function", "name": "time"}
    tools = submitted(tools=both, tool_choice=time, parallel_tool_calls=False).tools
    assert (tools.choice, tools.only, tools.parallel) == (ToolChoice.REQUIRED, "time", False)
    assert json.loads(tools.definitions_json)[0]["function"] | {"type": "function"} == TOOLS[0]
    tools = submitted(
        tools=both, tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [time]}
    ).tools
    assert json.loads(tools.definitions_json) == [{"type": "function", "function": {"name": "time"}}]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"input": []}, "no messages"),
        ({"input": [RESULT]}, "No earlier call has the id 'a'"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]}, "file_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "time"}}, "only: weather"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        ({"n": 2}, "$.n"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, named):
    answer = post(model := ScriptedModel(), PATH, {"input": "Hi", **options})
    assert (answer.status_code, model.requests) == (400, [])
    assert named in answer.json()["error"]["message"]


def test_an_item_cannot_be_multiplied_by_references():
    with connect(ScriptedModel(), prefix="/models/base") as responses:
        [item] = responses.create(input="Hi").output
        with pytest.raises(openai.BadRequestError, match="more than once"):
            responses.create(input=[{"id": item.id}] * 2)


def test_tokens_are_counted_by_the_tokenizer_or_by_a_generation_that_is_then_cancelled():
    model = ScriptedModel([Tokenized("Hi", (1, 2), (0, 1), (1, 2))], [Accepted(70), FOREVER])
    with connect(model) as responses:
        inputs = "Hi", [{"role": "user", "content": [PICTURE]}]
        assert [responses.input_tokens.count(input=one).input_tokens for one in inputs] == [2, 70]
    assert model.open_streams == 0


def stored(size):
    return StoredResponse("base", (Message("user", (Media(Modality.IMAGE, bytes(size)),)),), {}, b"")


def holds(store, caller, response_id):
    try:
        return bool(store.find(caller, response_id))
    except HandrailError:
        return False


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 40_000)), max_size=12))
def test_the_store_is_bounded_and_a_key_within_its_share_loses_nothing(arrivals):
    store, modest, sizes = ResponseStore(30_000), Caller(scope="c"), {}
    assert store.keep(modest, "own", stored(8000))
    for index, (scope, size) in enumerate(arrivals):
        caller, name = Caller(scope=scope), str(index)
        sizes[caller, name] = stored(size).count_bytes()
        assert store.keep(caller, name, stored(size)) == holds(store, caller, name) >= (size <= 8000)
        assert not holds(store, modest, name)
        held = sum(size for key, size in sizes.items() if holds(store, *key))
        assert held + store.find(modest, "own").count_bytes() <= 30_000


def test_the_store_forgets_what_was_used_longest_ago_and_follows_a_keys_rights():
    store, caller = ResponseStore(2 * stored(0).count_bytes()), Caller(scope="a")
    for name in "123":
        store.keep(caller, name, stored(0))
        store.find(caller, "1")
    assert [holds(store, caller, name) for name in "123"] == [True, False, True]
    assert not holds(store, Caller(scope="a", models=("other",)), "1")
