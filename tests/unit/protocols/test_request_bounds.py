"""Every bound admits its limit, and refuses one more before the model is asked anything."""

import json

import pytest

from handrail.core import limits
from handrail.protocols.generation.sampling import MAX_STOP_TOKENS
from tests.unit.protocols.scripted import USER, ScriptedModel, http_client, post

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"


def chat(**options):
    return CHAT, {"messages": USER, **options}


def parts(*content):
    return chat(messages=[{"role": "user", "content": list(content)}])


def complete(prompt="a", **options):
    return COMPLETE, {"prompt": prompt, **options}


def generate(**parameters):
    return "/generate", {"inputs": "a", "parameters": parameters}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {"type": "string"}


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def schema(value):
    return chat(response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": value}})


def video(**options):
    return {"type": "video_url", "video_url": {"url": "AAAA", **options}}


BOUNDS = {
    "n": (limits.MAX_CHOICES, lambda size: chat(n=size)),
    "best_of": (limits.MAX_CHOICES, lambda size: generate(best_of=size, do_sample=True)),
    "prompts": (limits.MAX_GENERATIONS, lambda size: complete(["a"] * size)),
    "ids": (limits.MAX_PROMPT_IDS, lambda size: complete([[1], [1] * (size - 1)])),
    "messages": (limits.MAX_MESSAGES, lambda size: chat(messages=USER * size)),
    "JSON nodes": (limits.MAX_JSON_NODES, lambda size: chat(prediction=[[]] * (size - 10))),
    "JSON values": (limits.MAX_JSON_VALUES, lambda size: chat(prediction=[0] * (size - 2))),
    "instances": (limits.MAX_GENERATIONS, lambda size: ("/vertex", {"instances": [{"inputs": "a"}] * size})),
    "top_logprobs": (limits.MAX_TOP_TOKENS, lambda size: chat(logprobs=True, top_logprobs=size)),
    "logprobs": (limits.MAX_TOP_TOKENS, lambda size: complete(logprobs=size)),
    "top_n_tokens": (limits.MAX_TOP_TOKENS, lambda size: generate(top_n_tokens=size)),
    "stop": (limits.MAX_STOP_STRINGS, lambda size: chat(stop=["a"] * size)),
    "stop ids": (MAX_STOP_TOKENS, lambda size: chat(stop_token_ids=[1] * size)),
    "biased": (limits.MAX_BIASED_TOKENS, lambda size: chat(logit_bias=dict.fromkeys(range(size), 1))),
    "bias": (100, lambda size: chat(logit_bias={"1": size})),
    "penalty": (2, lambda size: chat(presence_penalty=size)),
    "tools": (limits.MAX_TOOLS, lambda size: chat(tools=[tool(f"f{at}") for at in range(size)])),
    "tool depth": (limits.MAX_DOCUMENT_DEPTH, lambda size: chat(tools=[tool(parameters=nested(size - 3))])),
    "schema depth": (limits.MAX_DOCUMENT_DEPTH, lambda size: schema(nested(size))),
    "quoted schema depth": (
        limits.MAX_DOCUMENT_DEPTH,
        lambda size: generate(grammar={"type": "json", "value": json.dumps(nested(size))}),
    ),
}


@pytest.mark.parametrize(("limit", "request_of"), BOUNDS.values(), ids=BOUNDS)
def test_a_bound_is_exact_and_its_error_states_it(limit, request_of):
    model = ScriptedModel()
    refused = post(model, *request_of(limit + 1))
    assert refused.status_code in (400, 422)
    assert str(limit) in refused.text
    assert not model.requests
    assert post(model, *request_of(limit)).status_code == 200


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
REFUSED = [
    (complete(["a"] * 9, n=15), "135 completions"),
    (complete([1, "a"]), "mixes"),
    (complete([]), "prompt"),
    (complete([[]]), "prompt[0]"),
    (complete([-1]), "prompt[0]"),
    (complete(max_tokens=0), "only with 'echo'"),
    (complete(suffix="!"), "'suffix'"),
    (complete(best_of=2), "'best_of'"),
    (chat(n=0), "$.n"),
    (chat(top_logprobs=2), "needs 'logprobs'"),
    (chat(logit_bias={"word": 1}), "logit_bias"),
    (chat(logit_bias={"-1": 1}), "logit_bias"),
    (chat(max_tokens=1, max_completion_tokens=2), "disagree"),
    (chat(enable_thinking=True, chat_template_kwargs={"enable_thinking": False}), "disagree"),
    (chat(continue_final_message=True, add_generation_prompt=True), "cannot both"),
    (chat(chat_template_kwargs={"continue_final_message": "yes"}), "continue_final_message"),
    (chat(skip_special_tokens=False), "'skip_special_tokens'"),
    (chat(stream_options={"unheard_of": True}), "unheard_of"),
    (chat(tool_choice="required"), "no 'tools'"),
    (chat(tools=[tool()], tool_choice=tool("g")), "names 'g'"),
    (chat(tools=[tool(), tool()]), "more than one"),
    (chat(tools=[tool('a"b')]), "function.name"),
    (chat(response_format={"type": "json_schema"}), "exactly one"),
    (chat(response_format={"type": "yaml"}), "yaml"),
    (chat(messages=[{"role": "user"}]), "needs 'content'"),
    (chat(messages=[{"role": "user", "content": "", "tool_calls": [CALL]}]), "Only an assistant"),
    (chat(messages=[{"role": "user", "content": "", "tool_call_id": "1"}]), "Only a tool"),
    (parts(video(fps=0)), "fps"),
    (parts({**video(fps=1), "fps": 2}), "disagree"),
    (parts(video(url="ftp://host/a.mp4")), "http, https or file"),
    (parts(video(url="clips/a.mp4")), "neither a URL nor valid base64"),
    (generate(watermark=True), "'watermark'"),
    (generate(best_of=2), "needs sampling"),
    (generate(best_of=2, temperature=0), "needs sampling"),
    (generate(best_of=2, do_sample=True, seed=1), "no 'seed'"),
    (generate(grammar={"type": "json", "value": "{"}), "not valid JSON"),
    (generate(grammar={"type": "json", "value": "[" * 100_000}), "nested more than 64"),
    (generate(max_new_tokens=0), "max_new_tokens"),
    (("/generate", {"inputs": ""}), "inputs"),
    (("/generate", {"inputs": "a", "stream": True}), "'stream'"),
    (("/", {"inputs": ["a", "b"]}), "one request for each text"),
    (("/", {"inputs": USER, "parameters": {"details": True}}), "'details'"),
    (("/", {"inputs": USER, "stream": True}), "'stream'"),
    (("/", {"inputs": [{"role": "user", "content": [{"type": "image"}]}]}), "'data' and 'url'"),
    (("/", {"inputs": {"prompt": "a"}}), "needs an image"),
    (("/", {"inputs": {"url": "AAAA"}}), "prompt"),
    (("/", {"prompt": "a"}), "'inputs' must be"),
    (("/chat_tokenize", parts(video())[1]), "no images or videos"),
    (("/vertex", {"instances": [{"messages": USER, "n": 2}]}), "one string"),
    (("/vertex", {"instances": [generate(details=True)[1]]}), "one string"),
    (("/v1/load_lora_adapter", {"lora_name": "../a", "lora_path": "a"}), "lora_name"),
]


@pytest.mark.parametrize(("request_", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_honoured_is_refused_by_name(request_, cause):
    model = ScriptedModel()
    response = post(model, *request_)
    assert response.status_code in (400, 422)
    assert cause in response.text
    assert not model.requests


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ('"temperature": 1e999', "temperature"),
        ('"logit_bias": {"1": -1e999}', "logit_bias"),
        ('"response_format": {"type": "json", "value": {"maximum": 1e999}}', "not finite"),
        ('"chat_template_kwargs": {"\\ud800": 1}', "surrogate"),
    ],
)
def test_json_that_holds_no_number_or_no_character_is_refused(options, cause):
    with http_client(ScriptedModel()) as client:
        response = client.post(CHAT, content=f'{{"messages": {json.dumps(USER)}, {options}}}')
    assert (response.status_code, cause in response.text) == (400, True)


def test_a_whole_surrogate_pair_is_a_character():
    model = ScriptedModel()
    with http_client(model) as client:
        client.post(COMPLETE, content=b'{"prompt": "\\ud83d\\ude00"}')
    assert model.requests[0].prompt == "\N{GRINNING FACE}"
