"""A real model behind a real server, through the `openai` package."""

import json
import subprocess
import sys
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from tests.support import chat_clients
from tests.support.checkpoints import save_adapter, tiny_llama
from tests.support.servers import serve
from tests.support.templates import HERMES, WEATHER

# The package marks `completions.create` so, with no more words than that.
pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$:DeprecationWarning")

MODEL = "SmolLM2-135M-Instruct"
COUNTING = "One, two, three,"


@pytest.fixture(scope="module")
def tokenizer(smollm2_folder):
    return transformers.AutoTokenizer.from_pretrained(smollm2_folder)


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def adapter_folder(smollm2_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(load_model(smollm2_folder), folder)
    return folder


@pytest.fixture(scope="module")
def agent_folder(smollm2_folder, tmp_path_factory):
    """Random weights under a template that has tools, and that opens the model's thinking when told to."""
    folder = tmp_path_factory.mktemp("agent")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    tokenizer.chat_template = HERMES + "{% if enable_thinking %}{{ '<think>\\n' }}{% endif %}"
    tokenizer.save_pretrained(folder)
    tiny_llama(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(smollm2_folder, agent_folder, adapter_folder):
    targets = (f"{MODEL}={smollm2_folder}", f"agent={agent_folder}")
    adapters = ("--lora", f"odd={adapter_folder}", "--allow-lora-changes")
    with serve(*targets, "--weights", "exact", *adapters) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def user(content):
    return [{"role": "user", "content": content}]


def chat(client, content="Tell a story.", **options):
    return client.chat.completions.create(
        **{"model": MODEL, "messages": user(content), "max_tokens": 6, **options}
    )


def complete(client, prompt=COUNTING, **options):
    return client.completions.create(**{"model": MODEL, "prompt": prompt, "max_tokens": 4, **options})


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def test_several_choices_are_the_replies_to_consecutive_seeds_streamed_or_not(client):
    alone = [chat(client, temperature=2, seed=seed) for seed in (5, 6, 7)]
    whole = chat(client, temperature=2, seed=5, n=3)
    assert texts(whole) == [texts(reply)[0] for reply in alone]
    assert len(set(texts(whole))) == 3
    assert whole.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(reply.usage.completion_tokens for reply in alone)

    streamed = ["", "", ""]
    for chunk in chat(client, temperature=2, seed=5, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts(whole)


def test_the_bytes_of_the_tokens_add_up_to_the_reply_streamed_or_not(client):
    words = "ğ 한국 \N{SLOTH}"
    options = {"response_format": {"type": "regex", "value": words}, "logprobs": True, "top_logprobs": 3}
    [choice] = chat(client, max_tokens=30, **options).choices
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content == words
    assert any(score.token.startswith(r"\x") for score in scores)
    assert {len(score.top_logprobs) for score in scores} == {3}

    pieces = [chunk.choices[0] for chunk in chat(client, max_tokens=30, stream=True, **options)]
    assert "".join(piece.delta.content or "" for piece in pieces) == words
    streamed = [score.bytes for piece in pieces if piece.logprobs for score in piece.logprobs.content]
    assert streamed == [score.bytes for score in choice.logprobs.content]


def test_a_bias_forces_a_token_and_a_penalty_ends_a_repetition(client, tokenizer):
    [cat] = tokenizer.encode(" cat")
    assert complete(client, logit_bias={cat: 100}).choices[0].text == " cat" * 4
    plain, penalised = (
        complete(client, "red blue red blue red blue", max_tokens=10, **options).choices[0].text
        for options in ({}, {"presence_penalty": 2, "frequency_penalty": 2})
    )
    assert plain.count("blue") == 10 > penalised.count("blue")
    with pytest.raises(openai.BadRequestError, match="0 to 49151"):
        complete(client, logit_bias={10**6: 1})


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # the package's, about its own message
def test_a_pydantic_model_is_filled_in_and_the_reply_can_be_sent_back(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_large: bool

    question = user("What is the capital of France? Answer in JSON.")
    reply = client.chat.completions.parse(
        model=MODEL, messages=question, response_format=Capital, max_tokens=60
    )
    message = reply.choices[0].message
    assert message.parsed.city == "Paris"
    again = chat(client, messages=[*question, message, *user("Thanks.")])
    assert again.usage.prompt_tokens > reply.usage.total_tokens


def test_a_function_is_called_streamed_or_not_and_its_result_goes_back(client):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    named = {"type": "function", "function": {"name": "weather"}}
    request = {"model": "agent", "messages": user("Rain?"), "tools": tools, "max_tokens": 150}
    first = chat(client, **request, tool_choice=named)
    with client.chat.completions.stream(**request, tool_choice=named) as stream:
        streamed = stream.get_final_completion()
    for choice in (*first.choices, *streamed.choices):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) in ({"city": "Iğdır"}, {"city": "서울"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    again = chat(client, model="agent", messages=[*user("Rain?"), choice.message, result], tools=tools)
    assert again.usage.prompt_tokens > first.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="no place for tools"):
        chat(client, tools=tools)


@pytest.mark.parametrize(
    ("name", "overflow"),
    [
        ("openai", None),
        ("huggingface_hub", None),
        ("litellm", "ContextWindowExceededError"),
        ("langchain", "OpenAIContextOverflowError"),
    ],
)
def test_each_client_streams_a_chat_with_a_tool_round_trip(server, client, pytestconfig, name, overflow):
    command = [sys.executable, "-m", chat_clients.__name__, name, f"{server.url}/v1", "agent", "required"]
    got = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=300))
    assert got["call"] in (["weather", {"city": "Oslo"}], ["weather", {"city": "Rome"}])

    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(got["call"][1])}}
    result = {"role": "tool", "tool_call_id": "1", "content": chat_clients.RESULT}
    messages = [chat_clients.QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    plain = chat(client, model="agent", messages=messages, tools=chat_clients.TOOLS, max_tokens=30)
    assert ([got["answer"]], got["prompt_tokens"]) == (texts(plain), plain.usage.prompt_tokens)
    assert got["overflow"] == overflow


def test_the_assistants_last_message_is_continued_as_by_transformers(
    server, client, tokenizer, smollm2_folder
):
    messages = [*user("Name three fruits."), {"role": "assistant", "content": "My three picks are mango,"}]
    pipeline = transformers.pipeline("text-generation", load_model(smollm2_folder), tokenizer=tokenizer)

    def expected(**options):
        return pipeline(messages, return_full_text=False, max_new_tokens=6, do_sample=False, **options)[0][
            "generated_text"
        ]

    continued, new_turn = expected(), expected(continue_final_message=False)
    assert continued.startswith(" ")
    for options, text in [
        ({}, continued),
        ({"continue_final_message": True, "add_generation_prompt": False}, continued),
        ({"continue_final_message": False}, new_turn),
        ({"add_generation_prompt": True}, new_turn),
    ]:
        assert texts(chat(client, messages=messages, extra_body=options)) == [text]
        body = {"inputs": messages, "parameters": {"max_new_tokens": 6, **options}}
        assert server.client.post("/", json=body).json() == {"generated_text": text}
    closed = server.client.post("/chat_tokenize", json={"messages": messages, "add_generation_prompt": False})
    assert closed.json()["templated_text"] == tokenizer.apply_chat_template(messages, tokenize=False)


def test_a_special_token_or_an_id_stops_a_reply(server, client, tokenizer):
    ended = chat(client, "Hello!", max_tokens=60)
    stopped = chat(client, "Hello!", max_tokens=60, stop="<|im_end|>", extra_body={"ignore_eos": True})
    assert (stopped.choices, stopped.usage.completion_tokens) == (
        ended.choices,
        ended.usage.completion_tokens,
    )

    ids = {"stop_token_ids": tokenizer.encode(" five")}
    [choice] = complete(client, extra_body=ids).choices
    assert (choice.text, choice.finish_reason) == (" four,", "stop")
    body = {"inputs": COUNTING, "parameters": {"details": True, **ids}}
    answer = server.client.post("/generate", json=body).json()
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (" four,", "stop_sequence")
    with pytest.raises(openai.BadRequestError, match=r"stop_token_ids .* 0 to 49151"):
        complete(client, extra_body={"stop_token_ids": [10**6]})


def test_the_token_limits_are_told_and_an_overflow_has_its_code(server, client):
    info = server.client.get("/models/agent/info").json()
    longest = complete(client, [5] * info["max_input_tokens"], model="agent")
    assert longest.usage.total_tokens == info["max_total_tokens"]
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, [5] * (info["max_input_tokens"] + 1), model="agent")
    assert refusal.value.code == "context_length_exceeded"


