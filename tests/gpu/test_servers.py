"""Real servers on the GPU, against transformers in float32 on the CPU.

Without a GPU the same tests run on the CPU, which is how to try a change to them.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import fallbacks
from tests.support.checkpoints import randomise, save_adapter, tiny_decoder
from tests.support.servers import serve, write_files
from tests.support.tokenizers import make_tokenizer

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if HAS_GPU else "cpu"
SMALL_CACHE = ("--cache-memory", "64MiB")  # many servers share the card
TOKENIZER = make_tokenizer()
NEW_TOKENS = 24
# In nats. transformers' own bfloat16 moves these models' log-probabilities by 0.04 as a rule, and up to 0.6.
MEAN_ERROR, MAX_ERROR = 0.12, 0.8
PROMPTS = [TOKENIZER.decode(range(260 + n, 263 + 14 * n)) for n in range(16)]  # of 3 to 198 tokens
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "sure": {"type": "boolean"}},
    "required": ["colour", "sure"],
    "additionalProperties": False,
}

PEFT_HANDLER = """
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


class EndpointHandler:
    def __init__(self, path):
        self.tokenizer = AutoTokenizer.from_pretrained(f"{path}/base")
        base = AutoModelForCausalLM.from_pretrained(f"{path}/base", dtype=torch.float16, device_map="auto")
        self.model = PeftModel.from_pretrained(base, f"{path}/adapter").eval()

    def __call__(self, data):
        inputs = self.tokenizer(data["inputs"], return_tensors="pt").to(self.model.device)
        with torch.no_grad():
            tokens = self.model.generate(**inputs, **data["parameters"])
        return {"device": str(tokens.device), "tokens": tokens[0, inputs["input_ids"].shape[1] :].tolist()}
"""
CUDA_HANDLER = """
import torch


class EndpointHandler:
    def __init__(self, path):
        self.scale = torch.tensor(2.0).to("cuda")

    def __call__(self, data):
        doubled = self.scale * torch.tensor(data["inputs"], device="cuda")
        torch.cuda.synchronize()
        return [doubled.tolist(), str(doubled.device), torch.cuda.Stream.__module__.startswith("torch")]
"""
TRITON_CONFIG = """
input { name: "X" data_type: TYPE_FP32 dims: [-1, 2] }
output { name: "Y" data_type: TYPE_FP32 dims: [2, -1] }
output { name: "PLACE" data_type: TYPE_STRING dims: 3 }
instance_group { kind: KIND }
"""
TRITON_MODEL = """
import numpy as np
import torch
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.kind = args["model_instance_kind"]
        self.device = f"cuda:{args['model_instance_device_id']}" if self.kind == "GPU" else "cpu"

    def execute(self, requests):
        given = torch.from_dlpack(pb_utils.get_input_tensor_by_name(requests[0], "X").to_dlpack())
        result = pb_utils.Tensor.from_dlpack("Y", torch.to_dlpack(2 * given.to(self.device).T))
        place = [self.kind, str(torch.from_dlpack(result).device), str(result.is_cpu())]
        return [pb_utils.InferenceResponse([result, pb_utils.Tensor("PLACE", np.array(place, object))])]
"""


def save_qwen(folder, **options):
    """Stored in bfloat16, as real checkpoints are. Returns the same values in float32."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    model = tiny_decoder("qwen3", vocab_size=len(TOKENIZER), eos_token_id=2, **sizes | options)
    model.bfloat16().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def post(server, path, body):
    reply = server.client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def together(ask, *arguments):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(ask, *arguments))


@torch.inference_mode()
def exact_logprobs(model, prompt, tokens):
    """[tokens, vocabulary]. A near tie may fall either way, so the model is given the server's tokens."""
    return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)


def assert_small(errors):
    assert errors.abs().mean() < MEAN_ERROR
    assert errors.abs().max() < MAX_ERROR


def assert_among_best(logprobs, tokens, count=1):
    assert len(tokens) == NEW_TOKENS
    shortfalls = logprobs.topk(count).values[:, -1] - logprobs[range(len(tokens)), tokens]
    assert_small(shortfalls.clamp(min=0))


def chat(server, prompt, **options):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS, "temperature": 0}
    return post(server, "/v1/chat/completions", body | options)["choices"][0]


