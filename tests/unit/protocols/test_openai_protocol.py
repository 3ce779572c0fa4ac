"""What the `openai` package's calls become, and what it makes of a model's events."""

import json
from contextlib import ExitStack

import openai
import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Accepted, Done, FinishReason, PromptScores, Text
from handrail.core.model import ModelKind
from handrail.core.requests import (
    ChatEnding,
    LoadAdapter,
    Media,
    Message,
    Modality,
    Sampling,
    ToolCall,
    ToolChoice,
    UnloadAdapter,
)
from tests.unit.protocols.scripted import (
    CALLING,
    CALLS,
    SCHEMA,
    STREAMED,
    USER,
    ScriptedModel,
    finished,
    http_client,
    post,
    token,
)

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(*models):
            http = stack.enter_context(http_client(*models))
            return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-", http_client=http, max_retries=0)

        yield connect


def submitted(**options):
    model = ScriptedModel()
    assert post(model, CHAT, {"messages": USER, **options}).status_code == 200
    return model.requests[0]


def streamed(chat, **options):
    with chat.stream(**options) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("dump", [False, True])
@pytest.mark.parametrize(
    "call", [lambda chat, **kw: chat.create(**kw), lambda chat, **kw: chat.parse(**kw), streamed]
)
def test_calls_and_reasoning_arrive_apart_and_are_accepted_back(connect, call, dump):
    model = ScriptedModel(CALLING)
    chat = connect(model).chat.completions
    [choice] = call(chat, model="base", messages=USER, tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Two cities.")
    assert not choice.message.content

    reply = choice.message.model_dump(warnings=False) if dump else choice.message
    result = {"role": "tool", "tool_call_id": "a", "content": "Snow"}
    chat.create(model="base", messages=[*USER, reply, result], tools=TOOLS)
    _, assistant, tool = model.requests[1].prompt
    assert (assistant.tool_calls, assistant.reasoning) == (CALLS, "Two cities.")
    assert tool == Message("tool", ("Snow",), tool_call_id="a")
    assert json.loads(model.requests[1].tools.definitions_json) == TOOLS


@pytest.mark.parametrize(
    ("reason", "named"), [(FinishReason.LENGTH, "length"), (FinishReason.STOP_STRING, "stop")]
)
def test_a_reply_that_was_cut_short_says_so_and_keeps_its_unfinished_call(reason, named):
    model = ScriptedModel([Accepted(), CALLS[1], *STREAMED[:2], finished(reason)])
    [choice] = post(model, CHAT, {"messages": USER}).json()["choices"]
    arguments = [call["function"]["arguments"] for call in choice["message"]["tool_calls"]]
    assert (choice["finish_reason"], arguments) == (named, ['{"city": "Rome"}', '{"city": "Os'])


def test_options_reach_the_model():
    sampling = {"min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1}
    named = {"type": "function", "function": {"name": "weather"}}
    request = submitted(
        **sampling,
        logit_bias={"12": -100},
        cache_salt="mine",
        enable_thinking=False,
        chat_template_kwargs={"mood": "calm"},
        tools=TOOLS,
        tool_choice=named,
        parallel_tool_calls=False,
    )
    assert request.sampling == Sampling(do_sample=True, logit_bias={12: -100}, **sampling)
    assert json.loads(request.template_arguments_json) == {"mood": "calm", "enable_thinking": False}
    assert (request.cache_salt, request.separate_reasoning) == ("mine", True)
    tools = request.tools
    assert (tools.choice, tools.only, tools.parallel) == (ToolChoice.REQUIRED, "weather", False)


def test_options_at_rest_ask_for_nothing():
    at_rest = {"top_p": 1, "min_p": 0, "tools": [], "tool_choice": "none", "logit_bias": {}, "stop": None}
    request = submitted(**at_rest, response_format={"type": "text"}, logprobs=False, store=False)
    assert (request.sampling.do_sample, request.tools, request.grammar, request.top_tokens) == (None,) * 4


def test_hints_and_notes_for_other_providers_change_nothing():
    def body(notes, detail):
        function = {"name": "weather", "arguments": "{}", **notes}
        picture = {"type": "image_url", "image_url": {"url": "AAAA", **detail}, **notes}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "Hi", **notes}, picture], **notes},
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function, **notes}], **notes},
        ]
        return {"messages": messages, "tools": [TOOLS[0] | notes]}

    plain = submitted(**body({}, {}))
    notes = {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}}
    hints = {
        "stream_options": {
            "include_usage": True,
            "continuous_usage_stats": True,
            "include_obfuscation": False,
        },
        "service_tier": "flex",
        "verbosity": "low",
        "store": True,
        "prompt_cache_retention": "24h",
        "prediction": {"type": "content", "content": "Hello"},
        "skip_special_tokens": True,
    }
    assert submitted(**body(notes, {"detail": "original", "format": "image/png"}), **hints) == plain
    nulls = dict.fromkeys(["unheard_of", "refusal", "audio", "index"])
    assert (
        submitted(**body(nulls, nulls), stream_options=nulls, response_format={"type": "text", **nulls})
        == plain
    )


def test_a_null_in_a_schema_is_a_value():
    schema = {"properties": {"city": {"const": None}}, "default": None}
    request = submitted(
        tools=[{"type": "function", "function": {"name": "f", "parameters": schema, "strict": None}}],
        response_format={"type": "json_schema", "json_schema": {"schema": schema}, "value": None},
    )
    [tool] = json.loads(request.tools.definitions_json)
    assert (tool["function"], json.loads(request.grammar.source)) == (
        {"name": "f", "parameters": schema},
        schema,
    )