def test_thinking_is_returned_apart_from_the_answer(client):
    thinking, plain = (
        chat(client, model="agent", extra_body=options).choices[0].message
        for options in ({"enable_thinking": True}, {"chat_template_kwargs": {"enable_thinking": False}})
    )
    assert (bool(thinking.reasoning_content), thinking.content) == (True, "")
    assert (hasattr(plain, "reasoning_content"), bool(plain.content)) == (False, True)
    efforts = [chat(client, model="agent", reasoning_effort=effort) for effort in ("high", "none")]
    assert [reply.choices[0].message for reply in efforts] == [thinking, plain]


def test_a_repeated_prompt_is_cached_but_only_under_the_same_salt(client):
    def cached_tokens(salt):
        reply = chat(client, "Say it again. " * 20, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(salt) > 0 for salt in ("a", "a", "b")] == [False, True, False]


def test_a_prompt_may_be_text_ids_or_a_list_of_either(client, tokenizer):
    ids, other = tokenizer.encode(COUNTING), "Monday, Tuesday,"
    counted, days = " four, five,", " Wednesday, Thursday,"
    assert complete(client, ids).choices[0].text == counted
    assert complete(client, ids, echo=True).choices[0].text == COUNTING + counted
    for prompts in ([COUNTING, other], [ids, tokenizer.encode(other)]):
        choices = complete(client, prompts, n=2).choices
        assert [(one.index, one.text) for one in choices] == list(enumerate([counted, counted, days, days]))
    assert client.completions.create(model=MODEL, prompt=COUNTING).usage.completion_tokens == 16
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        complete(client, [10**6])


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echoed_prompt_has_the_log_probabilities_of_transformers(
    client, tokenizer, smollm2_folder, max_tokens
):
    reply = complete(client, echo=True, logprobs=1, max_tokens=max_tokens)
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    split = tokenizer(text, return_offsets_mapping=True, return_tensors="pt")
    with torch.no_grad():
        expected = load_model(smollm2_folder)(split.input_ids).logits[0, :-1].log_softmax(-1)
    own = expected.gather(1, split.input_ids[0, 1:, None])[:, 0]

    assert (text.startswith(COUNTING), reply.usage.completion_tokens) == (True, max_tokens)
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1:] == pytest.approx(own.tolist(), abs=1e-3)
    likeliest = [max(top, key=top.get) for top in logprobs.top_logprobs[1:]]
    assert likeliest == [tokenizer.decode([token]) for token in expected.argmax(-1)]
    assert logprobs.text_offset == split.offset_mapping[0, :, 0].tolist()