def checked_chat(server, model, prompt, /, **options):
    """The reply's tokens, once they and their log-probabilities are found to be the model's."""
    reply = chat(server, prompt, logprobs=True, top_logprobs=3, ignore_eos=True, **options)
    letters = bytes_to_unicode()

    def token_of(entry):
        spelling = "".join(letters[byte] for byte in entry["bytes"] or entry["token"].encode())
        return TOKENIZER.convert_tokens_to_ids(spelling)

    entries = reply["logprobs"]["content"]
    tokens = [token_of(entry) for entry in entries]
    asked = TOKENIZER.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    logprobs = exact_logprobs(model, asked["input_ids"], tokens)
    assert_among_best(logprobs, tokens, options.get("top_k", 1))
    told = torch.tensor([[one["logprob"] for one in (entry, *entry["top_logprobs"])] for entry in entries])
    assert_small(told[:, 0] - logprobs[range(len(tokens)), tokens])
    assert_small(told[:, 1:] - logprobs.topk(3).values)
    return tokens


def save_with_adapter(folder):
    base = save_qwen(folder / "base")
    return {"base": base, "tuned": save_adapter(base, folder / "adapter", r=16, task_type="CAUSAL_LM")}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The server, and the model behind each of its names."""
    models = save_with_adapter(folder := tmp_path_factory.mktemp("checkpoint"))
    with serve(folder / "base", "--lora", f"tuned={folder / 'adapter'}", *SMALL_CACHE) as server:
        yield server, models


@pytest.mark.xdist_group("checkpoint")
class TestCheckpoint:
    def test_the_summary_names_the_kernels_and_the_device(self, checkpoint):
        server, _ = checkpoint
        assert f"device: {DEVICE}" in server.log
        assert ("ops: triton (" in server.log) == HAS_GPU

    def test_greedy_replies_are_the_models_with_and_without_an_adapter(self, checkpoint):
        server, models = checkpoint
        plain, tuned = (checked_chat(server, model, PROMPTS[5], model=name) for name, model in models.items())
        assert plain != tuned
        with pytest.raises(AssertionError):
            checked_chat(server, models["base"], PROMPTS[5], model="tuned")

    def test_a_seed_repeats_its_reply(self, checkpoint):
        server, models = checkpoint
        first, again, other = (
            checked_chat(server, models["base"], PROMPTS[0], temperature=0.9, top_k=20, seed=seed)
            for seed in (1, 1, 2)
        )
        assert first == again != other

    def test_a_reply_follows_a_json_schema(self, checkpoint):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        reply = chat(checkpoint[0], PROMPTS[1], response_format=form, max_tokens=200)
        answer = json.loads(reply["message"]["content"])
        assert answer in [{"colour": one, "sure": sure} for one in ("red", "green") for sure in (True, False)]

    def test_concurrent_clients_each_get_their_own_reply(self, checkpoint):
        server, models = checkpoint

        def ask(prompt, name, options):
            checked_chat(server, models[name], prompt, model=name, **options)

        sampling = {"temperature": 0.9, "top_k": 5}
        together(ask, PROMPTS, [*models] * 8, [{}, {}, sampling, sampling] * 4)


def test_without_a_compiler_plain_torch_serves_and_says_so(tmp_path):
    model = save_qwen(tmp_path / "base")
    broken = {"CC": str(tmp_path / "no-compiler"), "TRITON_CACHE_DIR": str(tmp_path / "no-kernels")}
    with serve(tmp_path / "base", *SMALL_CACHE, env=broken) as server:
        assert ("ops: torch (cuda:0" in server.log) == HAS_GPU
        together(lambda prompt: checked_chat(server, model, prompt), PROMPTS)


@pytest.mark.cuda
def test_a_cache_larger_than_the_card_fails_the_load(tmp_path):
    # Only a model that could fill such a cache is given it: a context of this one takes 8 GiB.
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    save_qwen(tmp_path, num_hidden_layers=8, max_position_embeddings=2**17, **heads)
    with serve(tmp_path, "--cache-memory", "1000GiB", wait=False) as server:
        assert server.process.wait(120) == 1
        assert "--cache-memory" in server.log
        assert "Traceback" not in server.log


def test_a_model_that_stays_on_transformers(tmp_path):
    model = fallbacks.save_tiny(tmp_path, "bart")
    with serve(tmp_path) as server:
        body = {"prompt": fallbacks.PROMPT, "max_tokens": fallbacks.COUNT, "temperature": 0}
        assert post(server, "/v1/completions", body)["choices"][0]["text"] == fallbacks.reference(model)
        assert "ops: transformers" in server.log
        assert f"device: {DEVICE}" in server.log


def test_a_pipeline(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=512, **sizes))
    for part in (randomise(model), TOKENIZER):
        part.save_pretrained(tmp_path)
    classify = transformers.pipeline("text-classification", str(tmp_path), device="cpu", top_k=None)
    with serve(tmp_path) as server:
        assert f"device: {DEVICE}" in server.log
        found = post(server, "/", {"inputs": PROMPTS[:4]})
    assert found == [[pytest.approx(one, abs=1e-3) for one in labels] for labels in classify(PROMPTS[:4])]


@pytest.fixture(scope="module")
def handlers(tmp_path_factory):
    """One handler under each of three sets of flags, and its model."""
    model = save_with_adapter(folder := tmp_path_factory.mktemp("handler"))["tuned"]
    write_files(folder, {"handler.py": PEFT_HANDLER})
    accelerate = ("--accelerate", *SMALL_CACHE)
    flags = {"plain": (), "accelerate": accelerate, "overlap": (*accelerate, "--overlap")}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serve(folder, *own, wait=False)) for name, own in flags.items()}
        for server in servers.values():
            server.wait_for_log("Ready at")
        yield servers, model


@pytest.mark.xdist_group("handlers")
@pytest.mark.parametrize("flag", ["accelerate", "overlap"])
def test_a_peft_handler_answers_as_it_does_without_the_engine(handlers, flag):
    servers, model = handlers

    def ask(server, **options):
        parameters = {"max_new_tokens": NEW_TOKENS, "eos_token_id": [], "pad_token_id": 0, **options}
        return together(lambda text: post(server, "/", {"inputs": text, "parameters": parameters}), PROMPTS)

    greedy, sampled = ask(servers[flag]), ask(servers[flag], do_sample=True, top_k=5, top_p=0.9)
    for answers, count in [(greedy, 1), (sampled, 5)]:
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            logprobs = exact_logprobs(model, TOKENIZER(prompt)["input_ids"], answer["tokens"])
            assert_among_best(logprobs, answer["tokens"], count)
            assert answer["device"] == DEVICE
    assert sampled != greedy
    alike = sum(ours == theirs for ours, theirs in zip(greedy, ask(servers["plain"]), strict=True))
    assert alike >= len(PROMPTS) / 2  # in float16, the others part at a near tie
    calls = servers[flag].client.get("/info").json()["generate_calls"]
    assert calls == {"engine": 2 * len(PROMPTS), "transformers": 0}


def test_compat_leaves_a_gpu_alone(tmp_path):
    with serve(write_files(tmp_path, {"handler.py": CUDA_HANDLER}), "--compat") as server:
        assert post(server, "/", {"inputs": [1.0, 2.5]}) == [[2.0, 5.0], DEVICE, HAS_GPU]
        assert ("there is no CUDA" in server.log) != HAS_GPU


def test_triton_instances_run_on_the_gpu_and_return_its_tensors(tmp_path):
    kinds = ["KIND_GPU", "KIND_AUTO"]
    for kind in kinds:
        config = TRITON_CONFIG.replace("KIND", kind)
        write_files(tmp_path / kind, {"config.pbtxt": config, "1/model.py": TRITON_MODEL})
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [3, 2], "data": [1, 2, 3, 4, 5, 6]}]}
    place = ["GPU", "cuda:0", "False"] if HAS_GPU else ["CPU", "cpu", "True"]
    env = {"CUDA_VISIBLE_DEVICES": "0"} if HAS_GPU else {}  # a group has an instance on every card
    with serve(tmp_path, *([] if HAS_GPU else ["--compat"]), env=env) as server:
        for kind in kinds:
            outputs = post(server, f"/v2/models/{kind}/infer", body)["outputs"]
            assert {one["name"]: one["data"] for one in outputs} == {
                "Y": [2, 6, 10, 4, 8, 12],
                "PLACE": place,
            }
