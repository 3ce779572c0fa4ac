"""A real model behind a real server, through `InferenceClient` and TGI's routes."""

import json
from statistics import fmean

import pytest
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.checkpoints import save_adapter
from tests.support.servers import serve

COUNTING = "One, two, three,"
COUNTED = " four, five,"
BODY = {"inputs": COUNTING, "parameters": {"max_new_tokens": 4}}
CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 6}
ANSWER = "The capital of France is Paris"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(smollm2_folder):
    return transformers.AutoTokenizer.from_pretrained(smollm2_folder)


@pytest.fixture(scope="module")
def server(smollm2_folder, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    save_adapter(transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder), adapter)
    with serve(f"text={smollm2_folder}", "--weights", "exact", "--lora", f"odd={adapter}") as server:
        yield server


@pytest.fixture
def client(server):
    with InferenceClient(f"{server.url}/models/text", provider="hf-inference", token="hf_none") as client:
        yield client


def generate(client, prompt=COUNTING, **options):
    return client.text_generation(prompt, **{"max_new_tokens": 4, "return_full_text": False, **options})


@pytest.mark.parametrize("prefix", ["", "/models/text"])
def test_each_route_has_its_own_shape(server, prefix):
    def post(path, body):
        return server.client.post(prefix + path, json=body).json()

    listed = [{"generated_text": COUNTING + COUNTED}]
    assert post("/", BODY) == post("/invocations", BODY) == listed
    assert post("/", {**BODY, "inputs": [COUNTING]}) == listed
    assert post("/generate", BODY) == {"generated_text": COUNTED}
    assert post("/invocations", CHAT)["choices"][0]["message"]["content"] == ANSWER
    assert post("/invocations", {"prompt": COUNTING, "max_tokens": 4})["choices"][0]["text"] == COUNTED
    assert post("/vertex", {"instances": [BODY, CHAT]}) == {"predictions": [COUNTED, ANSWER]}


def test_the_headers_count_the_work(server):
    headers = server.client.post("/generate", json=BODY).headers
    counts = [headers[f"x-{name}"] for name in ("compute-characters", "prompt-tokens", "generated-tokens")]
    assert counts == ["16", "6", "4"]
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(int(headers["x-total-time"]), abs=1)


def test_details_describe_the_prompt_and_each_token(client, tokenizer):
    details = generate(client, details=True, decoder_input_details=True, top_n_tokens=2).details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 4, None)
    assert [token.id for token in details.prefill + details.tokens] == tokenizer.encode(COUNTING + COUNTED)
    assert [token.logprob is None for token in details.prefill] == [True] + [False] * 5
    assert "".join(token.text for token in details.tokens) == COUNTED
    assert [(len(top), top[0]["id"]) for top in details.top_tokens] == [(2, t.id) for t in details.tokens]


def test_only_the_last_event_of_a_stream_has_the_text_and_the_details(server, client):
    assert list(generate(client, stream=True)) == [" four", ",", " five", ","]
    *earlier, last = generate(client, stream=True, details=True, stop=["five"], top_n_tokens=1)
    assert [(one.index, one.generated_text, one.details) for one in earlier] == [
        (1, None, None),
        (2, None, None),
    ]
    assert (last.index, last.token.text, last.generated_text) == (3, " five", " four, five")
    assert (last.details.finish_reason, last.details.input_length) == ("stop_sequence", 6)
    assert last.top_tokens == [last.token]

    response = server.client.post("/generate_stream", json=BODY)
    final = json.loads(response.text.rpartition("data: ")[2])
    assert (final["generated_text"], final["details"]) == (COUNTED, None)
    assert response.headers["x-accel-buffering"] == "no"


def test_the_seed_in_the_details_repeats_a_sample(client):
    first = generate(client, temperature=3, typical_p=0.9, details=True)
    assert generate(client, temperature=3, typical_p=0.9, seed=first.details.seed) == first.generated_text
    assert generate(client, temperature=3, seed=1) != COUNTED
    assert generate(client, temperature=0, top_p=1) == COUNTED


def test_the_likeliest_of_several_samples_wins(client):
    details = generate(client, temperature=3, best_of=3, details=True).details
    samples = [details, *details.best_of_sequences]
    means = [fmean(token.logprob for token in sample.tokens) for sample in samples]
    assert (len({sample.seed for sample in samples}), means[0]) == (3, max(means))


def test_a_truncated_prompt_keeps_its_end(client):
    assert generate(client, "Ten nine eight\n" * 3000 + COUNTING, truncate=6) == COUNTED


def test_a_grammar_shapes_the_text_and_ends_it(client):
    matched = generate(
        client, grammar={"type": "regex", "value": " (six|ten)!"}, max_new_tokens=9, details=True
    )
    assert matched.generated_text in (" six!", " ten!")
    assert matched.details.finish_reason == "eos_token"
    filled = generate(client, grammar={"type": "json", "value": SCHEMA}, max_new_tokens=40)
    assert json.loads(filled) == {"city": "Paris"}


def test_an_adapter_is_chosen_by_its_id(client):
    base, tgi, odd = (
        generate(client, "Once", adapter_id=name, max_new_tokens=8) for name in (None, "tgi", "odd")
    )
    assert base == tgi != odd


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adapter_id": "even"}, "Adapters: odd"),
        ({"watermark": True}, "watermark"),
        ({"prompt": "word " * 9000}, "context of 8192"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
    ],
)
def test_bad_input_raises_the_clients_own_exception(client, options, cause, stream):
    with pytest.raises(ValidationError, match=cause):
        list(generate(client, stream=stream, **options))


def test_the_client_chats_with_no_model_name(client):
    assert client.chat_completion(**CHAT).choices[0].message.content == ANSWER
    chunks = client.chat_completion(**CHAT, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    message = (
        client.chat_completion(CHAT["messages"], max_tokens=40, response_format=shape).choices[0].message
    )
    assert json.loads(message.content) == {"city": "Paris"}
    assert client.chat_completion([*CHAT["messages"], message, *CHAT["messages"]], max_tokens=1).choices


def test_tokens_are_the_tokenizers(server, tokenizer):
    tokens = server.client.post("/tokenize", json={"inputs": "Çay, please"}).json()
    assert [token["id"] for token in tokens] == tokenizer.encode("Çay, please")
    assert tokens[-1] == {"id": tokens[-1]["id"], "text": " please", "start": 4, "stop": 11}
    templated = tokenizer.apply_chat_template(CHAT["messages"], add_generation_prompt=True, tokenize=False)
    answer = server.client.post("/chat_tokenize", json=CHAT).json()
    assert answer["templated_text"] == "".join(token["text"] for token in answer["tokenize_response"])
    assert answer["templated_text"] == templated


def test_the_client_finds_the_endpoint_healthy_and_named(client):
    assert (client.health_check(), client.get_endpoint_info()["model_id"]) == (True, "text")


def test_adapters_cannot_be_changed_without_the_flag(server):
    response = server.client.post("/v1/unload_lora_adapter", json={"lora_name": "odd"})
    assert (response.status_code, "--allow-lora-changes" in response.text) == (400, True)