def test_a_streamed_completion_adds_up_to_the_whole(client):
    options = {"echo": True, "logprobs": 0}
    whole = complete(client, **options)
    *chunks, last = complete(client, **options, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == whole.choices[0].text
    offsets = [offset for piece in pieces for offset in piece.logprobs.text_offset]
    assert offsets == whole.choices[0].logprobs.text_offset
    assert (pieces[-1].finish_reason, last.usage.total_tokens) == ("length", whole.usage.total_tokens)


def test_the_model_field_chooses_an_adapter(client):
    listed = [(model.id, model.parent) for model in client.models.list()]
    assert listed == [(MODEL, None), ("odd", MODEL), ("agent", None)]
    assert client.models.retrieve(f"HuggingFaceTB/{MODEL}").id == MODEL
    base, adapted = chat(client), chat(client, model="odd")
    assert (adapted.model, texts(adapted) == texts(base)) == ("odd", False)
    assert texts(chat(client, model="dummy")) == texts(chat(client, model="tgi")) == texts(base)
    with pytest.raises(openai.NotFoundError, match=f"Models: {MODEL}, agent. Adapters: odd."):
        chat(client, model="even")


def test_an_adapter_is_loaded_and_unloaded_while_serving(server, client, adapter_folder, tmp_path):
    def change(action, **fields):
        return server.client.post(f"/v1/{action}_lora_adapter", json={"lora_name": "late", **fields})

    assert change("load", lora_path=str(tmp_path)).status_code == 400
    assert change("load", lora_path=str(adapter_folder)).status_code == 200
    assert client.models.retrieve("late").parent == MODEL
    assert texts(chat(client, model="late")) == texts(chat(client, model="odd"))
    assert [change("unload").status_code for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        chat(client, model="late")


def test_a_budget_ends_the_thinking_and_a_schema_then_holds(server):
    body = {
        "model": "agent",
        "messages": user("Hi"),
        "max_tokens": 40,
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "output_config": {"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}},
    }
    reply = server.client.post("/v1/messages", json=body).json()
    thinking, answer = reply["content"]
    assert (thinking["type"], json.loads(answer["text"]), reply["stop_reason"]) == (
        "thinking",
        "yes",
        "end_turn",
    )
    assert 5 < reply["usage"]["output_tokens_details"]["thinking_tokens"] < 12