def test_other_servers_spellings_mean_the_same():
    call = {"id": "a", "function": {"name": "weather", "arguments": {"city": None}}}
    messages = [
        {"role": "user", "content": [{"type": "image_url", "image_url": "YWJj"}]},
        {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [call], "thinking_blocks": []},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    arguments = {"add_generation_prompt": False}
    request = submitted(messages=messages, chat_template_kwargs=arguments, reasoning_effort="low")
    assert request.prompt == (
        Message("user", (Media(Modality.IMAGE, b"abc"),)),
        Message("assistant", (), reasoning="Hmm.", tool_calls=(ToolCall("a", "weather", '{"city":null}'),)),
        Message("assistant", ("No.",)),
    )
    assert (request.chat_ending, request.reasoning_effort) == (ChatEnding.CLOSED, "low")


def test_the_fingerprint_follows_the_format_of_the_weights():
    def fingerprint(weights):
        model = ScriptedModel()
        model.details["weights"] = weights
        return post(model, CHAT, {"messages": USER}).json()["system_fingerprint"]

    assert fingerprint("exact") == fingerprint("exact") != fingerprint("int8")


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}},
        {"type": "json_schema", "value": {"name": "place", "schema": SCHEMA}},
        {"type": "json_schema", "value": SCHEMA},
        {"type": "json_object", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
    ],
)
def test_every_spelling_of_a_schema_means_the_same(response_format):
    assert json.loads(submitted(response_format=response_format).grammar.source) == SCHEMA


def test_urls_are_left_to_the_worker_with_their_options():
    content = [
        {"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png", "detail": "low"}},
        {"type": "video_url", "video_url": {"url": "file:///a.mp4", "fps": 0.5}, "max_frames": 3},
    ]
    assert submitted(messages=[{"role": "user", "content": content}]).prompt[0].parts == (
        Media(Modality.IMAGE, b"", "https://pictures.invalid/a.png", one_tile=True),
        Media(Modality.VIDEO, b"", "file:///a.mp4", fps=0.5, max_frames=3),
    )


def test_a_prompt_counts_once_and_as_cached_only_if_it_was_for_every_reply():
    model = ScriptedModel(*([Accepted(), finished(cached_tokens=count)] for count in (4, 0, 2, 4)))
    usage = post(model, "/v1/completions", {"prompt": ["a", "b"], "n": 2}).json()["usage"]
    counts = {"prompt_tokens": 10, "completion_tokens": 8, "total_tokens": 18}
    assert usage == {**counts, "prompt_tokens_details": {"cached_tokens": 2}}


def test_offsets_skip_what_the_tokenizer_added_and_point_at_whole_characters():
    halves = [token("", utf8=b"\xc3"), token("ç", utf8=b"\xa7")]
    prompt = PromptScores((token("<s>", None, special=True), token(" a"), *halves, token(" b")))
    events = [Text("aç b"), prompt, *halves, Text("ç"), token("</s>", special=True)]
    body = {"prompt": "aç b", "echo": True, "logprobs": 0}
    response = post(ScriptedModel([Accepted(), *events, finished()]), "/v1/completions", body)
    logprobs = response.json()["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["<s>", " a", r"\xc3", r"\xa7", " b", r"\xc3", r"\xa7", "</s>"]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 2, 4, 4, 5]


def test_an_error_after_the_first_chunk_ends_the_stream(connect):
    model = ScriptedModel([Accepted(), Text("So"), HandrailError("The worker died.", ErrorCode.INTERNAL)])
    with connect(model).chat.completions.create(model="base", messages=USER, stream=True) as stream:
        assert [next(stream).choices[0].delta.content for _ in range(2)] == ["", "So"]
        with pytest.raises(openai.APIError, match="The worker died"):
            next(stream)


@pytest.mark.parametrize(
    ("prefix", "name", "expected"),
    [
        ("", "dummy", ("one", None)),
        ("", "owner/two", ("two", None)),
        ("", "french", ("two", "french")),
        ("/models/two", "tgi", ("two", None)),
        ("/models/two", "french", ("two", "french")),
        ("/models/one", "french", None),
        ("/models/one", "two", None),
    ],
)
def test_the_path_and_the_name_choose_the_model_and_the_adapter(prefix, name, expected):
    models = [ScriptedModel(name="one"), ScriptedModel(name="two", adapters=("french",))]
    with http_client(ScriptedModel(name="code", kind=ModelKind.HANDLER), *models) as client:
        response = client.post(prefix + CHAT, json={"messages": USER, "model": name})
    asked = [(model.info.name, request.adapter) for model in models for request in model.requests]
    assert (response.status_code, asked) == ((200, [expected]) if expected else (404, []))


@pytest.mark.parametrize("name", ["code", "two", "french", "dummy", "tgi"])
def test_a_new_adapter_cannot_take_a_name_in_use(name):
    models = [ScriptedModel([Done()], name="one"), ScriptedModel(name="two", adapters=("french",))]
    with http_client(*models, ScriptedModel(name="code", kind=ModelKind.HANDLER)) as client:
        response = client.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": "folder"})
    assert (response.status_code, models[0].requests) == (400, [])
    assert f"'{name}' is taken" in response.text


def test_changes_go_to_the_adapters_own_model():
    one, two = ScriptedModel(name="one"), ScriptedModel([Done()], name="two", adapters=("french",))
    with http_client(one, two) as client:
        client.post("/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": "folder", "model": "two"})
        client.post("/v1/unload_lora_adapter", json={"lora_name": "french"})
    assert (one.requests, two.requests) == ([], [LoadAdapter("new", "folder"), UnloadAdapter("french")])
